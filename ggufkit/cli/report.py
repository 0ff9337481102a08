from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options
from ggufkit.cli.output import say
from ggufkit.job import Job


@click.command("report")
@click.argument("model", nargs=-1, type=options.PATH, metavar="[MODEL]")
@click.option("-o", "--output", type=options.PATH, metavar="FILE.html", required=True)
@options.machine
@options.layout
@options.expert_counts
@click.option(
    "--original", type=options.PATH, metavar="MODEL", help="Measure quality against this model."
)
@click.option(
    "--text", type=options.PATH, help="Text to measure it on.  [default: a short built-in one]"
)
@click.option(
    "--verified", type=options.PATH, metavar="FILE",
    help="Take quality from what `ggufkit verify --json` printed.",
)  # fmt: skip
@options.dry_run
@options.force
def command(model: tuple[Path, ...], output: Path, force: bool, **arguments: Any) -> None:
    """Write one self-contained page: how to run a model, the remedies, and charts.

    Several models, or a folder of them, are a ladder, and the page shows quality against size.
    Quality is an estimate unless --original or --verified is given.

    It needs the `report` extra. The advice is for the machine that the options describe, or else
    the one that a single model was split for, or else this one.

    \b
    Example:
      ggufkit report model-repack.gguf -o report.html
    """
    from ggufkit.check.verify import verify
    from ggufkit.measure.report.page import report
    from ggufkit.measure.report.quality import evidence_from

    sources = {name: arguments.pop(name) for name in ("verified", "original", "text")}
    verified = evidence_from(**sources, verify=verify)
    report(model, output, verified=verified, job=Job(force=force), **arguments)
    say(f"{'Would write' if arguments['dry_run'] else 'Wrote'} {output}")
