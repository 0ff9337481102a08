"""The commands `exec`, `pin` and `bench`."""

import contextlib
import threading
from pathlib import Path
from typing import Any

import click

import ggufkit
from ggufkit import shell
from ggufkit.cli import options, output
from ggufkit.cli.output import say, say_json, say_table
from ggufkit.cli.plan import say_placement
from ggufkit.units import format_size


class _WithProgram(click.Command):
    """A command that hands everything after `--` to another program."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        context.meta["program"] = args[cut + 1 :]
        return super().parse_args(context, args[:cut])

    def collect_usage_pieces(self, context: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(context), "-- COMMAND..."]


@click.command("exec", cls=_WithProgram)
@click.argument("model", nargs=-1, type=options.PATH, metavar="[MODEL]")
@click.option(
    "--stream",
    type=click.Choice(["auto", "cache", "hints", "off"]),
    default="auto",
    show_default=True,
    help="How experts are read. auto streams them only if they do not fit.",
)
@options.gib_option(
    "--cache-gib",
    help="RAM for the cache of experts.  [default: the embedded plan's, or what is free]",
)
@options.flag("--stats", help="At exit, print hits, reads and waiting per token.")
@options.file_option(
    "--record",
    help="Save the experts and n-grams used, for --profile. Guard it like the prompts.",
)
@options.file_option(
    "--profile", help="A profile or recording, whose most used experts are read first."
)
@options.flag("--print-env", help="Print the variables, and run nothing.")
@options.path_option("--build-bridge", metavar="DIR", help="Put the bridge's library there.")
def exec_command(
    model: tuple[Path, ...], print_env: bool, build_bridge: Path | None, **choices: Any
) -> None:
    """Run a llama.cpp program with the bridge, which streams experts and serves paged tables.

    Adds -m MODEL unless COMMAND names a model, and the flags that keep it within the memory. Leave
    MODEL out for llama-server's router mode.

    \b
    Example:
      ggufkit exec model-repack.gguf -- llama-completion -p "It was" -n 16 -no-cnv
    """
    from ggufkit.run.process import replace_process

    program = click.get_current_context().meta["program"]
    if build_bridge:
        options.refuse_others("--build-bridge")
        return say(str(ggufkit.build_bridge(build_bridge)))
    if not program and not print_env:
        raise click.UsageError("Name the program after --, as in: exec model.gguf -- llama-server")
    launch = ggufkit.plan_launch(options.one_model(model), () if print_env else program, **choices)
    if not print_env:
        replace_process(launch.command, launch.variables)
    for name, value in launch.variables.items():
        say(shell.assignment(name, value))


@click.command("pin")
@options.model
@options.machine
@options.layout
@options.expert_counts
@options.flag("--warm", help="Only read the hot set in, and exit.")
@options.flag("--status", help="Show what is resident now, and exit.")
@options.flag("--tensors", help="With --status, list every tensor.")
@options.as_json
def pin_command(
    model: Path | None, warm: bool, status: bool, tensors: bool, as_json: bool, **arguments: Any
) -> None:
    """Hold the hot set in RAM until stopped, where `exec` cannot stream.

    It follows the plan that `split` embedded, or with --ram-gib plans on the spot. Any runtime
    that keeps the files mapped then finds those pages in memory.

    \b
    Example:
      ggufkit pin model.gguf --ram-gib 32 --warm
    """
    if status:
        options.refuse_others("--status", "MODEL", "--tensors", "--json")
        facts = ggufkit.residency(model)
        return say_json(facts) if as_json else _say_status(facts, tensors)
    if tensors or as_json:
        raise click.UsageError("--tensors and --json go with --status.")
    hot = ggufkit.hot_set(model, **arguments)
    say_placement(hot.placement.to_json())
    say(f"Run it:  {shell.join(hot.launch)}")
    if warm:
        hot.warm()
        return say(f"Read {format_size(hot.size)} into the page cache.")
    with hot.pinned(), contextlib.suppress(KeyboardInterrupt):
        say(f"Pinned {format_size(hot.size)}. Stop this with Ctrl-C to let it go.")
        threading.Event().wait()


def _say_status(facts: dict[str, Any], tensors: bool) -> None:
    parts = [(t["name"], t) for t in facts["tensors"] if tensors] + list(facts["groups"].items())
    rows = [("", "resident", "of", "")]
    for name, part in parts:
        held, size = part["resident"], part["size"]
        rows.append((name, format_size(held), format_size(size), f"{held / (size or 1):.0%}"))
    say_table(rows, "<>>>")


@click.command("bench")
@options.model
@options.path_option("--text", help="Text to replay.")
@options.file_option("--against", metavar="ORIGINAL", help="A model to compare with.")
@options.count_option("--tokens", default=4096)
@options.count_option("--batch", default=512, help="Tokens in a prefill step.")
@options.file_option(
    "--write-layout", help="Time the model's drive, and save a layout for `plan` and `split`."
)
@options.force
@options.field
@options.encoding
@options.tokenizer
@options.as_json
def bench_command(
    model: Path | None,
    against: Path | None,
    write_layout: Path | None,
    force: bool,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Measure table reads on your own storage, from a cold cache.

    \b
    Example:
      ggufkit bench model-repack.gguf --text held-out.txt --against model.gguf
    """
    if bool(write_layout) == bool(arguments["text"]):
        raise click.UsageError("Give either --text to replay, or --write-layout.")
    if write_layout:
        options.refuse_others("--write-layout", "MODEL", "--force", "--json")
        layout = ggufkit.measure_layout(model, write_layout, ggufkit.Job(force=force))
        if as_json:
            return say_json({"version": 1, "layout": vars(layout)})
        return say(
            f"{layout.latency_ms:g} ms a read, {layout.queue_depth} at a time, and "
            f"{layout.bandwidth_mb_s:,.0f} MB/s. Wrote {write_layout}, for --layout."
        )
    results = [ggufkit.bench(m, **arguments) for m in ([against, model] if against else [model])]
    if [result.kind for result in results] == ["standard", "paged"]:
        stock, paged = (result.decode.reads_per_token for result in results)
        output.warn_of_little_gain(arguments["text"].name, stock, paged, had_corpus=False)
    if as_json:
        other = results[0].to_json() if against else None
        return say_json({"version": 1, **results[-1].to_json(), "against": other})
    names = [Path(result.model).name for result in results]
    for phase in ("decode", "prefill"):
        _say_replays(phase, names, [getattr(result, phase) for result in results])


def _say_replays(phase: str, names: list[str], replays: list[Any]) -> None:
    cache = "from cold" if all(each.cold for each in replays) else "in a cache that stayed warm"
    say(f"{phase.title()} of {replays[0].tokens:,} tokens, {replays[0].batch} a step, {cache}")
    rows = [
        ("", *names),
        ("reads per token", *(f"{r.reads_per_token:.2f}" for r in replays)),
        ("mean request", *(format_size(r.mean_request_bytes) for r in replays)),
        ("waiting per token, median", *(f"{r.waiting_median * 1e6:,.0f} us" for r in replays)),
        ("waiting per token, p99", *(f"{r.waiting_p99 * 1e6:,.0f} us" for r in replays)),
        ("resident table pages", *(f"{r.resident_pages:,}" for r in replays)),
        ("tokens per second allowed", *(f"{r.tokens_per_second:,.0f}" for r in replays)),
    ]
    if replays[0].storage_bytes_per_token is not None:
        rows[3:3] = [
            ("from storage per token", *(format_size(r.storage_bytes_per_token) for r in replays)),
            ("page faults per token", *(f"{r.page_faults_per_token:.2f}" for r in replays)),
        ]
    say_table(rows, "<" + ">" * len(replays))
