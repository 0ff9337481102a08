from ggufkit.presets import CUSTOM as CUSTOM  # MOVED
from ggufkit.presets import PRESETS as PRESETS  # MOVED
from ggufkit.presets import Layout as Layout  # MOVED
from ggufkit.presets import layout_from as layout_from  # MOVED
from ggufkit.presets import layout_text as layout_text  # MOVED
from ggufkit.presets import load_layout as load_layout  # MOVED
from ggufkit.presets import preset_files as preset_files  # MOVED
