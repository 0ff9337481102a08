"""Usage statistics of a MoE model's routed experts, and ranking them for what to keep in memory."""
