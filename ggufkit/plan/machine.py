"""The machine that a plan is made for: its RAM, GPUs and drive.

A `Machine` is built from command-line options, detected on this computer, or read back from the
plan that `split --ram-gib` embeds in a model's metadata.
"""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec

from ggufkit import hardware, system
from ggufkit.bridge import library
from ggufkit.container.model import Model
from ggufkit.container.tensors import PLAN_KEY
from ggufkit.errors import InputError, UsageError, unused_option
from ggufkit.llamacpp.programs import Installation
from ggufkit.presets import DriveLayout, layout_from, load_layout, machine_preset, machine_presets
from ggufkit.store.locate import AnyPath
from ggufkit.table.model import files_of
from ggufkit.units import GIB, KIB, as_argument, as_number, as_numbers, format_size, require_choice

DEFAULT_CONTEXT = 8192
PLAN_VERSION = 1
# Kept free on each GPU: llama.cpp's 1 GiB --fit margin, the driver, and compute buffers.
GPU_RESERVE = 2 * GIB
_PROJECTOR_BUFFERS = GIB // 2  # an allowance for encoding an image
_BASE_RESERVE = 2 * GIB  # of RAM, for the system and llama.cpp's buffers
SERVER_SHARE = 16  # llama-server's slots and caches may use 1/16 of the RAM.
_LARGE_MAC = 36 * GIB  # macOS lets the GPU use 3/4 of the RAM from this size on, and 2/3 below it.
_UNIFIED_GB_S = 120  # unified memory's bandwidth unless it is known: that of a plain M4
DEFAULT_CORES = 8
SYSTEMS = ("linux", "windows", "macos")

GpuSizes = float | str | Sequence[float]  # the GiB of each GPU, as 24, "24,12" or [24, 12]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """The resources that are available for running a model. Sizes are in bytes."""

    ram: int
    layout: DriveLayout  # the drive, and the bandwidths of RAM and VRAM
    gpus: tuple[int, ...] = ()  # the memory of each
    reserve: int | None = None  # RAM kept from the model; None means the default amount
    context: int = DEFAULT_CONTEXT  # tokens
    unified: bool = False  # There is one GPU, and its memory is part of `ram`.
    stated: tuple[str, ...] = ()  # the bandwidth fields of `layout` that override its preset
    table_layout: DriveLayout | None = None  # the n-gram table's drive, if that is a different one
    cores: int = DEFAULT_CORES
    system: str | None = None  # one of SYSTEMS; None if it is not known

    @property
    def has_bridge(self) -> bool:
        return self.system is None or not library.obstacle_on(self.system)

    @property
    def reserved(self) -> int:
        return _BASE_RESERVE + self.ram // SERVER_SHARE if self.reserve is None else self.reserve

    def least_ram(self, needed: int) -> int:
        """Return the smallest RAM size that leaves `needed` bytes after subtracting the reserve."""
        if self.reserve is not None:
            return needed + self.reserve
        return (needed + _BASE_RESERVE) * SERVER_SHARE // (SERVER_SHARE - 1) + 1

    def with_projector(self, projector: Model | None, on_gpu: bool) -> "Machine":
        """Return what a multimodal projector leaves of the first GPU, or else of the RAM."""
        if not projector:
            return self
        size = sum(tensor.nbytes for tensor in projector.tensors.values()) + _PROJECTOR_BUFFERS
        if on_gpu:
            return replace(self, gpus=(self.gpus[0] - size, *self.gpus[1:]))
        return replace(self, reserve=self.reserved + size)

    @property
    def gpu_flags(self) -> list[str]:
        """The command-line options that describe the GPUs and the context."""
        sizes = ",".join(f"{size / GIB:.6g}" for size in self.gpus)
        context = [] if self.context == DEFAULT_CONTEXT else ["--ctx", str(self.context)]
        return (["--vram-gib", sizes] if sizes else []) + context

    @property
    def flags(self) -> list[str]:
        """The command-line options that describe this machine, apart from --layout."""
        flags = ["--ram-gib", f"{self.ram / GIB:.6g}", *self.gpu_flags]
        if self.reserve is not None:
            flags += ["--reserve-gib", f"{self.reserve / GIB:.6g}"]
        if self.unified:
            flags.append("--unified")
        if self.cores != DEFAULT_CORES:
            flags += ["--cores", str(self.cores)]
        if not self.has_bridge:
            flags += ["--system", str(self.system)]
        for name in self.stated:
            flags += [f"--{name.replace('_', '-')}", f"{getattr(self.layout, name):g}"]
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
            "cores": self.cores,
            "system": self.system,
        }


