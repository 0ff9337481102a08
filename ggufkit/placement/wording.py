"""Phrases for a plan, as `Placement.to_json` gives it, which the terminal and the report share."""

from collections.abc import Mapping
from typing import Any

from ggufkit.units import format_size

Facts = Mapping[str, Any]


def machine_in_words(machine: Facts) -> str:
    return (
        f"{format_size(machine['ram'])} of RAM, {_gpus(machine)}, {machine['layout']['name']} "
        f"storage and a context of {machine['context']:,} tokens"
    )


def _gpus(machine: Facts) -> str:
    if machine["unified"]:
        return f"a GPU that may have {format_size(machine['vram'])} of it"
    if machine["cards"]:
        return f"GPUs of {' and '.join(map(format_size, machine['cards']))}"
    return f"{format_size(machine['vram'])} of VRAM" if machine["vram"] else "no GPU"


def range_in_words(forecast: Facts) -> str:
    """To two digits, which is more than is known."""
    ends = (float(f"{speed:.2g}") for speed in forecast["range"])
    return " to ".join(f"{end:,.0f}" if end >= 10 else f"{end:g}" for end in ends)


def assumptions_in_words(plan: Facts, streaming: Facts | None = None) -> str:
    layout, forecast = plan["machine"]["layout"], plan["forecast"]
    memories = [f"RAM's {layout['ram_gb_s']:g} GB/s (--ram-gb-s)"]
    memories += [f"the GPU's {layout['vram_gb_s']:g} (--vram-gb-s)"] * bool(
        forecast["gpu"]["bytes"]
    )
    share = f"{forecast['memory_share']:.0%}"
    words = f"That assumes enough cores to use {share} to 100% of {' and '.join(memories)}"
    doubts = [
        f"{' and '.join(f'{n:g}' for n in factors)} times for the {part}"
        for part in ("experts", "table")
        if (factors := _doubts(part, plan, streaming))
    ]
    if doubts:
        words += (
            f", a drive with {layout['bandwidth_mb_s']:,g} MB/s and {layout['latency_ms']:g} ms "
            f"(--layout), and reads from it that are off by up to {', and '.join(doubts)}"
        )
    return f"{words}."


def _doubts(part: str, *plans: Facts | None) -> list[float]:
    forecasts = (plan["forecast"] for plan in plans if plan)
    return list(dict.fromkeys(each["doubt"][part] for each in forecasts if each[part]["reads"]))
