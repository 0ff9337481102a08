"""What a request means for a table. It is a pure function, and reads no file."""

import enum
from dataclasses import dataclass, replace

from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError, unused
from ggufkit.quant.formats import encodable_for_table, in_vain, is_standard
from ggufkit.rewrite.request import TableRequest
from ggufkit.store.presets import Layout
from ggufkit.table.format import VERSION, Paging, lay_out
from ggufkit.units import GIB, PAGE_SIZE

DEFAULT_HOT_BYTES = GIB


class Form(enum.Enum):
    KEPT = enum.auto()  # as it is
    STOCK = enum.auto()  # one tensor
    PAGED = enum.auto()  # a hot and a cold file


@dataclass(frozen=True)
class Situation:
    """All that the decision goes by, beside the request."""

    width: int
    rows: int
    types: tuple[TensorType, TensorType]  # hot and cold, of the rows that will be read
    rows_missing: bool = False  # from those, since they were dropped
    old: Paging | None = None  # of the model's own table
    counted: bool = False  # whether a corpus or a profile gives new counts
    layout: Layout | None = None
    for_machine: bool = False
    unloadable: tuple[TensorType, ...] = ()  # those of `types` that the target lacks


@dataclass(frozen=True)
class Decision:
    form: Form
    width: int
    rows: int
    hot_type: TensorType
    cold_type: TensorType
    drop: bool
    reorder: bool  # or else the table keeps the order that it has
    page_size: int
    max_profiled_rows: int | None
    hot_bytes: int | None  # None leaves it to the machine's plan

    def paging(self, profiled_rows: int, hot_bytes: int) -> Paging:
        return lay_out(
            width=self.width,
            page_size=self.page_size,
            hot_type=self.hot_type,
            cold_type=self.cold_type,
            rows=self.rows,
            profiled_rows=profiled_rows,
            hot_budget=hot_bytes,
            drop=self.drop,
        )


def decide(request: TableRequest, now: Situation) -> Decision:
    old, layout = now.old, now.layout
    hot_type, cold_type = _types(request, now)
    had_order = bool(old and old.profiled_rows)
    reorder = request.clusters and (now.counted or not had_order)
    clustered = reorder or (had_order and not request.alone)
    drop = request.drop or now.rows_missing
    paged = clustered or request.clusters or drop or not is_standard(cold_type, now.width)
    # Pages in an order that stays can be copied as they are, so a layout does not resize them.
    new_pages = paged and (reorder or not old)

    hot_bytes = _hot_bytes(request, now)
    recut = request.hot_bytes is not None or hot_bytes is None
    asked = (request.changes_rows, request.clusters, request.reseal, request.upgrade, request.text)
    if paged and (recut or any(asked)):
        form = Form.PAGED
    else:
        form = Form.STOCK if request.changes_rows else Form.KEPT
    _refuse(
        request, now, form, paged=paged, clustered=clustered, reorder=reorder, new_pages=new_pages
    )
    page_size = layout.page_size if layout and new_pages else old.page_size if old else PAGE_SIZE
    cap = request.max_profiled_rows or (layout and layout.max_profiled_rows) or None
    return Decision(
        form, now.width, now.rows, hot_type, cold_type, drop, reorder, page_size, cap, hot_bytes
    )


def _refuse(
    request: TableRequest,
    now: Situation,
    form: Form,
    *,
    paged: bool,
    clustered: bool,
    reorder: bool,
    new_pages: bool,
) -> None:
    """What such a table cannot be, and the options that would have no effect on it."""
    if request.alone and (paged or request.hot_type):
        raise UsageError(
            "llama.cpp's --ple takes only a stock table: one that is not clustered, in a type of "
            f"its own that fits rows of {now.width}",
            "Try --table-only --table-type int4",
        )
    if reorder and now.rows_missing:
        raise UsageError(
            "this table has dropped rows, so it cannot take a new order",
            "Start from the original, or add --table-from",
        )
    if request.hot_type and not clustered:
        raise UsageError("--hot-type needs to know which rows are hot", "Add --cluster-ngrams")
    if request.hot_bytes is not None and not paged:
        raise UsageError("--hot-gib applies to a paged table", "Add --cluster-ngrams")
    if request.upgrade and not (now.old and paged):
        raise UsageError("--upgrade applies to a table that is paged, and stays so", "Leave it out")
    if request.text and not clustered:
        raise unused("--text", "--cluster-ngrams")
    if request.corpus.tokenizer_file and not (
        request.corpus.paths or (clustered and form is Form.PAGED)
    ):
        raise unused("--tokenizer", "--corpus or --cluster-ngrams")
    new_order = "a new order, from --cluster-ngrams" + " with --corpus or --profile" * clustered
    if request.max_profiled_rows and not reorder:
        raise unused("--max-profiled-rows", new_order)
    if now.layout and not (new_pages or now.for_machine):
        raise unused("--layout", f"--ram-gib, or {new_order}")


def _hot_bytes(request: TableRequest, now: Situation) -> int | None:
    if request.hot_bytes is not None:
        return request.hot_bytes
    old = now.old
    # Moving the cut between pages of two types would encode rows again, which nobody asked for.
    if now.for_machine and (request.changes_rows or not old or old.hot_type == old.cold_type):
        return None
    return replace(old, version=VERSION).hot_size(old.hot_rows) if old else DEFAULT_HOT_BYTES


def _types(request: TableRequest, now: Situation) -> tuple[TensorType, TensorType]:
    """A type that the rows already have may be named, even one that ggufkit cannot encode."""

    def named(flag: str, name: str, present: TensorType) -> TensorType:
        kind = present if name.upper() == present.name else encodable_for_table(name, now.width)
        if in_vain(present, kind) and present not in now.unloadable:
            raise UsageError(
                f"the table's rows are {present.name} already, so {flag} {name} would add error "
                "and save nothing",
                f"Name a smaller type, or {present.name} or F32 to lose nothing, or start from an "
                "F16 or BF16 release",
            )
        return kind

    hot, cold = now.types
    if request.type:
        hot = cold = named("--table-type", request.type, cold)
    if request.hot_type:
        hot = named("--hot-type", request.hot_type, now.types[0])
    return hot, cold
