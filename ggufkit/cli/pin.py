import contextlib
import shlex
import threading
from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, placements, unused
from ggufkit.cli.output import say, say_json, say_table
from ggufkit.units import format_size


@click.command("pin")
@options.model
@options.machine
@options.layout
@options.expert_counts
@click.option("--warm", is_flag=True, help="Only read the hot set in, and exit.")
@click.option("--status", is_flag=True, help="Show what is resident now, and exit.")
@click.option("--tensors", is_flag=True, help="With --status, list every tensor.")
@options.as_json
def command(
    model: Path | None, warm: bool, status: bool, tensors: bool, as_json: bool, **arguments: Any
) -> None:
    """Hold the hot set in RAM until stopped, where `exec` cannot stream.

    It follows the plan that `split` embedded, or with --ram-gib plans on the spot. Any runtime
    that keeps the files mapped then finds those pages in memory.

    \b
    Example:
      ggufkit pin model.gguf --ram-gib 32 --warm
    """
    from ggufkit.measure.residency import hot_set, residency

    if status:
        unused.refuse_beside("--status", "MODEL", "--tensors", "--json")
        facts = residency(model)
        return say_json(facts) if as_json else _say_status(facts, tensors)
    if tensors or as_json:
        raise click.UsageError("--tensors and --json go with --status.")
    hot = hot_set(model, **arguments)
    placements.say_placement(hot.placement.to_json())
    say(f"Run it:  {shlex.join(hot.launch)}")
    if warm:
        hot.warm()
        return say(f"Read {format_size(hot.size)} into the page cache.")
    with hot.pinned(), contextlib.suppress(KeyboardInterrupt):
        say(f"Pinned {format_size(hot.size)}. Stop this with Ctrl-C to let it go.")
        threading.Event().wait()


def _say_status(facts: dict[str, Any], tensors: bool) -> None:
    parts = [(t["name"], t) for t in facts["tensors"] if tensors] + list(facts["groups"].items())
    rows = [
        (
            name,
            *map(format_size, (p["resident"], p["size"])),
            f"{p['resident'] / (p['size'] or 1):.0%}",
        )
        for name, p in parts
    ]
    say_table([("", "resident", "of", ""), *rows], "<>>>")
