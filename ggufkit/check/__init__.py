"""The release gates: verify and validate."""
