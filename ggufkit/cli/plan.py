import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ggufkit.cli import options, output
from ggufkit.cli.output import say, say_json, say_table
from ggufkit.paths import absolute_paths_in, folders_of, with_relative_paths, without_folders
from ggufkit.plan.placement import assumptions_in_words, machine_in_words, range_in_words
from ggufkit.units import format_size

# How `plan`, `split`, `pin` and `profile` present placements and hit rates.


_SPENT_ON = {
    "reserve": "reserve for the system",
    "gpu": "what the GPU holds",
    "context": "context",
    "dense": "dense weights",
    "experts": "experts",
    "table": "table",
    "cold reads": "room for cold reads",
    "unused": "unused",
}
_TRAFFIC = {"gpu": "GPU", "ram": "RAM", "experts": "storage, experts", "table": "storage, table"}
_SHOWN_SHARES = (0.1, 0.25, 0.5)


def say_placement(plan: Mapping[str, Any], streaming: Mapping[str, Any] | None = None) -> None:
    """Both are what `Placement.to_json` gives. Of `streaming`, only the forecast is shown."""
    say(f"For {machine_in_words(plan['machine'])}:")
    rows = [
        (group, *(format_size(n) if n else "-" for n in sizes.values()))
        for group, sizes in plan["bytes"].items()
    ]
    say_table([("", "GPU", "RAM", "storage"), *rows], "<>>>")
    say("RAM goes to")
    ram = plan["ram"]
    spent = [(w, format_size(ram[k])) for k, w in _SPENT_ON.items() if ram.get(k) or k == "reserve"]
    say_table(spent, "<>")
    if (caches := plan["server"]["size"]) and not plan["streamed"]:
        say(f"  llama-server's slots and caches may take {format_size(caches)} of what is spare")
    helper = ", with `ggufkit pin` running" * plan["pinned"]
    say(f"Estimate for one token{helper}{', streamed' * plan['streamed']}")
    _say_forecasts([each["forecast"] for each in (plan, streaming) if each])
    say(assumptions_in_words(plan, streaming))


def say_ranking(ranking: Sequence[Mapping[str, Any]]) -> None:
    """It is what `Advice.to_json` gives."""
    names = [each["model"] for each in ranking]
    start = names[0].rpartition("/")[0]
    while start and not all(each.startswith(f"{start}/") for each in names):
        start = start.rpartition("/")[0]

    def name(each: Mapping[str, Any]) -> str:
        return str(each["model"].removeprefix(f"{start}/" * bool(start)))

    rows: list[Sequence[str]] = [("", "size", "GPU", "RAM", "storage", "tokens/s", "loss", "")]
    for each in (each for each in ranking if each["forecast"]):
        sizes = (format_size(n) if n else "-" for n in (each["size"], *each["bytes"].values()))
        speed, how = range_in_words(each["forecast"]), "streamed" * each["streamed"]
        rows.append((name(each), *sizes, speed, f"{each['loss']:.3f}", how))
    origin = f" of {start}" * bool(start)
    say(f"Quants{origin}, the best first. The loss is a guess at the KL divergence:")
    say_table(rows, "<>>>>>><")
    for each in (each for each in ranking if each["problem"]):
        say(f"  {name(each)} does not run: {each['problem']}")
    say(f"Best: {ranking[0]['model']}, by the least loss at a fair speed, or else by speed.")


def _say_forecasts(forecasts: Sequence[Mapping[str, Any]]) -> None:
    def cells(each: Mapping[str, float]) -> tuple[str, ...]:
        time = f"{1e3 * each['seconds']:,.2f} ms"
        return format_size(each["bytes"]), f"{each['reads']:,.1f}", time

    rows: list[tuple[str, ...]] = [("from", *("bytes", "reads", "time") * len(forecasts))]
    if len(forecasts) > 1:
        rows.insert(0, ("", "stock", "", "", "streamed", "", ""))
    for key, words in _TRAFFIC.items():
        if any(each[key]["reads"] for each in forecasts):
            rows.append((words, *(cell for each in forecasts for cell in cells(each[key]))))
    say_table(rows, "<" + ">>>" * len(forecasts))
    speed, *other = map(range_in_words, forecasts)
    name = forecasts[0]["bottleneck"]
    cause = "neither experts nor table" if name == "neither" else f"the {name}"
    streamed = f", or {other[0]} streamed" if other else ""
    say(f"Expect {speed} tokens per second{streamed}. Bottleneck: {cause}.")


def hit_rate_rows(rates: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """A table with a column for each resident share. `rates` has the fields of `HitRates`."""
    places = [i for i, share in enumerate(rates["shares"]) if share in _SHOWN_SHARES]
    curves = {"resident": "shares", "fill order": "fill_order", "LRU": "lru", "chance": "shares"}
    return [(label, *(f"{rates[key][i]:.0%}" for i in places)) for label, key in curves.items()]


def say_hit_rates(rates: Mapping[str, Any]) -> None:
    say(f"Expert hit rate on {rates['tokens']:,} held-out tokens")
    rows = hit_rate_rows(rates)
    say_table(rows, "<" + ">" * (len(rows[0]) - 1))


@click.command("plan")
@options.models_anywhere
@options.machine
@options.layout
@options.expert_counts
@options.as_json
def plan_command(model: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Name the bottleneck on a machine, and rank the remedies.

    It reads only headers, so MODEL may also be hf://ORG/REPO[/FILE or :QUANT], a URL or an
    unfinished download. The quants of a repository, a folder or a list are ranked, and the plan is
    for the best. What is not given of the machine is read from this one.

    \b
    Example:
      ggufkit plan model.gguf --ram-gib 32
    """
    from ggufkit.plan.advice import advise

    advice = advise(model, **arguments)
    facts = advice.to_json()
    if as_json:
        for row in facts["ranking"]:
            folders = folders_of(absolute_paths_in(row))
            row["problem"] = without_folders(row["problem"], folders)
        return say_json(with_relative_paths(facts))
    if advice.ranking:
        say_ranking(facts["ranking"])
    say_placement(facts, facts["streaming"])
    if advice.download:
        say(f"Its files take {format_size(advice.size)}.")
    output.say_download(advice.download)
    say(f"Run it as it is:  {shlex.join(advice.launch)}")
    say("Remedies, with their estimated gain")
    for remedy in advice.remedies:
        say(f"  {remedy.gain:5.2f}x  {remedy.summary}{' (lossy)' if remedy.lossy else ''}")
        for words in remedy.commands:
            say(f"            {shlex.join(words)}")
