"""The commands `profile`, `export` and `generate`."""

from pathlib import Path
from typing import Any

import click

import ggufkit
from ggufkit import shell
from ggufkit.cli import options, plan
from ggufkit.cli.output import say, say_written
from ggufkit.job import Job
from ggufkit.units import format_size, printable


@click.command("profile")
@options.model
@options.file_option("-o", "--output", metavar="PROFILE", required=True)
@options.corpus
@options.flag("--experts", help="Run the model over a sample of the corpus.")
@options.count_option(
    "--expert-tokens", type=options.Count(8), default=8192, help="The most that --experts runs."
)
@options.calibrate
@options.imatrix
@options.file_option(
    "--trace",
    multiple=True,
    help="A routing trace: llama.cpp's MCT1, Strata's dump, or CSV. Repeatable.",
)
@options.file_option(
    "--merge",
    multiple=True,
    help="A profile, or a recording from `exec --record`, to add in. Repeatable.",
)
@options.dry_run
@options.force
@options.as_json
@options.job
def profile_command(model: Path | None, output: Path, as_json: bool, **arguments: Any) -> None:
    """Count which n-grams and experts get used, and measure what each tensor's error costs.

    \b
    Example:
      ggufkit profile model.gguf --corpus calibration.txt --experts -o mine.profile
    """
    profile = ggufkit.make_profile(model, output, **arguments)
    if as_json:
        counts = {
            "tokens": profile.tokens,
            "ngrams": profile.ngrams,
            "expert_picks": int(profile.experts.counts.sum()) if profile.experts else 0,
            "measured_matrices": len(profile.measured.matrices) if profile.measured else 0,
        }
        return say_written(output, arguments["dry_run"], public=profile.public, **counts)
    if profile.ngrams:
        say(f"Counted {profile.ngrams:,} n-grams in {profile.tokens:,} tokens.")
    if usage := profile.experts:
        say(f"Counted {usage.counts.sum():,} picks of experts.")
        if usage.hit_rates:
            plan.say_hit_rates(vars(usage.hit_rates))
    if measured := profile.measured:
        say(f"Measured {len(measured.matrices)} matrices on {measured.tokens:,} tokens.")
    if arguments["dry_run"]:
        say(f"Would write {output}")
    else:
        command = "quantize" if measured else "repack"
        say(f"Wrote {output} ({format_size(output.stat().st_size)}), for `{command} --profile`.")
    if not profile.public:
        say("It is private, and for you alone. For public text, add --public-corpus.")


@click.command("export")
@options.model
@options.file_option("-o", "--output", required=True)
@click.option(
    "--format",
    required=True,
    type=click.Choice(["strp", "ds4", "csv", "json", "imatrix", "modelfile"], case_sensitive=False),
    help="Strata's profile, a ds4 hotlist, a CSV trace, JSON, llama-quantize's imatrix, or "
    "Ollama's Modelfile.",
)
@options.count_option(
    "--layers",
    help="STRP's layer count. llama.cpp wants MTP blocks in it.  [default: without them]",
)
@options.count_option(
    "--ctx",
    type=options.Count(1, 1 << 30),
    help="The Modelfile's tokens of context.  [default: Ollama's]",
)
@options.expert_counts
@options.dry_run
@options.force
@options.as_json
def export_command(
    model: Path | None, output: Path, force: bool, as_json: bool, **arguments: Any
) -> None:
    """Write a Modelfile for Ollama, an imatrix, or the expert fill order for another runtime.

    \b
    Example:
      ggufkit export model.gguf --profile mine.profile --format strp -o experts.strp
    """
    commands = ggufkit.export(model, output, job=Job(force=force), **arguments)
    if as_json:
        return say_written(output, arguments["dry_run"], commands=commands)
    say(f"{'Would write' if arguments['dry_run'] else 'Wrote'} {output}")
    if commands and not arguments["dry_run"]:
        say(f"Import it:  {shell.join(commands[0])}")
        say(f"Run it:     {shell.join(commands[1])}")


@click.command("generate")
@options.model
@click.option("-p", "--prompt", required=True, metavar="TEXT")
@options.count_option("-n", "--tokens", default=32)
@options.tokenizer
@options.job
def generate_command(model: Path | None, prompt: str, **arguments: Any) -> None:
    """Print greedy text from the reference runner.

    \b
    Example:
      ggufkit generate model.gguf -p "It was a very" -n 16
    """
    lead = prompt  # It is printed with the first piece, so that nothing is printed on an error.
    for piece in ggufkit.generate(model, prompt, **arguments):
        click.echo(printable(lead + piece, keep="\n\t"), nl=False)
        lead = ""
    click.echo()
