"""The machine that a plan is for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ggufkit.errors import UsageError, unused
from ggufkit.given import amounts
from ggufkit.store.layouts import Layout
from ggufkit.units import GIB

DEFAULT_CONTEXT = 8192
# On each card: the 1 GiB that llama.cpp's fitting leaves free, the driver, and compute buffers.
GPU_RESERVE = 2 * GIB
_RESERVE, _RESERVED_ONE_IN = 2 * GIB, 16
_SMALL_MAC = 36 * GIB  # macOS lets the GPU have two thirds of this much, and 3/4 of more
_BANDWIDTHS = ("ram_gb_s", "vram_gb_s")

Cards = float | str | Sequence[float]  # GiB, as 24, "24,12" or [24, 12]


class Details(NamedTuple):
    """The options that go with --ram-gib."""

    vram_gib: Cards | None = None
    reserve_gib: float | None = None
    ctx: int | None = None
    unified: bool = False
    ram_gb_s: float | None = None
    vram_gb_s: float | None = None

    def refuse_alone(self, **others: Any) -> None:
        for name, value in (self._asdict() | others).items():
            if value is not None and value is not False:
                raise UsageError(f"--{name.replace('_', '-')} needs --ram-gib. Add it")


@dataclass(frozen=True)
class Machine:
    """Sizes are in bytes, as installed."""

    ram: int
    layout: Layout
    vram: int = 0  # of all cards
    reserve: int | None = None  # for the system, and llama.cpp's own buffers and caches
    context: int = DEFAULT_CONTEXT
    table_layout: Layout | None = None  # if the table lies on another drive
    cards: tuple[int, ...] = ()  # how `vram` is divided, if there are several
    unified: bool = False  # `vram` is the part of `ram` that the GPU may have
    stated: tuple[str, ...] = ()  # the bandwidths in `layout` that its file does not give

    @property
    def gpus(self) -> tuple[int, ...]:
        return self.cards or (self.vram,) * bool(self.vram)

    @property
    def reserved(self) -> int:
        return _RESERVE + self.ram // _RESERVED_ONE_IN if self.reserve is None else self.reserve

    @property
    def for_server(self) -> int:
        """The part of the reserve that llama-server's caches may have."""
        return min(self.ram // _RESERVED_ONE_IN, self.reserved // 2)

    def least_ram(self, needed: int) -> int:
        """The RAM that leaves `needed` bytes beside the reserve."""
        if self.reserve is not None:
            return needed + self.reserve
        return (needed + _RESERVE) * _RESERVED_ONE_IN // (_RESERVED_ONE_IN - 1) + 1

    @property
    def flags(self) -> list[str]:
        """The options that describe it, the layout aside."""
        reserve = () if self.reserve is None else (self.reserve,)
        sizes = {"ram": (self.ram,), "vram": self.gpus, "reserve": reserve}
        flags = []
        for name, own in sizes.items():
            flags += [f"--{name}-gib", ",".join(f"{size / GIB:.6g}" for size in own)] * bool(own)
        flags += ["--unified"] * self.unified
        for name in self.stated:
            flags += [f"--{name.replace('_', '-')}", f"{getattr(self.layout, name):g}"]
        return flags + ["--ctx", str(self.context)] * (self.context != DEFAULT_CONTEXT)


def machine_of(layout: Layout, ram_gib: float, details: Details) -> Machine:
    ram, unified = int(ram_gib * GIB), details.unified
    cards = tuple(int(n * GIB) for n in amounts("--vram-gib", details.vram_gib) if n)
    if unified and details.vram_gib is None:
        cards = (ram * 2 // 3 if ram <= _SMALL_MAC else ram * 3 // 4,)
    elif unified and (len(cards) != 1 or cards[0] > ram):
        raise UsageError(
            "with --unified, --vram-gib is the one part of the RAM that the GPU may have. "
            f"Give a number above 0 and up to {ram_gib:g}, or leave it out"
        )
    if details.vram_gb_s and not cards:
        raise unused("--vram-gb-s", "--vram-gib")
    rates: dict[str, Any] = {n: rate for n in _BANDWIDTHS if (rate := getattr(details, n))}
    if unified:
        layout = replace(layout, vram_gb_s=details.ram_gb_s or layout.ram_gb_s)
    reserve = None if details.reserve_gib is None else int(details.reserve_gib * GIB)
    return Machine(
        ram, replace(layout, **rates), sum(cards), reserve, details.ctx or DEFAULT_CONTEXT,
        cards=cards if len(cards) > 1 else (), unified=unified, stated=tuple(rates),
    )  # fmt: skip
