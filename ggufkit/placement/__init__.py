"""Layouts, engine targets and the budget planner: pure functions, with no I/O."""
