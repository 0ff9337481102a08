"""Printing. Text from a model must stay text: it can neither move the cursor nor break a line."""

import json
import logging
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ggufkit.paths import folders_of, without_folders
from ggufkit.units import printable

log = logging.getLogger(__name__)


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
    strings = (text for text in _strings(document, verbatim) if os.path.isabs(text))
    folders = folders_of(files) if (files := list(strings)) else []
    shown = without_folders(document, folders) | {k: document[k] for k in verbatim if k in document}
    if elsewhere := [folder for folder in folders if folder.resolve() != Path.cwd()]:
        log.info("the JSON names the files in %s without that folder", elsewhere[0])
    click.echo(json.dumps(_finite(shown), indent=2))


def _strings(item: Any, but: Collection[str] = ()) -> Iterator[str]:
    if isinstance(item, dict):
        item = [value for key, value in item.items() if key not in but]
    if isinstance(item, list | tuple):
        for each in item:
            yield from _strings(each)
    elif isinstance(item, str):
        yield item


def _finite(item: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_finite, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item
