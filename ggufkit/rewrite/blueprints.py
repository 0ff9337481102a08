from ggufkit.rewrite.synth import DEFAULT_GEOMETRY as DEFAULT_GEOMETRY  # MOVED
