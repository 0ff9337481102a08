"""The time of one generated token, from the bytes that it moves, and how far off that may be."""

from dataclasses import asdict, dataclass
from typing import Any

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
class Doubt:
    """By what factor the reads from storage may be more or fewer than is estimated."""

    experts: float = 1.0
    table: float = 1.0


def doubt_of(traced: bool, counted: bool, measured_table: bool) -> Doubt:
    """`traced` is for a cache that has held-out hit rates, and `counted` for mere counts. The
    factors cover the runs in docs/benchmarks.md."""
    return Doubt(1.5 if traced else 2.5 if counted else 3.0, 1.5 if measured_table else 2.0)


@dataclass(frozen=True)
class Forecast:
    gpu: Traffic
    ram: Traffic  # includes what storage has delivered to it
    experts: Traffic  # from storage
    table: Traffic  # from storage
    doubt: Doubt = Doubt()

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