class MachineOptions(NamedTuple):
    """The machine options other than --ram-gib and --layout, as the user gave them."""

    vram_gib: GpuSizes | None = None
    reserve_gib: float | None = None
    ctx: int | None = None
    unified: bool = False
    ram_gb_s: float | None = None
    vram_gb_s: float | None = None
    cores: int | None = None
    system: str | None = None
    machine: str | None = None  # the name of a preset

    def with_preset(self, ram_gib: float | None) -> tuple[float | None, "MachineOptions"]:
        """Return --ram-gib and these options, with the preset's values for those that are unset."""
        if not self.machine:
            return ram_gib, self
        preset = machine_preset(self.machine)
        if not any(as_numbers("--vram-gib", 1 if self.vram_gib is None else self.vram_gib)):
            preset = {k: v for k, v in preset.items() if k not in ("vram_gb_s", "unified")}
        given = {k: v for k, v in self._asdict().items() if v is not None and v is not False}
        options: dict[str, Any] = preset | given | {"machine": None}
        of_preset = options.pop("ram_gib")
        return of_preset if ram_gib is None else ram_gib, MachineOptions(**options)

    def require_unset(self, **others: Any) -> None:
        """Raise UsageError if any of these options or `others` is set, for lack of --ram-gib."""
        for name, value in (self._asdict() | others).items():
            if value is not None and value is not False:
                raise UsageError(f"--{name.replace('_', '-')} needs --ram-gib", "Add it")


class MachineKwargs(TypedDict, total=False):
    """The fields of `MachineOptions`, as the keyword arguments of a public function."""

    vram_gib: GpuSizes | None
    reserve_gib: float | None
    ctx: int | None
    unified: bool
    ram_gb_s: float | None
    vram_gb_s: float | None
    cores: int | None
    system: str | None
    machine: str | None


