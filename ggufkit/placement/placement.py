"""What the planner returns: where each byte goes, and the forecast that follows."""

from dataclasses import asdict, dataclass
from typing import Any

from ggufkit.experts.order import Pairs
from ggufkit.placement.forecast import Forecast
from ggufkit.placement.gpu import Offload
from ggufkit.placement.machine import Machine
from ggufkit.placement.server import Server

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
