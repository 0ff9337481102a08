"""Printing. Text from a model must stay text: it can neither move the cursor nor break a line."""

import json
import logging
import math
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from ggufkit.paths import absolute_paths_in, folders_of, without_folders
from ggufkit.units import printable


def say(line: str = "", err: bool = False) -> None:
    click.echo(printable(line), err=err)


def say_table(rows: Iterable[Sequence[object]], align: str, indent: str = "  ") -> None:
    """`align` has a < or a > for each column. Lines never wrap, so that they can be searched."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        )
        say((indent + "  ".join(padded)).rstrip())


def say_json(document: dict[str, Any], verbatim: Collection[str] = ()) -> None:
    """Print a document without the folders of absolute paths, as people share such output.

    The fields in `verbatim` hold a model's own text, which is printed as it is."""
    own = {name: value for name, value in document.items() if name not in verbatim}
    shown = without_folders(own, folders_of(absolute_paths_in(own)))
    click.echo(json.dumps(_finite(document | shown), indent=2))


def _finite(item: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_finite, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


# How commands say what a file is, and how to use it.


if TYPE_CHECKING:
    from ggufkit.llamacpp.targets import Use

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
    from ggufkit.llamacpp.programs import as_installed

    if words := as_installed(words):
        verb = "Run" if use.served else "Use"
        where = " with the fork that has its types" * bool(use.fork_types)
        label = f"{verb} it{where}:"
        say(f"{label:<9}  {shlex.join(words)}")


def say_download(words: Sequence[str]) -> None:
    if words:
        say(f"Download it:  {shlex.join(words)}")


# What to tell a user whose own text gains little from a table's row order.


_LITTLE = 1.5  # times fewer reads than in a stock table; a corpus like the text gives over 2
_MORE = "10 MB or more of text like it"

log = logging.getLogger(__name__)


def advise(text: str, stock: float, clustered: float, *, had_corpus: bool) -> None:
    """`stock` and `clustered` are reads per token."""
    if stock >= _LITTLE * clustered:
        return
    log.warning(
        "%s gains little from this row order: %.2f reads per token, against %.2f in a stock "
        "table. %s",
        text,
        clustered,
        stock,
        f"The corpus is small, or unlike that text. Add {_MORE}"
        if had_corpus
        else f"For fewer, repack with --cluster-ngrams and pass --corpus with {_MORE}",
    )
