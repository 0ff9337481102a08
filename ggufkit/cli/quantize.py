from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, writing


@click.command("quantize")
@click.argument("words", nargs=-1, required=True, metavar="[MODEL] TYPE")
@options.output
@options.types
@options.table_type
@options.writing
def command(words: tuple[str, ...], **arguments: Any) -> None:
    """Requantize a model: the familiar spelling of `repack --type`.

    TYPE is iq3, int4, IQ3_XXS, IQ3_S, IQ4_XS, IQ4_NL, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0, F16, BF16 or
    F32. Only --table-type touches the n-gram table.

    \b
    Example:
      ggufkit quantize model.gguf int4
    """
    if Path(words[-1]).suffix == ".gguf":
        raise click.UsageError("The last argument is the TYPE. The output goes after -o.")
    model = options.one_model(tuple(map(Path, words[:-1])))
    writing.repack("quantize", model, type=words[-1], **arguments)
