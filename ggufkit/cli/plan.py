import shlex
from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, placements
from ggufkit.cli.output import say, say_json


@click.command("plan")
@options.model
@options.machine
@options.layout
@options.expert_counts
@options.as_json
def command(model: Path | None, as_json: bool, **arguments: Any) -> None:
    """Name the bottleneck on a machine, and rank the remedies.

    It reads only headers. RAM, VRAM and the layout that are not given are this machine's.

    \b
    Example:
      ggufkit plan model.gguf --ram-gib 32
    """
    from ggufkit.measure.advice import advise

    advice = advise(model, **arguments)
    facts = advice.to_json()
    if as_json:
        return say_json(facts)
    placements.say_placement(facts, facts["streaming"])
    say(f"Run it as it is:  {shlex.join(advice.launch)}")
    say("Remedies, with their estimated gain")
    for remedy in advice.remedies:
        say(f"  {remedy.gain:5.2f}x  {remedy.summary}{' (lossy)' * remedy.lossy}")
        for words in remedy.commands:
            say(f"            {shlex.join(words)}")
