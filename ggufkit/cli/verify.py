from pathlib import Path
from typing import Any

import click

from ggufkit.cli import gates, options


@click.command("verify")
@click.argument("models", nargs=-1, type=options.PATH, metavar="ORIGINAL OUTPUT...")
@click.option("--text", type=options.PATH, help="Text to run.  [default: a short built-in one]")
@click.option(
    "--max-kld", type=options.Amount(0), metavar="X",
    help="The mean KL divergence that a lossy output may have.  [default: by its bits per weight]",
)  # fmt: skip
@click.option(
    "--skip", multiple=True, type=click.Choice(["structure", "data", "behaviour"]),
    help="Leave a level out. Repeatable.",
)  # fmt: skip
@click.option("--tokens", type=click.IntRange(8), default=2048, metavar="N", show_default=True)
@click.option(
    "--ctx", "context", type=click.IntRange(8), default=512, metavar="N", show_default=True
)
@options.field
@options.tokenizer
@gates.gate
@options.job
def command(models: tuple[Path, ...], **arguments: Any) -> object:
    """Prove outputs against the original: structure, data and behaviour.

    \b
    Example:
      ggufkit verify model.gguf model-repack.gguf --text held-out.txt
    """
    from ggufkit.check.verify import verify
    from ggufkit.store.locate import distinct_models

    if len(models) < 2:
        raise click.UsageError("Name the original, and then at least one output.")
    original, *outputs = distinct_models(models)
    if not outputs:
        raise click.UsageError("These are all files of one model. Name an output too.")
    return verify(original, outputs, **arguments)
