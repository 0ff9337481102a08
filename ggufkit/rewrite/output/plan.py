from ggufkit.rewrite.plan import Plan as Plan  # MOVED
