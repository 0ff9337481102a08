"""The hashed n-gram embedding table: its hash, usage profiles, row order and paged file format.

Code that only needs to list a model's tensors and files uses `model.py`.
"""
