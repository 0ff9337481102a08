from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, writing
from ggufkit.quant.formats import NAMES

_HELP = f"""Requantize a model: the familiar spelling of `repack --type`.

TYPE is {", ".join(NAMES[:-1])} or {NAMES[-1]}. Only --table-type touches the n-gram table.

\b
Example:
  ggufkit quantize model.gguf int4
"""


@click.command("quantize", help=_HELP)
@click.argument("words", nargs=-1, required=True, metavar="[MODEL] TYPE")
@options.output
@options.types
@options.table_type
@options.trust_source
@options.writing
def command(words: tuple[str, ...], **arguments: Any) -> None:
    if Path(words[-1]).suffix == ".gguf":
        raise click.UsageError("The last argument is the TYPE. The output goes after -o.")
    model = options.one_model(tuple(map(Path, words[:-1])))
    writing.repack("quantize", model, type=words[-1], **arguments)
