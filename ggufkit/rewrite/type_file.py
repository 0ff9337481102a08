from ggufkit.rewrite.plan import write_types as write_types  # MOVED
