"""The `plan` command, and the printing of placements and hit rates that other commands share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ggufkit
from ggufkit import shell
from ggufkit.cli import options
from ggufkit.cli.output import say, say_json, say_table
from ggufkit.paths import absolute_paths_in, folders_to_strip, with_relative_paths, without_folders
from ggufkit.units import format_size

if TYPE_CHECKING:
    from ggufkit.plan.advice import Advice
    from ggufkit.store.safetensors import Safetensors

Json = Mapping[str, Any]
_RAM_USES = {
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


@click.command("plan")
@options.models_anywhere
@options.machine
@options.layout
@options.expert_counts
@options.as_json
def plan_command(model: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Say how to run a model on a machine, how fast it will be, and what would be faster.

    It reads only headers, so MODEL may also be hf://ORG/REPO[/FILE or :QUANT], a URL or an
    unfinished download. The quants of a repository, a folder or a list are ranked, and the plan is
    for the best. For safetensors, it estimates what fits. What is not given of the machine is read
    from this one.

    \b
    Example:
      ggufkit plan model.gguf --ram-gib 32
      ggufkit plan model.gguf --machine rtx-4090 --ram-gib 64
    """
    from ggufkit.store.browse import NotConvertedError

    try:
        advice = ggufkit.advise(model, **arguments)
    except NotConvertedError as error:
        if len(model) > 1 or arguments.pop("profile") or arguments.pop("imatrix"):
            raise
        return _say_outlook(error.model, as_json, arguments)
    facts = advice.to_json()
    if as_json:
        for row in facts["ranking"]:
            folders = folders_to_strip(absolute_paths_in(row))
            row["problem"] = without_folders(row["problem"], folders)
        return say_json(with_relative_paths(facts))
    _say_answer(advice)
    say()
    if advice.ranking:
        _say_ranking(facts["ranking"])
    say_placement(facts, facts["streaming"])
    if advice.answer.forecast and advice.launch not in advice.answer.commands:
        say(f"As it is:  {shell.join(advice.launch)}")
    for lossy, title in ((False, "Exact remedies"), (True, "Lossy remedies")):
        remedies = [r for r in advice.remedies if r.lossy == lossy and r.commands]
        if remedies:
            say(f"{title}, each with its estimated gain over the model as it is")
        for remedy in sorted(remedies, key=lambda each: -round(each.gain, 2)):
            say(f"  {remedy.gain:5.2f}x  {remedy.summary}")
            for argv in remedy.commands:
                say(f"            {shell.join(argv)}")


def _say_answer(advice: "Advice") -> None:
    from ggufkit.plan.forecast import PROMPT_TOKENS, describe_duration, rounded

    line, forecast = advice.answer.summary, advice.answer.forecast
    if advice.download or advice.ranking:
        verb, name = "Download" if advice.download else "Take", Path(advice.model).name
        line = f"{verb} {name} ({format_size(advice.size)}). {line}"
    if forecast:
        line += (
            f": about {rounded(forecast.expected)} tokens per second, and "
            f"{describe_duration(forecast.prompt_seconds)} for a prompt of {PROMPT_TOKENS:,} tokens"
        )
    say(f"{line}.")
    for argv in filter(None, [advice.download, *advice.answer.commands]):
        say(f"  {shell.join(argv)}")


def _say_outlook(model: "Safetensors", as_json: bool, machine: Json) -> None:
    from ggufkit.plan.forecast import describe_machine
    from ggufkit.plan.unconverted import outlook_for

    outlook = outlook_for(model, **machine)
    if as_json:
        return say_json(with_relative_paths(outlook.to_json()))
    weights, size = f"{outlook.weights / 1e9:.3g} billion weights", format_size(outlook.size)
    say(f"{outlook.model} has {weights} in safetensors, which convert to a GGUF of {size}.")
    say(f"For {describe_machine(outlook.machine.to_json())}, by its config and headers:")
    for option in outlook.options:
        say(f"  {option.summary}, at about {option.bits:.1f} bits per weight")
        say(f"    {shell.join(option.command)}")
    say("Once it is converted, `plan` gives speeds too.")


