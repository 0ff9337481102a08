"""The machine that a plan is for."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ggufkit import hardware
from ggufkit import hardware as graphics
from ggufkit.container.model import Model
from ggufkit.errors import UsageError, unused
from ggufkit.llamacpp.programs import Installation
from ggufkit.store.locate import ModelPath
from ggufkit.store.presets import Layout, load_layout
from ggufkit.table.paged import files_of
from ggufkit.units import GIB, KIB, amounts, as_argument, format_size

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
                raise UsageError(f"--{name.replace('_', '-')} needs --ram-gib", "Add it")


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
            "with --unified, --vram-gib is the one part of the RAM that the GPU may have",
            f"Give a number above 0 and up to {ram_gib:g}, or leave it out",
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


# This machine as the planner wants it, with what the user gave in place of what is found.


log = logging.getLogger(__name__)


def this_machine(
    model: Model,
    ram_gib: float | None,
    details: Details,
    layout: ModelPath | None,
    engine: Installation,
) -> tuple[Machine, str]:
    """And its layout, as --layout would name it."""
    drive, name = (load_layout(layout), as_argument(layout)) if layout else _drive_under(model)
    own_ram = ram_gib is None
    if ram_gib is None and not (ram_gib := _in_gib(hardware.ram() or 0)):
        raise UsageError("this system does not say how much RAM it has", "Give --ram-gib")
    if details.vram_gib is None and not details.unified:
        cards, shared = _gpus(engine)
        # The part that a GPU may have of this RAM says nothing of another amount.
        known = not shared or (cards and own_ram and cards[0] <= ram_gib * GIB)
        sizes = list(map(_in_gib, cards)) if known else None
        details = details._replace(vram_gib=sizes, unified=shared)
        own_ram = own_ram or shared
        if sizes and not shared and not details.vram_gb_s and drive.vram_gb_s == Layout.vram_gb_s:
            details = details._replace(vram_gb_s=graphics.nvidia_bandwidth())
    if own_ram and not details.ram_gb_s and drive.ram_gb_s == Layout.ram_gb_s:
        details = details._replace(ram_gb_s=graphics.apple_bandwidth() or hardware.ram_bandwidth())
    return machine_of(drive, ram_gib, details), name


def _drive_under(model: Model) -> tuple[Layout, str]:
    """For a model that is not here yet, the drive of the current folder."""
    last_file = files_of(model)[-1]
    place = last_file if not model.shelf.remote and last_file.exists() else Path()
    if not (name := hardware.storage_class(place)):
        name = "nvme"
        log.info(
            "this drive is of no known kind, so nvme is assumed. Name one with --layout, or "
            "measure it with `ggufkit bench --write-layout`"
        )
    drive, readahead = load_layout(name), hardware.readahead(place)
    return drive if readahead is None else replace(drive, readahead_kib=readahead // KIB), name


def _gpus(engine: Installation) -> tuple[list[int], bool]:
    """Their memory, and whether it is a part of the RAM. The installed llama.cpp knows best which
    it can use, and takes an integrated one only where there is no other."""
    if (devices := engine.devices()) is None:
        return _usable(graphics.cards()), bool(graphics.apple_chip())
    if own := [size for name, size in devices if not graphics.is_integrated(name)]:
        return own, False
    if not devices and (idle := _usable(graphics.cards())):
        log.warning(
            "%s cannot use this machine's GPU (%s), so the plan is without it. Install a build "
            "of llama.cpp for it",
            *(engine.path, format_size(sum(idle))),
        )
    return [size for _, size in devices[:1]], bool(devices)


def _usable(cards: tuple[int, ...]) -> list[int]:
    """Not the little that an integrated GPU sets aside."""
    return [size for size in cards if size > GPU_RESERVE]


def _in_gib(size: int) -> float:
    """Rounded down, so that the printed commands give this very plan."""
    return size * 100 // GIB / 100
