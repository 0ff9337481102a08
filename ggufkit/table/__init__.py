"""The hashed n-gram table: its hash, profiles, row order, pages, reader and writer.

Code that only needs to know what tensors and files a model has asks `model.py`.
"""
