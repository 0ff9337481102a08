"""Printing. Text from a model must stay text: it can neither move the cursor nor break a line."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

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
