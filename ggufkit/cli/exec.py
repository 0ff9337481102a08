import shlex
from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, unused
from ggufkit.cli.output import say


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
@click.option(
    "--stream", type=click.Choice(["auto", "cache", "hints", "off"]), default="auto",
    show_default=True, help="How experts are read. auto streams them only if they do not fit.",
)  # fmt: skip
@click.option(
    "--cache-gib", type=options.GIB_AMOUNT, metavar="N",
    help="RAM for the cache of experts.  [default: the embedded plan's, or what is free]",
)  # fmt: skip
@click.option("--stats", is_flag=True, help="At exit, print hits, reads and waiting per token.")
@click.option(
    "--record", type=options.PATH, metavar="FILE",
    help="Save the experts and n-grams used, for `profile --merge`. Guard it like the prompts.",
)  # fmt: skip
@click.option("--print-env", is_flag=True, help="Print the variables, and run nothing.")
@click.option("--build-bridge", type=options.PATH, metavar="DIR", help="Compile the bridge there.")
@click.pass_context
def command(
    context: click.Context,
    /,
    model: tuple[Path, ...],
    print_env: bool,
    build_bridge: Path | None,
    **arguments: Any,
) -> None:
    """Run a llama.cpp program with the bridge, which streams experts and serves paged tables.

    Adds -m MODEL unless COMMAND names a model, and the flags that streaming needs. Leave MODEL out
    for llama-server's router mode.

    \b
    Example:
      ggufkit exec model-repack.gguf -- llama-completion -p "It was" -n 16 -no-cnv
    """
    from ggufkit.bridge import build, launch

    program = context.meta["program"]
    if build_bridge:
        unused.refuse_beside("--build-bridge")
        return say(str(build.build_bridge(build_bridge)))
    if not program and not print_env:
        raise click.UsageError("Name the program after --, as in: exec model.gguf -- llama-server")
    from ggufkit.measure.launching import plan_launch

    planned = plan_launch(options.one_model(model), () if print_env else program, **arguments)
    if not print_env:
        launch.replace_process(planned.command, planned.variables)
    for name, value in planned.variables.items():
        say(f"{name}={shlex.quote(value)}")
