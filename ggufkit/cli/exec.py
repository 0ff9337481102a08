import logging
import shlex
from pathlib import Path

import click

from ggufkit.cli import options
from ggufkit.cli.output import say

log = logging.getLogger(__name__)


class _WithProgram(click.Command):
    """Everything after `--` belongs to the program, and everything before it to us."""

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        cut = words.index("--") if "--" in words else len(words)
        context.meta["program"] = words[cut + 1 :]
        return super().parse_args(context, words[:cut])

    def collect_usage_pieces(self, context: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(context), "-- COMMAND..."]


@click.command("exec", cls=_WithProgram)
@click.argument("model", nargs=-1, type=options.PATH, metavar="[MODEL]")
@click.option("--stats", is_flag=True, help="At exit, print rows, reads and waiting per token.")
@click.option(
    "--record", type=options.PATH, metavar="FILE",
    help="Save the n-grams used, for `profile --merge`. Guard it like a log of the prompts.",
)  # fmt: skip
@click.option("--print-env", is_flag=True, help="Print the variables, and run nothing.")
@click.option("--build-bridge", type=options.PATH, metavar="DIR", help="Compile the bridge there.")
@click.pass_context
def command(
    context: click.Context,
    model: tuple[Path, ...],
    stats: bool,
    record: Path | None,
    print_env: bool,
    build_bridge: Path | None,
) -> None:
    """Run a llama.cpp program with the bridge.

    Adds -m MODEL unless COMMAND names a model. Without MODEL it only preloads the bridge, as
    llama-server's router mode needs.

    \b
    Example:
      ggufkit exec model-repack.gguf -- llama-completion -p "It was" -n 16 -no-cnv
    """
    from ggufkit.bridge import build, launch
    from ggufkit.ngram.paged import files_of, is_paged
    from ggufkit.rewrite.locate import find_model

    program = context.meta["program"]
    if build_bridge:
        return say(str(build.build_bridge(build_bridge)))
    if not program and not print_env:
        raise click.UsageError("Name the program after --, as in: exec model.gguf -- llama-server")
    needed = True
    if model:
        opened = find_model(options.one_model(model))
        files_of(opened)  # a missing or foreign table file is better reported from here
        named, program = program, launch.with_model(program, opened.path)
        needed = is_paged(opened) or print_env or named == program
    if not needed and (stats or record):
        log.warning("--stats and --record need a paged model, and this is a standard one")
    variables = launch.bridge_environment(stats=stats, record=record) if needed else {}
    if not print_env:
        launch.replace_process(program, variables)
    for name, value in variables.items():
        say(f"{name}={shlex.quote(value)}")
