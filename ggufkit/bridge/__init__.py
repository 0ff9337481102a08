"""The bridge: a C library that makes an unmodified llama.cpp stream experts and read paged tables.

Start reading at wrappers.c. compiling.py builds the library, and library.py finds and loads it.
"""
