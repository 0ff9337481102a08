"""The paged format's metadata keys, page arithmetic and stub tensor, as in docs/format.md.

A paged model keeps its n-gram table in two files of pages: a *hot* file that stays in RAM, and a
*cold* file that is read on demand. The remaining GGUF, the *trunk*, has a small *stub* tensor in
the table's place.

A row's *position* is where it is stored, counted in rows through the hot file and on into the cold
one. The *profiled* rows, which a usage profile ranked, come first. All others follow in their
original order, as the *tail*.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufkit.container.header import ALIGNMENT_KEY, TensorSpec
from ggufkit.container.metadata import Keys, Kind, Value, text, u32, u64
from ggufkit.container.types import TYPES, TensorType
from ggufkit.errors import ModelError
from ggufkit.quant.formats import table_type_by_id
from ggufkit.table.geometry import MAX_ROWS, Binding, Geometry
from ggufkit.units import MAX_PAGE_SIZE, PAGE_SIZE, ceil_div, round_up

VERSION = 2  # Version 1 lacks page checksums and the trellis types.
PREFIX = "ggufkit.table"
PROFILE_PREFIX = "ggufkit.ngram_profile"
PARTS = ("hot", "cold")
INDEX_TENSORS = ("index.marks", "index.ranks", "index.slots")
CHECKSUMS_TENSOR, PAGES_TENSOR = "checksums", "pages"
RANK_STRIDE = 256  # rows for each entry of index.ranks
MIN_HEADS = 4  # per band; the bridge needs that many to recover a hash (see `stub_for`)
STUB_MAGIC = b"GKSTUB01"
ID_BYTES = 16
_F32_NAN = b"\x00\x00\xc0\x7f"
_ROW_FIELDS = ("rows", "profiled_rows", "tail_start", "stored_rows", "hot_rows")


def index_bytes(rows: int, profiled_rows: int) -> int:
    """Return the size of the index: a bit per row, a u32 per stride and a u32 per profiled row."""
    return ceil_div(rows, RANK_STRIDE) * (RANK_STRIDE // 8 + 4) + 4 * profiled_rows


def rows_per_page(page_type: TensorType, width: int, page_size: int) -> int:
    """Count the rows in a page. Rows are contiguous, so two may share a quantization block."""
    return page_size // page_type.size * page_type.block // width


@dataclass(frozen=True)
class TablePart:
    """The layout of the hot or the cold file, which holds the positions [start, stop)."""

    name: str  # one of PARTS
    type: TensorType
    start: int
    stop: int
    rows_per_page: int
    first_checksum: int  # the index of its first page in the list of page checksums

    @property
    def pages(self) -> int:
        return ceil_div(self.stop - self.start, self.rows_per_page)


@dataclass(frozen=True)
class Paging:
    """How a table is divided into pages, and between the hot and the cold file.

    The fields and their names are hashed into a table's id, so changing them changes the output.
    """

    width: int
    page_size: int
    hot_type: TensorType
    cold_type: TensorType
    rows: int
    profiled_rows: int  # These take the first positions, in the order that the index gives.
    tail_start: int  # the position of the first unprofiled row
    stored_rows: int  # positions in both files; a row at any later position reads as zeros
    hot_rows: int
    version: int = VERSION

    @property
    def hot(self) -> TablePart:
        per_page = rows_per_page(self.hot_type, self.width, self.page_size)
        return TablePart("hot", self.hot_type, 0, self.hot_rows, per_page, 0)

    @property
    def cold(self) -> TablePart:
        per_page = rows_per_page(self.cold_type, self.width, self.page_size)
        start, stop = self.hot_rows, self.stored_rows
        return TablePart("cold", self.cold_type, start, stop, per_page, self.hot.pages)

    @property
    def parts(self) -> tuple[TablePart, TablePart]:
        return self.hot, self.cold

    @property
    def dropped(self) -> bool:
        """Whether the unprofiled rows were left out of the files."""
        return self.stored_rows - self.tail_start < self.rows - self.profiled_rows

    @property
    def index_bytes(self) -> int:
        return index_bytes(self.rows, self.profiled_rows)

    @property
    def checksum_count(self) -> int:
        return self.hot.pages + self.cold.pages if self.version > 1 else 0

    def rows_in(self, part: TablePart) -> int:
        """Count the rows in one file, excluding the padding between profiled rows and the tail."""
        padding = min(part.stop, self.tail_start) - max(part.start, self.profiled_rows)
        return part.stop - part.start - max(padding, 0)

    def hot_size(self, rows: int) -> int:
        """Return the bytes that the hot file would take if it held `rows` positions."""
        tensors = replace(self, hot_rows=rows).tensors("hot")
        return self.page_size + sum(round_up(each.nbytes, self.page_size) for each in tensors)

    def tensors(self, part: str) -> list[TensorSpec]:
        """List the GGUF tensors of the "hot" or the "cold" file, in file order."""
        if part == "cold":
            return [TensorSpec(PAGES_TENSOR, (self.page_size, self.cold.pages), TYPES["I8"])]
        marks, ranks, slots = INDEX_TENSORS
        strides = ceil_div(self.rows, RANK_STRIDE)
        tensors = [
            TensorSpec(marks, (strides * RANK_STRIDE // 64,), TYPES["I64"]),
            TensorSpec(ranks, (strides,), TYPES["I32"]),
            TensorSpec(slots, (self.profiled_rows,), TYPES["I32"]),
        ]
        if self.version > 1:
            tensors.append(TensorSpec(CHECKSUMS_TENSOR, (self.checksum_count,), TYPES["I32"]))
        return [*tensors, TensorSpec(PAGES_TENSOR, (self.page_size, self.hot.pages), TYPES["I8"])]

    def file_keys(
        self, part: str, table_id: str, index_checksum: int, list_checksum: int
    ) -> dict[str, Value]:
        """Return the metadata of the hot or the cold file."""
        keys = {
            "version": u32(self.version),
            "id": text(table_id),
            "part": text(part),
            "width": u32(self.width),
            "hot_type": u32(self.hot_type.id),
            "cold_type": u32(self.cold_type.id),
            **{name: u64(getattr(self, name)) for name in _ROW_FIELDS},
            "index_checksum": u64(index_checksum),
        }
        if self.version > 1:
            keys["list_checksum"] = u32(list_checksum)
        return {ALIGNMENT_KEY: u32(self.page_size), **prefixed(keys)}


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
    """Return the paging with the largest hot file that fits in `hot_budget` bytes.

    The hot file always holds the index, even if that alone is over the budget. With `drop`, only
    the profiled rows are stored.
    """
    # The hot/cold boundary falls on a page boundary of both types. A later rewrite that moves it
    # can then copy whole pages without re-encoding them.
    step = math.lcm(*(rows_per_page(each, width, page_size) for each in (hot_type, cold_type)))
    tail_start = profiled_rows if drop else round_up(profiled_rows, step)
    stored_rows = tail_start + (0 if drop else rows - profiled_rows)
    paging = Paging(
        width, page_size, hot_type, cold_type, rows, profiled_rows, tail_start, stored_rows, 0
    )
    if paging.hot_size(stored_rows) <= hot_budget:
        return replace(paging, hot_rows=stored_rows)
    fitting = bisect.bisect(range(0, stored_rows, step), hot_budget, key=paging.hot_size)
    return replace(paging, hot_rows=max(fitting - 1, 0) * step)


def require_version(keys: Keys) -> int:
    if not 1 <= (version := keys.under(PREFIX).integer("version")) <= VERSION:
        cause = f"{keys.path} is in version {version} of the paged format"
        raise ModelError("paged.version", cause, "Upgrade ggufkit")
    return version


def damage_error(rule: str, path: object, cause: str) -> ModelError:
    return ModelError(rule, f"{path} is damaged: {cause}", "Download it again")


def read_paging(file_keys: Keys) -> Paging:
    """Parse the paging from a hot or a cold file's metadata, and check that it is consistent."""
    version, keys = require_version(file_keys), file_keys.under(PREFIX)
    width, page_size = keys.integer("width"), file_keys.integer(ALIGNMENT_KEY)
    hot, cold = (table_type_by_id(keys.integer(f"{part}_type"), width) for part in PARTS)
    counts = {name: keys.integer(name) for name in _ROW_FIELDS}
    paging = Paging(width, page_size, hot, cold, **counts, version=version)
    if not (
        width > 0
        and PAGE_SIZE <= page_size <= MAX_PAGE_SIZE
        and all(each.known and rows_per_page(each, width, page_size) for each in (hot, cold))
        and 0 <= paging.profiled_rows <= min(paging.rows, paging.tail_start)
        and 0 < paging.rows <= MAX_ROWS
        and paging.stored_rows - paging.tail_start in (0, paging.rows - paging.profiled_rows)
        and 0 <= paging.hot_rows <= paging.stored_rows
    ):
        raise damage_error("paged.header", keys.path, "its keys contradict each other")
    return paging


@dataclass(frozen=True)
class Stub:
    """The placeholder F32 tensor for the table in a trunk. It holds the table's id, then NaNs."""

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
        return label + _F32_NAN * ((self.nbytes - len(label)) // 4)


def primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def stub_for(geometry: Geometry) -> Stub:
    """Return a stub whose head sizes are small primes, with a product over 2^64 in each band.

    llama.cpp looks up row `hash % size` of each head. By the Chinese remainder theorem, the bridge
    can recover the 64-bit hash from those row numbers, and so find the real table's rows.
    """
    primes = primes_from(2 ** ceil_div(64, geometry.heads))
    sizes = tuple(itertools.islice(primes, geometry.heads)) * geometry.bands
    return Stub(geometry.width, sizes, tuple(itertools.accumulate(sizes[:-1], initial=1)))