def machine_of(layout: DriveLayout, ram_gib: float, options: MachineOptions) -> Machine:
    """Build the machine that the options describe. Nothing is detected."""
    ram = int(ram_gib * GIB)
    if options.system:
        require_choice("--system", options.system, SYSTEMS)
    gpus = tuple(int(gib * GIB) for gib in as_numbers("--vram-gib", options.vram_gib) if gib)
    if options.unified:
        if options.vram_gib is None:
            options = options._replace(system=options.system or "macos")
            gpus = (ram * 2 // 3 if ram < _LARGE_MAC else ram * 3 // 4,)
        elif len(gpus) != 1 or gpus[0] > ram:
            raise UsageError(
                "with --unified, --vram-gib is the one part of the RAM that the GPU may have",
                f"Give a number above 0 and up to {ram_gib:g}, or leave it out",
            )
        if layout.ram_gb_s == DriveLayout.ram_gb_s:
            layout = replace(layout, ram_gb_s=_UNIFIED_GB_S)
        layout = replace(layout, vram_gb_s=options.ram_gb_s or layout.ram_gb_s)
    if options.vram_gb_s and not gpus:
        raise unused_option("--vram-gb-s", "--vram-gib")
    rates = {name: rate for name in ("ram_gb_s", "vram_gb_s") if (rate := getattr(options, name))}
    reserve = None if options.reserve_gib is None else int(options.reserve_gib * GIB)
    layout, context = replace(layout, **rates), options.ctx or DEFAULT_CONTEXT
    cores = int(as_number("--cores", options.cores or DEFAULT_CORES, least=1))
    return Machine(
        ram=ram,
        layout=layout,
        gpus=gpus,
        reserve=reserve,
        context=context,
        unified=options.unified,
        stated=tuple(rates),
        cores=cores,
        system=options.system,
    )


def detect_machine(
    layout: DriveLayout, ram_gib: float | None, options: MachineOptions, installation: Installation
) -> Machine:
    """Build a machine from the options, and detect on this computer whatever they leave out."""
    if options.machine:  # A preset leaves nothing to detect.
        ram_gib, options = options.with_preset(ram_gib)
        return machine_of(layout, ram_gib or 0, options)
    uses_local_ram = ram_gib is None
    if not (options.unified or options.system) and system.name() in SYSTEMS:
        options = options._replace(system=system.name())
    if ram_gib is None and not (ram_gib := _floor_gib(hardware.ram() or 0)):
        raise UsageError("this system does not say how much RAM it has", "Give --ram-gib")
    if options.vram_gib is None and not options.unified:
        gpus, unified = find_gpus(installation)
        # An integrated GPU's share of this computer's RAM does not apply to another RAM size.
        applies = not unified or (gpus and uses_local_ram and gpus[0] <= ram_gib * GIB)
        sizes = list(map(_floor_gib, gpus)) if applies else None
        options = options._replace(vram_gib=sizes, unified=unified)
        uses_local_ram = uses_local_ram or unified
        # A detected bandwidth replaces only the default, not one from an option or a layout.
        if (
            gpus
            and not unified
            and not options.vram_gb_s
            and layout.vram_gb_s == DriveLayout.vram_gb_s
        ):
            options = options._replace(vram_gb_s=hardware.nvidia_bandwidth())
    if uses_local_ram and not options.ram_gb_s and layout.ram_gb_s == DriveLayout.ram_gb_s:
        chip = machine_presets().get(hardware.apple_chip().lower().replace(" ", "-"), {})
        options = options._replace(ram_gb_s=chip.get("ram_gb_s") or hardware.ram_bandwidth())
    if uses_local_ram:
        options = options._replace(cores=options.cores or hardware.cores())
    return machine_of(layout, ram_gib, options)


def _floor_gib(size: int) -> float:
    """Convert bytes to GiB, rounded down to 0.01 so that a printed command gives the same plan."""
    return size * 100 // GIB / 100


def find_gpus(installation: Installation) -> tuple[list[int], bool]:
    """Return the memory in bytes of each GPU that llama.cpp would use, and whether it is unified.

    If llama.cpp cannot be asked, the GPU drivers are.
    """
    devices = installation.gpus()
    # Drivers also list an integrated GPU's small dedicated memory, which is filtered out here.
    cards = [size for size in hardware.gpu_sizes() if size > GPU_RESERVE]
    if devices:
        sizes, integrated = [device.memory for device in devices], devices[-1].integrated
        if integrated is None:  # It is taken for a card only if a driver knows one of that size.
            integrated = not any(math.isclose(card, sizes[-1], rel_tol=0.1) for card in cards)
        return (sizes[-1:], True) if integrated or hardware.apple_chip() else (sizes, False)
    if devices is None:
        return cards, bool(hardware.apple_chip())
    if cards:
        log.warning(
            f"{installation.path} does not use this machine's GPU ({format_size(sum(cards))}), so "
            "the plan is without it. Install a build of llama.cpp for it"
        )
    return [], False


def find_drive(model: Model, layout: AnyPath | None) -> tuple[DriveLayout, str]:
    """Return the drive's layout, and the --layout argument that selects it.

    Without `layout`, the type of the drive that holds the model is detected.
    """
    if layout:
        return load_layout(layout), as_argument(layout)
    path = files_of(model)[-1]
    if model.location.remote or not path.exists():
        path = Path()  # It will be downloaded to the current directory.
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
    """The fields of `Machine.to_json` that are read back. Older plans lack the optional ones."""

    ram: _Size
    vram: _Size
    reserve: _Size | None
    context: _Size
    layout: dict[str, Any]
    cards: tuple[_Size, ...] = ()
    unified: bool = False
    stated: tuple[Literal["ram_gb_s", "vram_gb_s"], ...] = ()
    cores: Annotated[int, msgspec.Meta(ge=1, lt=1 << 20)] = DEFAULT_CORES
    system: Literal["linux", "windows", "macos"] | None = None


def embedded_machine(model: Model) -> Machine | None:
    """Return the machine that `split --ram-gib` stored in the model's keys, if it did."""
    if PLAN_KEY not in model.metadata:
        return None
    origin = f"the plan embedded in {model.path}"
    try:
        plan = json.loads(model.keys.text(PLAN_KEY))
        if plan["version"] != PLAN_VERSION:
            raise InputError(f"{origin} is in version {plan['version']}", "Upgrade ggufkit")
        stored = msgspec.convert(plan["machine"], _StoredMachine)
        layout = layout_from(origin, stored.layout)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
        raise InputError(f"{origin} is damaged", "Run `ggufkit split --ram-gib` again") from None
    ram, gpus = stored.ram, stored.cards or ((stored.vram,) if stored.vram else ())
    machine = Machine(ram, layout, gpus, stored.reserve, stored.context, stored.unified)
    return replace(machine, stated=stored.stated, cores=stored.cores, system=stored.system)
