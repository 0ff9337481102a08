"""The hashed n-gram embedding table: its hash, usage profiles, row order and paged file format.

The table is one huge tensor, of which a token reads a few rows. A standard model keeps it in the
GGUF. A paged model keeps it in two files of its own: a hot file that stays in RAM, and a cold file
that is read a page at a time. Its GGUF, the trunk, has a small stub in the table's place.

Code that only needs to list a model's tensors and files uses `model.py`.
"""
