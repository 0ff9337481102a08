"""The paged format: its keys, its page arithmetic and its stub. See docs/format.md."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufkit.container.header import TensorSpec
from ggufkit.container.metadata import Keys, Kind, Value, text, u32, u64
from ggufkit.container.types import TYPES, TensorType
from ggufkit.errors import ModelError
from ggufkit.quant.formats import table_type_by_id
from ggufkit.table.geometry import MAX_ROWS, Binding, Geometry
from ggufkit.units import MAX_PAGE_SIZE, PAGE_SIZE, ceil_div, round_up

VERSION = 2  # which is written. Version 1 lacks page checksums and the trellis types
PREFIX = "ggufkit.table"
PROFILE_PREFIX = "ggufkit.ngram_profile"
PARTS = ("hot", "cold")
INDEX_TENSORS = ("index.marks", "index.ranks", "index.slots")
CHECKSUMS_TENSOR, PAGES_TENSOR = "checksums", "pages"
RANK_STRIDE = 256
MIN_HEADS = 4
STUB_MAGIC = b"GKSTUB01"
ID_BYTES = 16
_NAN = b"\x00\x00\xc0\x7f"
_COUNTS = ("rows", "profiled_rows", "tail_start", "stored_rows", "hot_rows")


def index_bytes(rows: int, profiled_rows: int) -> int:
    return ceil_div(rows, RANK_STRIDE) * (RANK_STRIDE // 8 + 4) + 4 * profiled_rows


def rows_per_page(page_type: TensorType, width: int, page_size: int) -> int:
    """Rows lie end to end in whole blocks, so a block may serve two rows."""
    return page_size // page_type.size * page_type.block // width


@dataclass(frozen=True)
class TablePart:
    """The pages of one table file, which hold the positions from `start` up to `stop`."""

    part: str
    type: TensorType
    start: int
    stop: int
    rows_per_page: int

    @property
    def pages(self) -> int:
        return ceil_div(self.stop - self.start, self.rows_per_page)


@dataclass(frozen=True)
class Paging:
    """How a table lies in pages. Positions run through the hot file, then the cold file."""

    width: int
    page_size: int
    hot_type: TensorType
    cold_type: TensorType
    rows: int
    profiled_rows: int  # at positions from 0, in the index's order
    tail_start: int  # the position of the first unprofiled row
    stored_rows: int  # positions in all; a row whose position is beyond them reads as zeros
    hot_rows: int
    version: int = VERSION

    @property
    def sections(self) -> tuple[TablePart, TablePart]:
        def section(part: str, kind: TensorType, start: int, stop: int) -> TablePart:
            return TablePart(
                part, kind, start, stop, rows_per_page(kind, self.width, self.page_size)
            )

        return (
            section("hot", self.hot_type, 0, self.hot_rows),
            section("cold", self.cold_type, self.hot_rows, self.stored_rows),
        )

    @property
    def hot(self) -> TablePart:
        return self.sections[0]

    @property
    def cold(self) -> TablePart:
        return self.sections[1]

    @property
    def parts(self) -> tuple[TablePart, TablePart]:
        return self.sections  # OLD: `sections` becomes `parts`

    @property
    def dropped(self) -> bool:
        return self.stored_rows - self.tail_start < self.rows - self.profiled_rows

    @property
    def index_bytes(self) -> int:
        return index_bytes(self.rows, self.profiled_rows)

    @property
    def checked_pages(self) -> int:
        """Those that have a checksum."""
        return sum(section.pages for section in self.sections) if self.version > 1 else 0

    def page_number(self, section: TablePart, page: int) -> int:
        """In the list of checksums, of a section's `page`."""
        return page + (self.sections[0].pages if section.part == "cold" else 0)

    def rows_in(self, section: TablePart) -> int:
        """Its positions, less those before the tail that belong to no row."""
        gap = min(section.stop, self.tail_start) - max(section.start, self.profiled_rows)
        return section.stop - section.start - max(gap, 0)

    def hot_size(self, rows: int) -> int:
        """The bytes of a hot file that holds `rows`: a page of header, and its tensors."""
        slabs = replace(self, hot_rows=rows).slabs("hot")
        return self.page_size + sum(round_up(slab.nbytes, self.page_size) for slab in slabs)

    def slabs(self, part: str) -> list[TensorSpec]:
        pages = self.sections[PARTS.index(part)].pages
        strides = ceil_div(self.rows, RANK_STRIDE)
        shapes = ((strides * RANK_STRIDE // 64,), (strides,), (self.profiled_rows,))
        kinds = (TYPES["I64"], TYPES["I32"], TYPES["I32"])
        index = list(map(TensorSpec, INDEX_TENSORS, shapes, kinds)) if part == "hot" else []
        if part == "hot" and self.version > 1:
            index.append(TensorSpec(CHECKSUMS_TENSOR, (self.checked_pages,), TYPES["I32"]))
        return [*index, TensorSpec(PAGES_TENSOR, (self.page_size, pages), TYPES["I8"])]

    def file_keys(
        self, part: str, table_id: str, checksum: int, list_checksum: int = 0
    ) -> dict[str, Value]:
        own = {
            "version": u32(self.version),
            "id": text(table_id),
            "part": text(part),
            "width": u32(self.width),
            "hot_type": u32(self.hot_type.id),
            "cold_type": u32(self.cold_type.id),
            **{name: u64(getattr(self, name)) for name in _COUNTS},
            "index_checksum": u64(checksum),
        }
        if self.version > 1:
            own["list_checksum"] = u32(list_checksum)
        return {"general.alignment": u32(self.page_size), **prefixed(own)}


def prefixed(keys: dict[str, Value]) -> dict[str, Value]:
    return {f"{PREFIX}.{name}": value for name, value in keys.items()}


def binding_keys(binding: Binding) -> dict[str, Value]:
    return prefixed({"binding": text(binding.hash + binding.tokenizer)})


def lay_out(
    *,
    width: int,
    page_size: int,
    hot_type: TensorType,
    cold_type: TensorType,
    rows: int,
    profiled_rows: int,
    hot_budget: int,
    drop: bool = False,
) -> Paging:
    """The paging whose hot file is the largest within `hot_budget` bytes, or just the index."""
    hot_per_page, cold_per_page = (
        rows_per_page(t, width, page_size) for t in (hot_type, cold_type)
    )
    # Cutting where pages of both types end lets a later cut elsewhere copy pages as they are.
    step = math.lcm(hot_per_page, cold_per_page)
    tail_start = profiled_rows if drop else round_up(profiled_rows, step)
    stored_rows = tail_start + (0 if drop else rows - profiled_rows)
    paging = Paging(
        width, page_size, hot_type, cold_type, rows, profiled_rows, tail_start, stored_rows, 0
    )
    if paging.hot_size(stored_rows) <= hot_budget:
        return replace(paging, hot_rows=stored_rows)
    cuts = range(0, stored_rows, step)
    fitting = bisect.bisect(cuts, hot_budget, key=paging.hot_size)
    return replace(paging, hot_rows=max(fitting - 1, 0) * step)


def require_version(keys: Keys) -> int:
    if not 1 <= (version := keys.under(PREFIX).integer("version")) <= VERSION:
        message = f"{keys.path} is in version {version} of the paged format. Upgrade ggufkit"
        raise ModelError("paged.version", message)
    return version


def read_paging(file_keys: Keys) -> Paging:
    version, keys = require_version(file_keys), file_keys.under(PREFIX)
    p = Paging(
        width := keys.integer("width"),
        file_keys.integer("general.alignment"),
        table_type_by_id(keys.integer("hot_type"), width),
        table_type_by_id(keys.integer("cold_type"), width),
        **{name: keys.integer(name) for name in _COUNTS},
        version=version,
    )
    sound = (
        p.width > 0
        and PAGE_SIZE <= p.page_size <= MAX_PAGE_SIZE
        and all(
            t.known and rows_per_page(t, p.width, p.page_size) for t in (p.hot_type, p.cold_type)
        )
        and 0 <= p.profiled_rows <= min(p.rows, p.tail_start)
        and 0 < p.rows <= MAX_ROWS
        and p.stored_rows - p.tail_start in (0, p.rows - p.profiled_rows)
        and 0 <= p.hot_rows <= p.stored_rows
    )
    if not sound:
        message = f"{keys.path} is damaged: its keys contradict each other. Download it again"
        raise ModelError("paged.header", message)
    return p


@dataclass(frozen=True)
class Stub:
    """What stands in for the table in the trunk. Row 0 names the table; the rest is NaN."""

    width: int
    sizes: tuple[int, ...]  # the moduli that the bridge gives llama.cpp in place of head sizes
    offsets: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, self.offsets[-1] + self.sizes[-1]

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def keys(self) -> dict[str, Value]:
        arrays = {"stub_sizes": self.sizes, "stub_offsets": self.offsets}
        return prefixed({name: Value.array(Kind.U64, items) for name, items in arrays.items()})

    def data(self, table_id: str) -> bytes:
        label = STUB_MAGIC + bytes.fromhex(table_id)
        return label + _NAN * ((self.nbytes - len(label)) // 4)


def primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def stub_for(geometry: Geometry) -> Stub:
    """Each band gets primes whose product exceeds 2^64, so its residues determine the hash."""
    moduli = tuple(itertools.islice(primes_from(2 ** ceil_div(64, geometry.heads)), geometry.heads))
    sizes = moduli * geometry.bands
    return Stub(geometry.width, sizes, tuple(itertools.accumulate(sizes[:-1], initial=1)))


Slab = TensorSpec  # MOVED
