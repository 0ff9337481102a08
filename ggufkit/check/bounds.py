from ggufkit.check.block_stats import calibrated_shares as calibrated_shares  # MOVED
