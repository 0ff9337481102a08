"""Moved."""

from ggufkit.run.bench import measure_layout as measure_layout  # MOVED
