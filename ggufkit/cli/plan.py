import shlex
from typing import Any

import click

from ggufkit.cli import options, placements, uses
from ggufkit.cli.output import say, say_json
from ggufkit.paths import absolute_paths_in, folders_of, with_relative_paths, without_folders
from ggufkit.units import format_size


@click.command("plan")
@options.models_anywhere
@options.machine
@options.layout
@options.expert_counts
@options.as_json
def command(model: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Name the bottleneck on a machine, and rank the remedies.

    It reads only headers, so MODEL may also be hf://ORG/REPO[/FILE or :QUANT], a URL or an
    unfinished download. The quants of a repository, a folder or a list are ranked, and the plan is
    for the best. What is not given of the machine is read from this one.

    \b
    Example:
      ggufkit plan model.gguf --ram-gib 32
    """
    from ggufkit.measure.advice import advise

    advice = advise(model, **arguments)
    facts = advice.to_json()
    if as_json:
        for row in facts["ranking"]:
            folders = folders_of(absolute_paths_in(row))
            row["problem"] = without_folders(row["problem"], folders)
        return say_json(with_relative_paths(facts))
    if advice.ranking:
        placements.say_ranking(facts["ranking"])
    placements.say_placement(facts, facts["streaming"])
    if advice.download:
        say(f"Its files take {format_size(advice.size)}.")
    uses.say_download(advice.download)
    say(f"Run it as it is:  {shlex.join(advice.launch)}")
    say("Remedies, with their estimated gain")
    for remedy in advice.remedies:
        say(f"  {remedy.gain:5.2f}x  {remedy.summary}{' (lossy)' if remedy.lossy else ''}")
        for words in remedy.commands:
            say(f"            {shlex.join(words)}")