def _say_ranking(ranking: Sequence[Json]) -> None:
    from ggufkit.plan.forecast import describe_speed

    common = ranking[0]["model"]  # becomes the common folder or repository, with its separator
    while common and not (
        common[-1] in "/\\" and all(e["model"].startswith(common) for e in ranking)
    ):
        common = common[:-1]
    folder = common[:-1]
    rows, problems = [["", "size", "GPU", "RAM", "storage", "tokens/s", "loss", ""]], []
    for each in ranking:
        name = each["model"].removeprefix(common)
        if each["problem"]:
            problems.append(f"  {name} does not run: {each['problem']}")
        else:
            sizes = map(_size_cell, (each["size"], *each["bytes"].values()))
            speed, how = describe_speed(each["forecast"]), "streamed" if each["streamed"] else ""
            rows.append([name, *sizes, speed, f"{each['loss']:.3f}", how])
    title = f"Quants of {folder}" if folder else "Quants"
    say(f"{title}, the best first. The loss is a guess at the KL divergence:")
    say_table(rows, "<>>>>>><")
    for problem in problems:
        say(problem)
    say(f"Best: {ranking[0]['model']}, by the least loss at a fair speed, or else by speed.")


def say_placement(plan: Json, streaming: Json | None = None) -> None:
    """Print a `Placement.to_json()` and its speed forecast, compared with `streaming` if given."""
    from ggufkit.plan.forecast import describe_assumptions, describe_machine, describe_speed

    say(f"For {describe_machine(plan['machine'])}:")
    rows = [(group, *map(_size_cell, tiers.values())) for group, tiers in plan["bytes"].items()]
    say_table([("", "GPU", "RAM", "storage"), *rows], "<>>>")
    say("RAM goes to")
    uses = (use for use in _RAM_USES if plan["ram"].get(use) or use == "reserve")
    say_table([(_RAM_USES[use], format_size(plan["ram"][use])) for use in uses], "<>")
    if (caches := plan["server"]["size"]) and not plan["streamed"]:
        say(f"  llama-server's slots and caches may take {format_size(caches)} of what is spare")
    how = ", streamed" if plan["streamed"] else ""
    say(f"Estimate for one token{', with `ggufkit pin` running' if plan['pinned'] else how}")
    _say_traffic([each["forecast"] for each in (plan, streaming) if each])
    speed, bottleneck = describe_speed(plan["forecast"]), plan["forecast"]["bottleneck"]
    streamed = f", or {describe_speed(streaming['forecast'])} streamed" if streaming else ""
    cause = "neither experts nor table" if bottleneck == "neither" else f"the {bottleneck}"
    say(f"Expect {speed} tokens per second{streamed}. Bottleneck: {cause}.")
    say(describe_assumptions(plan, streaming))


def _say_traffic(forecasts: Sequence[Json]) -> None:
    rows = [["", "stock", "", "", "streamed", "", ""]] if len(forecasts) > 1 else []
    rows.append(["from", *["bytes", "reads", "time"] * len(forecasts)])
    for source, label in _TRAFFIC.items():
        if any(each[source]["reads"] for each in forecasts):
            rows.append([label])
            for traffic in (each[source] for each in forecasts):
                time = f"{1e3 * traffic['seconds']:,.2f} ms"
                rows[-1] += [format_size(traffic["bytes"]), f"{traffic['reads']:,.1f}", time]
    say_table(rows, "<" + ">>>" * len(forecasts))


def _size_cell(size: int) -> str:
    return format_size(size) if size else "-"


def say_hit_rates(rates: Json) -> None:
    """Print a `HitRates` as a table, for 10%, 25% and 50% of the experts resident in memory."""
    say(f"Expert hit rate on {rates['tokens']:,} held-out tokens")
    shown = [i for i, share in enumerate(rates["shares"]) if share in (0.1, 0.25, 0.5)]
    curves = {"resident": "shares", "fill order": "fill_order", "LRU": "lru", "chance": "shares"}
    rows = [(label, *(f"{rates[key][i]:.0%}" for i in shown)) for label, key in curves.items()]
    say_table(rows, "<" + ">" * len(shown))
