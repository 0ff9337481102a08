"""The kernels and bit layouts of the tensor types. A row in quant/formats.py names each module."""
