"""A layout: a preset that describes a drive."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A class of storage, and the speed of the memory above it. The defaults are NVMe's."""

    name: str
    description: str = ""
    latency_ms: float = 0.08  # of one small read
    queue_depth: int = 32  # reads that it serves in that time
    bandwidth_mb_s: float = 3000.0
    page_size: int = 4096  # for a table that is paged for it
    max_profiled_rows: int = 0  # 0 sets no cap of its own
    ram_gb_s: float = 50.0
    vram_gb_s: float = 400.0
    readahead_kib: int = 128  # around a page fault
