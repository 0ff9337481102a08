"""Moved."""

from ggufkit.plan.memory import Demand as Demand  # MOVED
from ggufkit.plan.memory import demand_of as demand_of  # MOVED
from ggufkit.plan.memory import model_demand as model_demand  # MOVED
from ggufkit.plan.memory import paged_table_demand as paged_table_demand  # MOVED
from ggufkit.plan.memory import table_demand as table_demand  # MOVED
from ggufkit.plan.placement import obstacle_to_planning as obstacle_to_planning  # MOVED
from ggufkit.plan.placement import require_plannable as require_plannable  # MOVED
from ggufkit.plan.tables import HashedTable as HashedTable  # MOVED
from ggufkit.plan.tables import hashed_table as hashed_table  # MOVED

paged_table = paged_table_demand  # MOVED
