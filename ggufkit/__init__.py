"""Rewrite GGUF models so that they run well on machines they do not fit. See docs/api.md.

docs/glossary.md defines the terms that the code uses throughout, such as bridge, paged and hot.

`__init__.pyi` lists the public names. Each is imported on first use, so that a command pays only
for the modules that it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
