from ggufkit.experts.hit_rates import recorded_usage as recorded_usage  # MOVED
