"""What the planner returns: where each byte goes, and the forecast that follows."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ggufkit.container.header import TensorShape
from ggufkit.container.tensors import TABLE
from ggufkit.experts.usage import Pairs
from ggufkit.llamacpp.programs import Server
from ggufkit.plan.demand import Demand
from ggufkit.plan.machine import GPU_RESERVE, Machine
from ggufkit.units import format_size

# What goes on the GPUs, much as llama.cpp's own fitting has it, in terms of -ngl and --n-cpu-moe.
#
# A dense byte is read by every token and an expert's by few, so dense weights go first, from the
# output downwards. Whole layers of experts then take what is left, again from the last.


_ALIGNMENT = 256  # of a tensor in a GPU's buffer


@dataclass(frozen=True)
class Offload:
    layers: int = 0  # -ngl, which counts the output as one
    cpu_expert_layers: int = 0  # --n-cpu-moe
    tensors: frozenset[str] = frozenset()
    context: int = 0
    size: int = 0  # of everything above, and of a second copy of tied embeddings


def offload(demand: Demand, cards: Sequence[int], with_experts: bool = True) -> Offload:
    """A layer's dense weights lie on one card, and so do its experts."""
    rooms, blocks = [card - GPU_RESERVE for card in cards], len(demand.context)
    names: set[str] = set()
    size = context = layers = 0

    def take(tensors: Iterable[TensorShape], extra: int = 0) -> bool:
        nonlocal size
        movable = [tensor for tensor in tensors if tensor.name != TABLE]  # a stub stays
        needed = extra + sum(tensor.nbytes + _ALIGNMENT for tensor in movable)
        card = next((i for i, room in enumerate(rooms) if needed <= room), None)
        if card is not None:
            names.update(tensor.name for tensor in movable)
            rooms[card] -= needed
            size += needed
        return card is not None

    copy = demand.embeddings.nbytes if demand.embeddings and demand.tied else 0
    for block in range(blocks, -1, -1):
        own = demand.context[block] if block < blocks else 0
        if not take(demand.dense[block], own if block < blocks else copy):
            break
        layers, context = layers + 1, context + own
    cpu_expert_layers = blocks
    if demand.experts and with_experts and layers > blocks:
        for block in reversed(demand.experts.routed):
            if not take(demand.experts.tensors[block]):
                break
            cpu_expert_layers = block
    return Offload(layers, cpu_expert_layers, frozenset(names), context, size)


# The time of one generated token, from the bytes that it moves, and how far off that may be.


_NEGLIGIBLE = 0.1  # of a token's time
# The least of the memory's bandwidth that a run gets, since it also has arithmetic to do.
MEMORY_SHARE = 1 / 3


@dataclass(frozen=True)
class Traffic:
    """For one generated token."""

    bytes: float = 0.0
    reads: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True)
class Uncertainty:
    """By what factor the reads from storage may be more or fewer than is estimated."""

    experts: float = 1.0
    table: float = 1.0


def uncertainty_of(traced: bool, counted: bool, measured_table: bool) -> Uncertainty:
    """`traced` is for a cache that has held-out hit rates, and `counted` for mere counts. The
    factors cover the runs in docs/benchmarks.md."""
    return Uncertainty(1.5 if traced else 2.5 if counted else 3.0, 1.5 if measured_table else 2.0)


@dataclass(frozen=True)
class Forecast:
    gpu: Traffic
    ram: Traffic  # includes what storage has delivered to it
    experts: Traffic  # from storage
    table: Traffic  # from storage
    doubt: Uncertainty = Uncertainty()

    @property
    def tokens_per_second(self) -> float:
        """With the full bandwidth, and reads as estimated. It serves to compare plans."""
        return self._speed(1.0, 0)

    @property
    def without_storage(self) -> float:
        """The same, were there RAM for everything."""
        return 1 / max(self.gpu.seconds + self.ram.seconds, 1e-12)

    @property
    def range(self) -> tuple[float, float]:
        """The tokens per second between which a run is expected."""
        return self._speed(MEMORY_SHARE, 1), self._speed(1.0, -1)

    @property
    def bottleneck(self) -> str:
        seconds, name = max((self.experts.seconds, "experts"), (self.table.seconds, "table"))
        return name if seconds * self.tokens_per_second > _NEGLIGIBLE else "neither"

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "memory_share": MEMORY_SHARE,
            "tokens_per_second": self.tokens_per_second,
            "range": list(self.range),
            "bottleneck": self.bottleneck,
        }

    def _speed(self, memory_share: float, doubts: int) -> float:
        seconds = (self.gpu.seconds + self.ram.seconds) / memory_share
        seconds += self.experts.seconds * self.doubt.experts**doubts
        seconds += self.table.seconds * self.doubt.table**doubts
        return 1 / max(seconds, 1e-12)


TIERS = ("gpu", "ram", "storage")
WORTHWHILE = 1.05  # the least gain that is recommended


@dataclass(frozen=True, eq=False)
class Placement:
    machine: Machine
    pinned: bool  # or else the page cache chooses which experts stay
    offload: Offload
    hot_experts: Pairs  # in RAM
    bytes: dict[str, dict[str, int]]  # by group and tier; each byte of the model counts once
    ram: dict[str, int]  # what the installed RAM is spent on, in whole pages
    forecast: Forecast
    streamed: bool = False  # the bridge's cache holds the experts, in ram["experts"]
    mode: tuple[str, ...] = ()  # llama-server's flags for this kind of model
    server: Server = Server()  # within the reserve, and the RAM that is unused

    def is_cold(self, group: str) -> bool:
        return bool(self.bytes.get(group, {}).get("storage"))

    def gain_over(self, other: "Placement") -> float:
        return self.forecast.tokens_per_second / other.forecast.tokens_per_second

    def to_json(self) -> dict[str, Any]:
        machine = self.machine
        return {
            "machine": {**asdict(machine), "reserved": machine.reserved},
            "pinned": self.pinned,
            "streamed": self.streamed,
            "gpu_layers": self.offload.layers,
            "cpu_expert_layers": self.offload.cpu_expert_layers,
            "hot_experts": len(self.hot_experts),
            "bytes": self.bytes,
            "ram": self.ram,
            "server": asdict(self.server),
            "forecast": self.forecast.to_json(),
        }


# Phrases for a plan, as `Placement.to_json` gives it, which the terminal and the report share.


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


# Telling the user which of a forecast's figures were not measured.


log = logging.getLogger(__name__)


def note_assumptions(demand: Demand, placement: Placement) -> None:
    if placement.is_cold("experts") and not demand.usage:
        log.info(
            "with no expert profile, their use is taken to be as uneven as is typical. "
            "--imatrix or --profile gives real counts"
        )
    elif placement.is_cold("experts") and demand.usage and not demand.usage.hit_rates:
        log.info(
            "counts alone flatter a fill order, and understate the page cache. "
            "A profile made with --experts or --trace has held-out hit rates"
        )
    if placement.is_cold("table") and demand.table and not demand.table.measured:
        log.info("table reads are those typical of prose. `ggufkit bench` measures your own")
