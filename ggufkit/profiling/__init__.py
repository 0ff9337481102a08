"""How a model is used: making profiles, finding expert counts, and exporting fill orders."""
