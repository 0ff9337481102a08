from ggufkit.rewrite.write import rehearse as rehearse  # MOVED
from ggufkit.rewrite.write import write as write  # MOVED
from ggufkit.rewrite.write import write_ladder as write_ladder  # MOVED
from ggufkit.rewrite.write import write_release as write_release  # MOVED
