"""The reference runner: each architecture in plain NumPy and 32-bit floats."""
