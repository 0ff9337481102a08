"""The planner: what goes where on a machine, as pure functions of sizes and rates."""
