from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, placements
from ggufkit.cli.output import say
from ggufkit.units import format_size


@click.command("profile")
@options.model
@click.option("-o", "--output", type=options.PATH, metavar="PROFILE", required=True)
@options.corpus
@click.option("--experts", is_flag=True, help="Run the model over a sample of the corpus.")
@click.option(
    "--expert-tokens", type=click.IntRange(8), default=8192, metavar="N", show_default=True,
    help="The most that --experts runs.",
)  # fmt: skip
@options.calibrate
@options.imatrix
@click.option(
    "--trace", type=options.PATH, multiple=True, metavar="FILE",
    help="A routing trace: llama.cpp's MCT1, Strata's dump, or CSV. Repeatable.",
)  # fmt: skip
@click.option(
    "--merge", type=options.PATH, multiple=True, metavar="FILE",
    help="A profile, or a recording from `exec --record`, to add in. Repeatable.",
)  # fmt: skip
@options.dry_run
@options.force
@options.job
def command(model: Path | None, output: Path, **arguments: Any) -> None:
    """Count which n-grams and experts get used, and measure what each tensor's error costs.

    \b
    Example:
      ggufkit profile model.gguf --corpus calibration.txt --experts -o mine.profile
    """
    from ggufkit.profiling.profiles import make_profile

    profile = make_profile(model, output, **arguments)
    if profile.ngrams:
        say(f"Counted {profile.ngrams:,} n-grams in {profile.tokens:,} tokens.")
    if usage := profile.experts:
        say(f"Counted {usage.counts.sum():,} picks of experts.")
        if usage.hit_rates:
            placements.say_hit_rates(vars(usage.hit_rates))
    if measured := profile.measured:
        say(f"Measured {len(measured.matrices)} matrices on {measured.tokens:,} tokens.")
    if arguments["dry_run"]:
        say(f"Would write {output}")
    else:
        user = "quantize" if measured else "repack"
        say(f"Wrote {output} ({format_size(output.stat().st_size)}), for `{user} --profile`.")
    if not profile.public:
        say("It is private, and for you alone. For public text, add --public-corpus.")
