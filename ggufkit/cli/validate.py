from pathlib import Path
from typing import Any

import click

from ggufkit.cli import gates, options


@click.command("validate")
@click.argument("models", nargs=-1, type=options.PATH, metavar="[MODEL]...")
@options.target
@gates.engine
@click.option("--write-manifest", is_flag=True, help="Seal a release that another tool made.")
@options.force
@gates.gate
@options.job
def command(models: tuple[Path, ...], **arguments: Any) -> object:
    """Check that a release is sound, with no original at hand.

    A folder stands for every GGUF in it and in its subfolders. A release also fails if it would
    give away private text, removed values or local paths.

    \b
    Example:
      ggufkit validate model-repack.gguf --target llama.cpp
    """
    from ggufkit.check.validate import validate
    from ggufkit.store.locate import distinct_models

    return validate(distinct_models(models), **arguments)
