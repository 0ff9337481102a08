"""Running a model over a text, to choose its types and to round its weights by what it does."""
