from ggufkit.rewrite.repack import plan_ladder as plan_ladder  # MOVED
