from ggufkit.calibrate.gptq import RoundingTask as RoundingTask  # MOVED
