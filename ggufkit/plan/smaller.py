"""Moved."""

from ggufkit.plan.advice import FOR_SPEED as FOR_SPEED  # MOVED
