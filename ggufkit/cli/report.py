from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options
from ggufkit.cli.output import say
from ggufkit.job import Job


@click.command("report")
@options.model
@click.option("-o", "--output", type=options.PATH, metavar="FILE.html", required=True)
@options.machine
@options.layout
@options.expert_counts
@options.dry_run
@options.force
def command(model: Path | None, output: Path, force: bool, **arguments: Any) -> None:
    """Write one self-contained page of charts.

    It needs the `report` extra. The placement is for the machine that the options describe, or
    else the one that the model was split for, or else this one.

    \b
    Example:
      ggufkit report model-repack.gguf -o report.html
    """
    from ggufkit.measure.report.page import report

    report(model, output, job=Job(force=force), **arguments)
    say(f"{'Would write' if arguments['dry_run'] else 'Wrote'} {output}")
