from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options
from ggufkit.cli.output import say
from ggufkit.job import Job


@click.command("export")
@options.model
@click.option("-o", "--output", type=options.PATH, metavar="FILE", required=True)
@click.option(
    "--format", required=True,
    type=click.Choice(["strp", "ds4", "csv", "json", "imatrix"], case_sensitive=False),
    help="Strata's profile, a ds4 hotlist, a CSV trace, JSON, or llama-quantize's imatrix.",
)  # fmt: skip
@click.option(
    "--layers", type=click.IntRange(1), metavar="N",
    help="STRP's layer count. llama.cpp wants MTP blocks in it.  [default: without them]",
)  # fmt: skip
@options.expert_counts
@options.dry_run
@options.force
def command(model: Path | None, output: Path, force: bool, **arguments: Any) -> None:
    """Write the expert fill order for another runtime, or a calibration as an imatrix.

    \b
    Example:
      ggufkit export model.gguf --profile mine.profile --format strp -o experts.strp
    """
    from ggufkit.profiling.export import export

    export(model, output, job=Job(force=force), **arguments)
    say(f"{'Would write' if arguments['dry_run'] else 'Wrote'} {output}")
