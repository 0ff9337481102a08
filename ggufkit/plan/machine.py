"""The machine that a model runs on: given by options, detected, or stored in a model's keys.

`plan`, `split`, `quantize`, `pin` and `exec` all describe their machine as a `Machine`.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ggufkit import hardware
from ggufkit.container.model import Model
from ggufkit.container.tensors import PLAN_KEY
from ggufkit.errors import InputError, UsageError, unused_option
from ggufkit.llamacpp.programs import Installation
from ggufkit.presets import Layout, layout_from, load_layout
from ggufkit.store.locate import ModelPath
from ggufkit.table.model import files_of
from ggufkit.units import GIB, KIB, as_argument, as_numbers, format_size

DEFAULT_CONTEXT = 8192
PLAN_VERSION = 1
# On each card: the 1 GiB that llama.cpp's fitting leaves free, the driver, and compute buffers.
GPU_RESERVE = 2 * GIB
_BASE_RESERVE = 2 * GIB  # of RAM, for the system and llama.cpp's buffers
SERVER_SHARE = 16  # One part in this many of the RAM is for llama-server's slots and caches.
_SMALL_MAC = 36 * GIB  # macOS lets the GPU have two thirds of this much, and 3/4 of more.

Cards = float | str | Sequence[float]  # GiB, as 24, "24,12" or [24, 12]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """The memory and the drive that a model gets. Sizes are in bytes."""

    ram: int
    layout: Layout  # the drive, and the bandwidths of RAM and VRAM
    gpus: tuple[int, ...] = ()
    reserve: int | None = None  # RAM that the model may not have, if not the default amount
    context: int = DEFAULT_CONTEXT
    unified: bool = False  # The one GPU's memory is a part of `ram`.
    stated: tuple[str, ...] = ()  # the bandwidths in `layout` that its file does not give
    table_layout: Layout | None = None  # if the table lies on another drive

    @property
    def reserved(self) -> int:
        return _BASE_RESERVE + self.ram // SERVER_SHARE if self.reserve is None else self.reserve

    def least_ram(self, needed: int) -> int:
        """Return the RAM that would leave `needed` bytes beside the reserve."""
        if self.reserve is not None:
            return needed + self.reserve
        return (needed + _BASE_RESERVE) * SERVER_SHARE // (SERVER_SHARE - 1) + 1

    @property
    def flags(self) -> list[str]:
        """The command-line options that describe this machine, apart from --layout."""
        flags = ["--ram-gib", f"{self.ram / GIB:.6g}"]
        if self.gpus:
            flags += ["--vram-gib", ",".join(f"{size / GIB:.6g}" for size in self.gpus)]
        if self.reserve is not None:
            flags += ["--reserve-gib", f"{self.reserve / GIB:.6g}"]
        if self.unified:
            flags.append("--unified")
        for name in self.stated:
            flags += [f"--{name.replace('_', '-')}", f"{getattr(self.layout, name):g}"]
        if self.context != DEFAULT_CONTEXT:
            flags += ["--ctx", str(self.context)]
        return flags

    def to_json(self) -> dict[str, Any]:
        return {
            "ram": self.ram,
            "layout": asdict(self.layout),
            "vram": sum(self.gpus),
            "reserve": self.reserve,
            "context": self.context,
            "table_layout": self.table_layout and asdict(self.table_layout),
            "cards": self.gpus if len(self.gpus) > 1 else (),
            "unified": self.unified,
            "stated": self.stated,
            "reserved": self.reserved,
        }


class MachineOptions(NamedTuple):
    """The options that describe a machine together with --ram-gib."""

    vram_gib: Cards | None = None
    reserve_gib: float | None = None
    ctx: int | None = None
    unified: bool = False
    ram_gb_s: float | None = None
    vram_gb_s: float | None = None

    def require_unset(self, **others: Any) -> None:
        """Refuse any of these options, and of `others`, for a command that has no --ram-gib."""
        for name, value in (self._asdict() | others).items():
            if value is not None and value is not False:
                raise UsageError(f"--{name.replace('_', '-')} needs --ram-gib", "Add it")


def machine_of(layout: Layout, ram_gib: float, options: MachineOptions) -> Machine:
    """Build the machine that the options describe. Nothing is detected."""
    ram = int(ram_gib * GIB)
    gpus = tuple(int(gib * GIB) for gib in as_numbers("--vram-gib", options.vram_gib) if gib)
    if options.unified:
        if options.vram_gib is None:
            gpus = (ram * 2 // 3 if ram <= _SMALL_MAC else ram * 3 // 4,)
        elif len(gpus) != 1 or gpus[0] > ram:
            raise UsageError(
                "with --unified, --vram-gib is the one part of the RAM that the GPU may have",
                f"Give a number above 0 and up to {ram_gib:g}, or leave it out",
            )
        layout = replace(layout, vram_gb_s=options.ram_gb_s or layout.ram_gb_s)
    if options.vram_gb_s and not gpus:
        raise unused_option("--vram-gb-s", "--vram-gib")
    rates = {name: rate for name in ("ram_gb_s", "vram_gb_s") if (rate := getattr(options, name))}
    reserve = None if options.reserve_gib is None else int(options.reserve_gib * GIB)
    layout, context = replace(layout, **rates), options.ctx or DEFAULT_CONTEXT
    return Machine(ram, layout, gpus, reserve, context, options.unified, stated=tuple(rates))


def detect_machine(
    layout: Layout, ram_gib: float | None, options: MachineOptions, installation: Installation
) -> Machine:
    """Build a machine from the options, and read what they leave out from this one."""
    is_own_ram = ram_gib is None
    if ram_gib is None and not (ram_gib := _in_gib(hardware.ram() or 0)):
        raise UsageError("this system does not say how much RAM it has", "Give --ram-gib")
    if options.vram_gib is None and not options.unified:
        gpus, unified = find_gpus(installation)
        # The part of this RAM that the GPU may have says nothing of another amount of RAM.
        applies = not unified or (gpus and is_own_ram and gpus[0] <= ram_gib * GIB)
        sizes = list(map(_in_gib, gpus)) if applies else None
        options = options._replace(vram_gib=sizes, unified=unified)
        is_own_ram = is_own_ram or unified
        if gpus and not unified and not options.vram_gb_s and layout.vram_gb_s == Layout.vram_gb_s:
            options = options._replace(vram_gb_s=hardware.nvidia_bandwidth())
    if is_own_ram and not options.ram_gb_s and layout.ram_gb_s == Layout.ram_gb_s:
        options = options._replace(ram_gb_s=hardware.ram_bandwidth())
    return machine_of(layout, ram_gib, options)


def _in_gib(size: int) -> float:
    """Round down to hundredths of a GiB, so that printed commands give exactly the same plan."""
    return size * 100 // GIB / 100


def find_gpus(installation: Installation) -> tuple[list[int], bool]:
    """Return the bytes of each GPU that llama.cpp would use, and whether they are part of the RAM.

    llama.cpp knows best, and takes an integrated GPU only where there is no other. The drivers
    stand in for a llama.cpp that cannot be asked.
    """
    if devices := installation.devices():
        discrete = [size for size, is_integrated in devices if not is_integrated]
        return discrete or [devices[0][0]], not discrete
    # A driver also lists the little that an integrated GPU sets aside.
    cards = [size for size in hardware.cards() if size > GPU_RESERVE]
    if devices is None:
        return cards, bool(hardware.apple_chip())
    if cards:
        log.warning(
            f"{installation.path} cannot use this machine's GPU ({format_size(sum(cards))}), so "
            "the plan is without it. Install a build of llama.cpp for it"
        )
    return [], False


def find_drive(model: Model, layout: ModelPath | None) -> tuple[Layout, str]:
    """Load `layout`, or else detect the drive under the model. Return its --layout name too."""
    if layout:
        return load_layout(layout), as_argument(layout)
    path = files_of(model)[-1]
    if model.location.remote or not path.exists():
        path = Path()  # It will be downloaded to the current folder.
    if not (name := hardware.storage_class(path)):
        name = "nvme"
        log.info(
            "this drive is of no known kind, so nvme is assumed. Name one with --layout, or "
            "measure it with `ggufkit bench --write-layout`"
        )
    drive, readahead = load_layout(name), hardware.readahead(path)
    return drive if readahead is None else replace(drive, readahead_kib=readahead // KIB), name


_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 52)]


class _StoredMachine(msgspec.Struct):
    """The fields of `Machine.to_json` that are read back. Older plans lack the last three."""

    ram: _Size
    vram: _Size
    reserve: _Size | None
    context: _Size
    layout: dict[str, Any]
    cards: tuple[_Size, ...] = ()
    unified: bool = False
    stated: tuple[Literal["ram_gb_s", "vram_gb_s"], ...] = ()


def embedded_machine(model: Model) -> Machine | None:
    """Return the machine that `split --ram-gib` stored in the model's keys, if it did."""
    if PLAN_KEY not in model.metadata:
        return None
    origin = f"the plan embedded in {model.path}"
    try:
        plan = json.loads(model.keys.text(PLAN_KEY))
        if plan["version"] != PLAN_VERSION:
            raise InputError(f"{origin} is in version {plan['version']}", "Upgrade ggufkit")
        old = msgspec.convert(plan["machine"], _StoredMachine)
        layout = layout_from(origin, old.layout)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
        raise InputError(f"{origin} is damaged", "Run `ggufkit split --ram-gib` again") from None
    gpus = old.cards or ((old.vram,) if old.vram else ())
    return Machine(old.ram, layout, gpus, old.reserve, old.context, old.unified, old.stated)
