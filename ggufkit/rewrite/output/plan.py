from ggufkit.rewrite.plan import Plan as Plan  # noqa  # MOVED
