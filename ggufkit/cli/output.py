"""Printing lines, tables and JSON, and the sentences that several commands share.

Control characters are escaped, so that a string from a model cannot move the cursor or add a line.
"""

import json
import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggufkit import shell
from ggufkit.paths import absolute_paths_in, folders_to_strip, with_relative_paths, without_folders
from ggufkit.units import printable

if TYPE_CHECKING:
    from ggufkit.llamacpp.kinds import IntendedUse

log = logging.getLogger(__name__)


def say(line: str = "", err: bool = False) -> None:
    click.echo(printable(line), err=err)


def say_table(rows: Iterable[Sequence[object]], align: str, indent: str = "  ") -> None:
    """Print rows in columns. `align` has a < (left) or > (right) for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = map("{:{}{}}".format, row, align, widths)
        say((indent + "  ".join(padded)).rstrip())


def say_json(document: dict[str, Any], verbatim: Collection[str] = ()) -> None:
    """Print JSON with absolute paths reduced to file names, since people share such output.

    The fields named in `verbatim` come from the model, and are not altered. NaN becomes null.
    """
    others = {name: value for name, value in document.items() if name not in verbatim}
    shown = without_folders(others, folders_to_strip(absolute_paths_in(others)))
    without_nan = json.loads(json.dumps(document | shown), parse_constant=lambda _: None)
    click.echo(json.dumps(without_nan, indent=2))


def say_written(path: Path, dry_run: bool, **facts: Any) -> None:
    """Print the JSON of a command that writes one file which is no model."""
    size = None if dry_run else path.stat().st_size
    document = {"version": 1, "dry_run": dry_run, "path": str(path), "size": size, **facts}
    say_json(with_relative_paths(document))


# For each kind of file that llama.cpp does not run by itself, the clause that ends its description.
_HOW_LOADED = {
    "adapter": ", which llama.cpp applies to its base model",
    "projector": ", which llama.cpp loads beside its model",
    "draft": ", which llama.cpp runs only beside its model",
    "diffusion": ", which is not for llama.cpp",
}


def describe_file(use: "IntendedUse", paged: bool) -> str:
    """Return a phrase that says what kind of GGUF file this is, and which programs can load it.

    The phrase compares with b9222, the older of the two llama.cpp builds that --target knows.
    """
    if use.fork_types:
        noun = "a paged model" if paged else use.noun
        types = " and ".join(use.fork_types)
        return f"{noun} with tensors of {types}, which stock llama.cpp cannot load"
    if paged:
        return "a paged model, which llama.cpp runs through `ggufkit exec`"
    needs = ""
    if use.rotated and not use.unknown:
        return "a rotated model, which needs a recent llama.cpp that reads prism.hadamard keys"
    if use.unknown:
        needs = f"an engine that can run {' and '.join(use.unknown)}"
    elif use.too_new:
        needs = f"a llama.cpp newer than b9222 for {' and '.join(use.too_new)}"
    if use.kind == "model" and use.served:
        if use.too_new == ():  # It was checked against b9222. None means that it was not.
            needs = "nothing newer than llama.cpp b9222"
        return f"a standard model, which needs {needs}" if needs else "a standard model"
    phrase = use.noun + _HOW_LOADED.get(use.kind, "")
    return f"{phrase}. It needs {needs}" if needs and use.template else phrase


def say_command(use: "IntendedUse", argv: Sequence[str]) -> None:
    """Print the command that runs a file, with the program names of the installed llama.cpp."""
    from ggufkit.llamacpp.programs import as_installed

    if argv := as_installed(argv):
        verb = "Run" if use.served else "Use"
        where = " with the fork that has its types" if use.fork_types else ""
        label = f"{verb} it{where}:"
        say(f"{label:<9}  {shell.join(argv)}")


def say_download(argv: Sequence[str]) -> None:
    if argv:
        say(f"Download it:  {shell.join(argv)}")


# A representative corpus divides the reads by more than 2. A factor below this one gets a warning.
_MIN_READ_REDUCTION = 1.5


def warn_of_little_gain(name: str, stock: float, clustered: float, *, had_corpus: bool) -> None:
    """Warn if clustering the table saves few reads on the text called `name`.

    `stock` and `clustered` are the reads per token in the original and in the clustered row order.
    """
    if stock >= _MIN_READ_REDUCTION * clustered:
        return
    advice = "For fewer, repack with --cluster-ngrams and pass --corpus with"
    if had_corpus:
        advice = "The corpus is small, or unlike that text. Add"
    log.warning(
        f"{name} gains little from this row order: {clustered:.2f} reads per token, against "
        f"{stock:.2f} in a stock table. {advice} 10 MB or more of text like it"
    )
