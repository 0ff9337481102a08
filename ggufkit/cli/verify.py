from pathlib import Path

import click

from ggufkit.cli import gates, options
from ggufkit.job import Job


@click.command("verify")
@click.argument("models", nargs=-1, type=options.PATH, metavar="ORIGINAL OUTPUT...")
@options.as_json
@options.job
def command(models: tuple[Path, ...], as_json: bool, job: Job) -> None:
    """Prove outputs against the original.

    \b
    Example:
      ggufkit verify model.gguf model-repack.gguf
    """
    from ggufkit.check.verify import verify
    from ggufkit.rewrite.locate import distinct_models

    if len(paths := distinct_models(models)) < 2:
        raise click.UsageError("Name the original, and then at least one other model.")
    gates.conclude(verify(paths[0], paths[1:], job=job), as_json)
