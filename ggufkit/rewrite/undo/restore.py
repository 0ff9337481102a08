from ggufkit.rewrite.restore import plan_restore as plan_restore  # MOVED
