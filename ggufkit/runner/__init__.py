"""The reference runner: a model's forward pass in plain NumPy and 32-bit floats.

`model` runs the blocks that a module of `architectures` composes from `attention`, `feed_forward`
and `ngrams`. MTP blocks are not run, and a variant that the runner lacks raises `UnsupportedError`.

Where llama.cpp and a model's makers differ, the runner follows llama.cpp, and a comment says so.
tests/interop/test_runner.py holds the logits of every architecture within 1e-3 of llama.cpp's.
"""
