"""The bridge: a preloaded C library that makes llama.cpp stream experts and read paged tables.

Start reading at wrappers.c. library.py compiles it.
"""
