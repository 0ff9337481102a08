from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, writing
from ggufkit.job import Job


@click.command("repack")
@click.argument("models", nargs=-1, type=options.PATH, metavar="[MODEL]")
@click.option(
    "-o", "--output", type=click.Path(readable=False), metavar="OUT",
    help="The main file, or a shard set's stem. For several models, a folder.  "
    "[default: <stem>-repack.gguf]",
)  # fmt: skip
@options.transformations
@click.option("--table-only", is_flag=True, help="Write just the table, for llama.cpp's --ple.")
@options.trust_source
@options.writing
def command(
    models: tuple[Path, ...], output: str | None, dry_run: bool, job: Job, **arguments: Any
) -> None:
    """Apply any mix of transformations, in one pass.

    --set and --unset also take several MODELs, or their folder. Each keeps its name and subfolder
    under -o. A projector or an importance matrix beside them comes along unedited.

    \b
    Example:
      ggufkit repack --cluster-ngrams model.gguf --corpus calibration.txt --public-corpus
    """
    from ggufkit.rewrite.options import Options
    from ggufkit.rewrite.release import names_a_release, plan_release
    from ggufkit.rewrite.repack import plan_repack

    wanted = Options(**arguments)
    if names_a_release(models, output, wanted):
        writing.carry_out_release(plan_release(models, output, wanted, job), dry_run, job)
    else:
        writing.carry_out(plan_repack(options.one_model(models), output, wanted, job), dry_run, job)
