"""How routed experts are used: counts, traces, the fill order, and other runtimes' formats."""
