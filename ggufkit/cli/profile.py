from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options
from ggufkit.cli.output import say
from ggufkit.units import format_size


@click.command("profile")
@options.model
@click.option("-o", "--output", type=options.PATH, metavar="PROFILE", required=True)
@options.corpus
@click.option(
    "--merge", type=options.PATH, multiple=True, metavar="FILE",
    help="A profile, or a recording from `exec --record`, to add in. Repeatable.",
)  # fmt: skip
@options.dry_run
@options.force
@options.job
def command(model: Path | None, output: Path, **arguments: Any) -> None:
    """Count which n-grams a text uses.

    \b
    Example:
      ggufkit profile model.gguf --corpus calibration.txt -o mine.profile
    """
    from ggufkit.rewrite.profiles import make_profile

    profile = make_profile(model, output, **arguments)
    say(f"Counted {profile.ngrams:,} n-grams in {profile.tokens:,} tokens.")
    if arguments["dry_run"]:
        say(f"Would write {output}")
    else:
        say(f"Wrote {output} ({format_size(output.stat().st_size)}), for `repack --profile`.")
