"""Planning for a machine: the memory budget, the placement of each tensor, forecasts and advice."""
