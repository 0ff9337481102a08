"""The machine that a plan is for."""

from dataclasses import dataclass

from ggufkit.store.layouts import Layout
from ggufkit.units import GIB

DEFAULT_CONTEXT = 8192
GPU_RESERVE = GIB  # for the driver, the display and llama.cpp's compute buffers
_RESERVE, _RESERVED_ONE_IN = 2 * GIB, 16


@dataclass(frozen=True)
class Machine:
    """Sizes are in bytes, as installed."""

    ram: int
    layout: Layout
    vram: int = 0
    reserve: int | None = None  # for the system and llama.cpp's own buffers
    context: int = DEFAULT_CONTEXT
    table_layout: Layout | None = None  # if the table lies on another drive

    @property
    def reserved(self) -> int:
        return _RESERVE + self.ram // _RESERVED_ONE_IN if self.reserve is None else self.reserve

    def least_ram(self, needed: int) -> int:
        """The RAM that leaves `needed` bytes beside the reserve."""
        if self.reserve is not None:
            return needed + self.reserve
        return (needed + _RESERVE) * _RESERVED_ONE_IN // (_RESERVED_ONE_IN - 1) + 1

    @property
    def flags(self) -> list[str]:
        """The options that describe it, the layout aside."""
        sizes = {"ram": self.ram, "vram": self.vram or None, "reserve": self.reserve}
        flags = [
            word
            for name, size in sizes.items()
            if size is not None
            for word in (f"--{name}-gib", f"{size / GIB:.6g}")
        ]
        return flags + ["--ctx", str(self.context)] * (self.context != DEFAULT_CONTEXT)


def machine_of(
    layout: Layout, ram: float, vram: float | None, reserve: float | None, context: int | None
) -> Machine:
    """Sizes are in GiB."""
    reserved = None if reserve is None else int(reserve * GIB)
    return Machine(
        int(ram * GIB), layout, int((vram or 0) * GIB), reserved, context or DEFAULT_CONTEXT
    )
