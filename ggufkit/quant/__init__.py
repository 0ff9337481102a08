"""Encoding and decoding tensor types: one module for each block format."""
