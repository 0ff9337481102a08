"""The n-gram table of an output: what becomes of it, its row order, and writing its pages."""
