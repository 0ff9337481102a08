"""Headers of models that are still on a server."""
