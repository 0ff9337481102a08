"""How `plan`, `split`, `pin` and `profile` present placements and hit rates."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggufkit.cli.output import say, say_table
from ggufkit.units import format_size

_SPENT_ON = {
    "reserve": "reserve for the system",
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
    machine = plan["machine"]
    layout, gpu = machine["layout"], machine["vram"]
    vram = f"{format_size(gpu)} of VRAM" if gpu else "no GPU"
    say(
        f"For {format_size(machine['ram'])} of RAM, {vram}, "
        f"{layout['name']} storage and a context of {machine['context']:,} tokens:"
    )
    rows = [
        (group, *(format_size(n) if n else "-" for n in sizes.values()))
        for group, sizes in plan["bytes"].items()
    ]
    say_table([("", "GPU", "RAM", "storage"), *rows], "<>>>")
    say("RAM goes to")
    ram = plan["ram"]
    say_table(
        [(w, format_size(ram[k])) for k, w in _SPENT_ON.items() if ram[k] or k == "reserve"], "<>"
    )
    speeds = f"RAM at {layout['ram_gb_s']:g} GB/s" + f", VRAM at {layout['vram_gb_s']:g}" * bool(
        gpu
    )
    helper = ", with `ggufkit pin` running" * plan["pinned"]
    say(f"Estimate for one token{helper}{', streamed' * plan['streamed']} ({speeds})")
    _say_forecasts([each["forecast"] for each in (plan, streaming) if each])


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
    speed, *other = (f"{each['tokens_per_second']:,.1f}" for each in forecasts)
    name = forecasts[0]["bottleneck"]
    cause = "neither experts nor table" if name == "neither" else f"the {name}"
    streamed = f", or {other[0]} streamed" if other else ""
    say(f"At most {speed} tokens per second{streamed}. Bottleneck: {cause}.")


def hit_rate_rows(rates: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """A table with a column for each resident share. `rates` has the fields of `HitRates`."""
    places = [i for i, share in enumerate(rates["shares"]) if share in _SHOWN_SHARES]
    curves = {"resident": "shares", "fill order": "fill_order", "LRU": "lru", "chance": "shares"}
    return [(label, *(f"{rates[key][i]:.0%}" for i in places)) for label, key in curves.items()]


def say_hit_rates(rates: Mapping[str, Any]) -> None:
    say(f"Expert hit rate on {rates['tokens']:,} held-out tokens")
    rows = hit_rate_rows(rates)
    say_table(rows, "<" + ">" * (len(rows[0]) - 1))
