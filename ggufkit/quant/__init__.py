"""Encoding and decoding tensors, and choosing a type for each."""
