from pathlib import Path

import click

from ggufkit.cli import options, writing
from ggufkit.cli.output import say
from ggufkit.job import Job


@click.command("restore")
@options.model
@click.option("-o", "--output", type=options.PATH, metavar="DIR", help="Where the files go.")
@click.option("--check", is_flag=True, help="Rebuild and check the digests, but keep nothing.")
@options.writing
def command(model: Path | None, output: Path | None, check: bool, dry_run: bool, job: Job) -> None:
    """Undo one exact step, byte for byte.

    \b
    Example:
      ggufkit restore model-repack.gguf -o original
    """
    from ggufkit.rewrite.output.writer import rehearse
    from ggufkit.rewrite.undo.restore import plan_restore

    if check == bool(output):
        raise click.UsageError("Give either -o DIR or --check.")
    plan = plan_restore(model, output or ".", job)
    if check:
        for entry in rehearse(plan, job).files:
            say(f"{entry.name} can be restored: {entry.blake3}")
    else:
        writing.carry_out(plan, dry_run, job)
