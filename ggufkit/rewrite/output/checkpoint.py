"""How far a run has come. A checkpoint saves it, and a resumed run finds it again."""

from dataclasses import dataclass, field


@dataclass
class PagerState:
    cursors: list[int]  # for each region, where its next row is staged
    tail_position: int  # of the next page of unprofiled rows
    tail_rows: bytes = b""  # too few yet to fill that page
    rows_read: int = 0
    regions_sorted: int = 0


@dataclass
class Checkpoint:
    """Outputs go by their planned names, and inputs by their real paths."""

    written: dict[str, int] = field(default_factory=dict)  # bytes, from the front
    digests: dict[str, str] = field(default_factory=dict)  # of finished outputs
    read: dict[str, tuple[int, str]] = field(default_factory=dict)  # see Inputs.so_far
    losses: dict[str, tuple[float, float]] = field(default_factory=dict)  # squares: signal, noise
    pager: PagerState | None = None
    repaged: dict[str, int] = field(default_factory=dict)  # by part, the next position
    table_id: str = ""  # once the table files are written
    late_keys: dict[str, str] = field(default_factory=dict)  # by which the trunk names those
