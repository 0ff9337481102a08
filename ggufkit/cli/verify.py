from pathlib import Path
from typing import Any

import click

from ggufkit.cli import gates, options
from ggufkit.cli.output import say


@click.command("verify")
@click.argument("models", nargs=-1, type=options.PATH, metavar="ORIGINAL OUTPUT...")
@click.option("--text", type=options.PATH, help="Text to run.  [default: a short built-in one]")
@options.public_corpus
@click.option(
    "--max-kld", type=options.Amount(0), metavar="X",
    help="The mean KL divergence that a lossy output may have.  [default: by its types]",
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
@options.encoding
@options.tokenizer
@gates.engine
@click.option("--markdown", is_flag=True, help="Print the table for a model card.")
@gates.gate
@options.job
def command(models: tuple[Path, ...], markdown: bool, **arguments: Any) -> object:
    """Prove outputs against the original: structure, data and behaviour.

    \b
    Example:
      ggufkit verify model.gguf model-repack.gguf --text held-out.txt
    """
    from ggufkit.check.card import model_card
    from ggufkit.check.verify import verify
    from ggufkit.store.locate import distinct_models

    if len(models) < 2:
        raise click.UsageError("Name the original, and then at least one output.")
    original, *outputs = distinct_models(models)
    if not outputs:
        raise click.UsageError("These are all files of one model. Name an output too.")
    report = verify(original, outputs, **arguments)
    for line in model_card(report).splitlines() if markdown else ():
        say(line)
    return report
