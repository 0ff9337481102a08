from ggufkit.rewrite.write import rehearse as rehearse  # noqa  # MOVED
from ggufkit.rewrite.write import write as write  # noqa  # MOVED
from ggufkit.rewrite.write import write_ladder as write_ladder  # noqa  # MOVED
from ggufkit.rewrite.write import write_release as write_release  # noqa  # MOVED
