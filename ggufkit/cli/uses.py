"""How commands say what a file is, and how to use it."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ggufkit.cli.output import say

if TYPE_CHECKING:
    from ggufkit.container.uses import Use

_READERS = {
    "adapter": ", which llama.cpp applies to its base model",
    "projector": ", which llama.cpp loads beside its model",
    "draft": ", which llama.cpp runs only beside its model",
    "diffusion": ", which is not for llama.cpp",
}


def described(use: "Use", paged: bool) -> str:
    if use.fork_types:
        noun = "a paged model" if paged else use.noun
        types = " and ".join(use.fork_types)
        return f"{noun} with tensors of {types}, which stock llama.cpp cannot load"
    if paged:
        return "a paged model, which llama.cpp runs through `ggufkit exec`"
    if use.kind == "model" and use.served:
        if use.too_new == ():
            return "a standard model, which needs nothing newer than llama.cpp b9222"
        return f"a standard model{_needs(use, ', which')}"
    return use.noun + _READERS.get(use.kind, "") + (_needs(use, ". It") if use.template else "")


def _needs(use: "Use", subject: str) -> str:
    if use.unknown:
        return f"{subject} needs an engine that can run {' and '.join(use.unknown)}"
    if use.too_new:
        return f"{subject} needs a llama.cpp newer than b9222 for {' and '.join(use.too_new)}"
    return ""


def say_command(use: "Use", words: Sequence[str]) -> None:
    from ggufkit.bridge.installed import as_installed

    if words := as_installed(words):
        verb = "Run" if use.served else "Use"
        where = " with the fork that has its types" * bool(use.fork_types)
        label = f"{verb} it{where}:"
        say(f"{label:<9}  {shlex.join(words)}")


def say_download(words: Sequence[str]) -> None:
    if words:
        say(f"Download it:  {shlex.join(words)}")
