"""Rewrite GGUF models so that they run well on machines they do not fit. See docs/api.md.

Names are imported on first use, so that a command pays only for the modules that it needs.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from ggufkit.version import __version__ as __version__

if TYPE_CHECKING:
    from ggufkit.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name == "__all__" or not (name.startswith("_") or _is_submodule(name)):
        return getattr(importlib.import_module(f"{__name__}.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _is_submodule(name: str) -> bool:
    return importlib.util.find_spec(f"{__name__}.{name}") is not None
