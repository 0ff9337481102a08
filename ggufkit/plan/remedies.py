"""Moved."""

from ggufkit.plan.advice import Remedy as Remedy  # MOVED
