from ggufkit.rewrite.options import key_of as key_of  # MOVED
