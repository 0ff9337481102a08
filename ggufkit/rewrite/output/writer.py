from ggufkit.rewrite.write import write as write  # MOVED
