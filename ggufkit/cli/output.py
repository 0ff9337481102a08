"""Printing lines, tables and JSON, and the sentences that several commands share.

Everything is escaped, so that text from a model can neither move the cursor nor break a line.
"""

import json
import logging
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from ggufkit.paths import absolute_paths_in, folders_of, without_folders
from ggufkit.units import printable

if TYPE_CHECKING:
    from ggufkit.llamacpp.kinds import Use

log = logging.getLogger(__name__)


def say(line: str = "", err: bool = False) -> None:
    click.echo(printable(line), err=err)


def say_table(rows: Iterable[Sequence[object]], align: str, indent: str = "  ") -> None:
    """Print rows in columns, each aligned by its < or > in `align`. Lines never wrap."""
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
    without_nan = json.loads(json.dumps(document | shown), parse_constant=lambda _: None)
    click.echo(json.dumps(without_nan, indent=2))


_READERS = {
    "adapter": ", which llama.cpp applies to its base model",
    "projector": ", which llama.cpp loads beside its model",
    "draft": ", which llama.cpp runs only beside its model",
    "diffusion": ", which is not for llama.cpp",
}


def describe_file(use: "Use", paged: bool) -> str:
    """Return a phrase that says what kind of file this is, and which programs load it."""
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
    """Print the command that runs a file, in the spelling of the installed llama.cpp."""
    from ggufkit.llamacpp.programs import as_installed

    if words := as_installed(words):
        verb = "Run" if use.served else "Use"
        where = " with the fork that has its types" if use.fork_types else ""
        label = f"{verb} it{where}:"
        say(f"{label:<9}  {shlex.join(words)}")


def say_download(words: Sequence[str]) -> None:
    if words:
        say(f"Download it:  {shlex.join(words)}")


_LEAST_GOOD_GAIN = 1.5  # A corpus that is like the text cuts the reads by a factor of over 2.
_MORE = "10 MB or more of text like it"


def warn_of_little_gain(text: str, stock: float, clustered: float, *, had_corpus: bool) -> None:
    """Warn if a table's row order saves few reads on the user's text. The figures are per token."""
    if stock >= _LEAST_GOOD_GAIN * clustered:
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
