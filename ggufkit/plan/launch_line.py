"""Moved."""

from ggufkit.plan.placement import launch_line as launch_line  # MOVED
