"""Read-only measurements and descriptions of a model."""
