"""Moved."""

from ggufkit.plan.tables import ResidentTable as ResidentTable  # MOVED
from ggufkit.plan.tables import best_resident as best_resident  # MOVED
from ggufkit.plan.tables import compare_present_type as compare_present_type  # MOVED
from ggufkit.plan.tables import compare_resident as compare_resident  # MOVED
from ggufkit.plan.tables import recommend_resident as recommend_resident  # MOVED

Weighing = ResidentTable  # MOVED
winner = best_resident  # MOVED
weigh_present = compare_present_type  # MOVED
weighings = compare_resident  # MOVED
recommended = recommend_resident  # MOVED
ERRORS = {"TRELLIS3": 0.15, "TRELLIS2": 0.29}  # OLD: ResidentTable.error
