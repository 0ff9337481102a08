"""How `plan`, `split`, `pin` and `profile` present placements and hit rates."""

from collections.abc import Mapping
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


def say_placement(plan: Mapping[str, Any]) -> None:
    """`plan` is what `Placement.to_json` gives."""
    machine, forecast = plan["machine"], plan["forecast"]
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
    say(f"Estimate for one token{', with `ggufkit pin` running' * plan['pinned']} ({speeds})")
    traffic = [
        (
            words,
            format_size(each["bytes"]),
            f"{each['reads']:,.1f}",
            f"{1e3 * each['seconds']:,.2f} ms",
        )
        for key, words in _TRAFFIC.items()
        if (each := forecast[key])["reads"]
    ]
    say_table([("from", "bytes", "reads", "time"), *traffic], "<>>>")
    name = forecast["bottleneck"]
    cause = "neither experts nor table" if name == "neither" else f"the {name}"
    say(f"At most {forecast['tokens_per_second']:,.1f} tokens per second. Bottleneck: {cause}.")


def hit_rate_rows(rates: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """A table with a column for each resident share. `rates` has the fields of `HitRates`."""
    places = [i for i, share in enumerate(rates["shares"]) if share in _SHOWN_SHARES]
    curves = {"resident": "shares", "fill order": "fill_order", "LRU": "lru", "chance": "shares"}
    return [(label, *(f"{rates[key][i]:.0%}" for i in places)) for label, key in curves.items()]


def say_hit_rates(rates: Mapping[str, Any]) -> None:
    say(f"Expert hit rate on {rates['tokens']:,} held-out tokens")
    rows = hit_rate_rows(rates)
    say_table(rows, "<" + ">" * (len(rows[0]) - 1))
