"""The reference runner: a model's forward pass in plain NumPy and 32-bit floats.

`model` drives the pass. Each module in `architectures` builds its blocks from `attention`,
`feed_forward` and `ngrams`. Multi-token prediction (MTP) blocks are not run, and any other feature
that is not implemented raises `UnsupportedError`. For calibrating, `engine` lets the user's
llama.cpp stand in for all that, behind the interface in `inference`.

Where llama.cpp differs from a model's original implementation, the runner follows llama.cpp, and a
comment says so. tests/interop/test_runner.py checks that the logits of every architecture are
within 1e-3 of llama.cpp's.
"""
