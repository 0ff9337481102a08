"""The commands `verify` and `validate`."""

import functools
import sys
from pathlib import Path
from typing import Any

import click

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.output import say, say_json
from ggufkit.errors import unused_option

engine = options.path_option(
    "--engine",
    metavar="DIR",
    help="The folder of your own llama.cpp's programs, to check any architecture.",
)


def gate(command: options.Command) -> options.Command:
    """Decorate `verify` or `validate`: add the shared options, print the report, and exit."""

    @click.option(
        "--fail-on",
        type=click.Choice(["error", "warning", "note"]),
        default="error",
        help="The least severity that fails.",
        show_default=True,
    )
    @click.option("--ignore", multiple=True, metavar="ID", help="Pass over a finding. Repeatable.")
    @options.file_option("--junit", help="Also write JUnit XML.")
    @options.as_json
    @functools.wraps(command)
    def gated(
        fail_on: str, ignore: tuple[str, ...], junit: Path | None, as_json: bool, **rest: Any
    ) -> None:
        from ggufkit.check.findings import check_junit_path, write_junit

        if junit:
            check_junit_path(junit)
        markdown = rest.get("markdown", False)
        if as_json and markdown:
            raise click.UsageError("--json and --markdown both fill the output. Give one.")
        on_verdict = None if as_json else functools.partial(_say_verdict, err=markdown)
        report = command(policy=ggufkit.Policy(fail_on, ignore), on_verdict=on_verdict, **rest)
        if markdown:
            # The hub reads UTF-8, whatever this system's own encoding is.
            click.echo(ggufkit.model_card(report, whole=not rest["table_only"]).encode(), nl=False)
        if junit:
            write_junit(report, junit)
        if as_json:
            say_json(report.to_json())
        sys.exit(0 if report.passed else 1)

    return gated


def _say_verdict(verdict: "ggufkit.Verdict", err: bool) -> None:
    say(f"{verdict.model}: {'passed' if verdict.passed else 'FAILED'}", err)
    for check in verdict.checks:
        say(f"  {check.name:<9}  {check.status:<7}  {check.summary}", err)
        for finding in check.findings:
            say(f"    {finding.severity} [{finding.id}] {finding.message}", err)
    if verdict.passed and verdict.kind:  # Only `validate` sets `kind`, and lists files to upload.
        say("  Upload all of these:")
        for name in verdict.files:
            say(f"    {name}")


@click.command("verify")
@click.argument("models", nargs=-1, type=options.NAME, metavar="ORIGINAL OUTPUT...")
@options.path_option("--text", help="Text to run.  [default: a short built-in one]")
@options.public_corpus
@click.option(
    "--max-kld",
    type=options.Amount(0),
    metavar="X",
    help="The mean KL divergence that a lossy output may have.  [default: by its types]",
)
@click.option(
    "--min-cosine",
    type=options.Amount(-1, 1),
    metavar="X",
    help="The mean cosine similarity that a lossy embedder must keep.  [default: by its types]",
)
@click.option(
    "--greedy/--no-greedy",
    default=None,
    help="Also compare greedy answers of 32 tokens.  [default: for a whole model card]",
)
@click.option(
    "--skip",
    multiple=True,
    type=click.Choice(["structure", "data", "behaviour"]),
    help="Leave a level out. Repeatable.",
)
@options.count_option("--tokens", type=options.Count(8), default=2048)
@options.count_option("--ctx", "context", type=options.Count(8), default=512)
@options.field
@options.encoding
@options.tokenizer
@engine
@options.converter
@options.flag("--markdown", help="Print a model card, to upload as README.md.")
@options.flag("--table-only", help="Of the model card, print only the table.")
@gate
@options.job
def verify_command(
    models: tuple[str, ...], markdown: bool, table_only: bool, greedy: bool | None, **arguments: Any
) -> object:
    """Prove outputs against the original: structure, data and behaviour.

    A model may also be hf://ORG/REPO[:QUANT] or ollama://NAME, and the original a folder of
    safetensors.

    \b
    Example:
      ggufkit verify model.gguf model-repack.gguf --text held-out.txt
    """
    from ggufkit.store.locate import distinct_models

    if len(models) < 2:
        raise click.UsageError("Name the original, and then at least one output.")
    if table_only and not markdown:
        raise unused_option("--table-only", "--markdown")
    if greedy is None and (table_only or not markdown):
        greedy = False
    original, *outputs = distinct_models(models)  # A glob may name the original again.
    if not outputs:
        raise click.UsageError("These are all files of one model. Name an output too.")
    return ggufkit.verify(original, outputs, greedy=greedy, **arguments)


@click.command("validate")
@click.argument("models", nargs=-1, type=options.PATH, metavar="[MODEL]...")
@options.target
@engine
@options.flag("--write-manifest", help="Record the digests of files that pass.")
@options.force
@gate
@options.job
def validate_command(models: tuple[Path, ...], **arguments: Any) -> object:
    """Check that a release is sound, with no original at hand.

    A folder stands for every GGUF in it and in its subfolders. A release also fails if it would
    give away private text, removed values or local paths.

    \b
    Example:
      ggufkit validate model-repack.gguf --target llama.cpp
    """
    from ggufkit.store.locate import distinct_models

    return ggufkit.validate(distinct_models(models), **arguments)
