"""Moved."""

from ggufkit.plan.memory import paged_table_demand as paged_table_demand  # MOVED

paged_table = paged_table_demand  # MOVED
