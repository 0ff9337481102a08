"""A layout: a preset that describes a drive."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from ggufkit.errors import InputError
from ggufkit.store.locate import ModelPath
from ggufkit.store.presets import PRESETS, checked, preset_text, read_preset
from ggufkit.units import MAX_PAGE_SIZE, PAGE_SIZE

Count = Annotated[int, Meta(ge=1, le=10**9)]
Rate = Count | Annotated[float, Meta(ge=1e-6, le=1e9)]  # a whole number stays one, in a plan too
CUSTOM = "custom"  # Plans and reports get published, so they do not name a user's own file.
_MEASURED = ("latency_ms", "queue_depth", "bandwidth_mb_s")


@dataclass(frozen=True)
class Layout:
    """A class of storage, and the speed of the memory above it. The defaults are NVMe's."""

    name: str
    description: str = ""
    latency_ms: Rate = 0.08  # of one small read
    queue_depth: Count = 32  # reads that it serves in that time
    bandwidth_mb_s: Rate = 3000.0
    page_size: int = PAGE_SIZE  # for a table that is paged for it
    max_profiled_rows: Annotated[int, Meta(ge=0)] = 0  # 0 sets no cap of its own
    ram_gb_s: Rate = 50.0
    vram_gb_s: Rate = 400.0
    readahead_kib: Annotated[int, Meta(ge=0, le=1 << 22)] = 128  # around a page fault


def load_layout(name: ModelPath) -> Layout:
    path, fields = read_preset(name, "storage")
    if missing := [key for key in _MEASURED if key not in fields]:
        raise InputError(
            f"{path} does not give {', '.join(missing)}. Add that, or measure the drive with "
            "`ggufkit bench --write-layout`"
        )
    return layout_from(path, fields | {"name": path.stem if path.parent == PRESETS else CUSTOM})


def layout_from(origin: object, fields: Mapping[str, Any]) -> Layout:
    layout = checked(Layout, origin, fields)
    if layout.page_size.bit_count() != 1 or not PAGE_SIZE <= layout.page_size <= MAX_PAGE_SIZE:
        wanted = f"a power of two from {PAGE_SIZE} to {MAX_PAGE_SIZE}"
        raise InputError(f"{origin}: page_size is {layout.page_size}, and must be {wanted}")
    return layout


def layout_text(layout: Layout) -> str:
    return preset_text("storage", {k: v for k, v in vars(layout).items() if k != "name"})
