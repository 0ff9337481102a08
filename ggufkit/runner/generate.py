from ggufkit.runner.model import generate as generate  # MOVED
