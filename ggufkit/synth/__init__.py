"""Models with random weights and the real table geometry, to try things without a download."""
