from pathlib import Path

import click

from ggufkit.cli import options
from ggufkit.job import Job
from ggufkit.units import printable


@click.command("generate")
@options.model
@click.option("-p", "--prompt", required=True, metavar="TEXT")
@click.option("-n", "--tokens", type=click.IntRange(1), default=32, metavar="N", show_default=True)
@options.tokenizer
@options.job
def command(model: Path | None, prompt: str, tokens: int, tokenizer: Path | None, job: Job) -> None:
    """Print greedy text from the reference runner.

    \b
    Example:
      ggufkit generate model.gguf -p "It was a very" -n 16
    """
    from ggufkit.runner.generate import generate
    from ggufkit.store.locate import find_model

    lead = prompt
    for piece in generate(find_model(model), prompt, tokens=tokens, tokenizer=tokenizer, job=job):
        click.echo(printable(lead + piece, keep="\n\t"), nl=False)
        lead = ""
    click.echo()
