"""This machine as the planner wants it, with what the user gave in place of what is found."""

import logging
from dataclasses import replace
from pathlib import Path

from ggufkit import graphics, hardware
from ggufkit.bridge.installed import Engine
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.ngram.paged import files_of
from ggufkit.placement.machine import GPU_RESERVE, Details, Machine, machine_of
from ggufkit.store.layouts import Layout, load_layout
from ggufkit.store.locate import ModelPath
from ggufkit.units import GIB, KIB, as_argument, format_size

log = logging.getLogger(__name__)


def this_machine(
    model: Model, ram_gib: float | None, details: Details, layout: ModelPath | None, engine: Engine
) -> tuple[Machine, str]:
    """And its layout, as --layout would name it."""
    drive, name = (load_layout(layout), as_argument(layout)) if layout else _drive_under(model)
    own_ram = ram_gib is None
    if ram_gib is None and not (ram_gib := _in_gib(hardware.ram() or 0)):
        raise UsageError("this system does not say how much RAM it has. Give --ram-gib")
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


def _gpus(engine: Engine) -> tuple[list[int], bool]:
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
