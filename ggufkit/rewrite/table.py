"""The table phase: deciding whether the n-gram table is kept, converted or paged.

A paged table is stored outside the GGUF, in a hot file (kept in RAM) and a cold file (read on
demand). This module copies those files if they do not change, and answers the other phases'
questions about the table. New table data is planned by `table_rewrite`, which needs numba and is
therefore imported only when an option concerns the table.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ggufkit.container.metadata import Metadata, text
from ggufkit.container.model import stem_of
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError, unused_option
from ggufkit.experts.usage import Usage
from ggufkit.llamacpp.targets import Target
from ggufkit.presets import DriveLayout
from ggufkit.quant.formats import TRELLIS_BITS, is_standard, parse_table_type, saves_nothing
from ggufkit.quant.policy import TypeRequest
from ggufkit.rewrite.draft import Draft, copy_file
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.options import Options, join_flags
from ggufkit.store.tasks import UNKNOWN_ID, PlannedFile, Task
from ggufkit.table import geometry, profile
from ggufkit.table.format import PARTS, PREFIX, VERSION, Paging, binding_keys, lay_out, stub_for
from ggufkit.table.geometry import binding_of, has_table, read_geometry
from ggufkit.table.model import ReadCurve, is_paged, open_table_files, paging_of
from ggufkit.units import GIB, PAGE_SIZE

DEFAULT_HOT_BYTES = GIB
_TABLE_OPTIONS = {
    *("cluster_ngrams", "corpus", "text", "min_count", "max_profiled_rows"),
    *("hot_gib", "hot_type", "table_from", "table_only", "upgrade"),
}


@dataclass(frozen=True)
class PlannedTable:
    """The result of the table phase. An unpaged table is in the draft, and has no tasks."""

    tasks: tuple[Task, ...] = ()  # They write or copy the hot and the cold file.
    keys: Metadata = field(default_factory=dict)  # the trunk's keys that refer to copied files
    paging: Paging | None = None
    new_curve: ReadCurve | None = None  # the expected reads per token, if the pages are rewritten
    reordered: bool = False
    reads: Mapping[str, Any] = field(default_factory=dict)  # before and after, for the manifest
    launch: tuple[str, ...] = ()  # the command that uses a table-only file


def plan_table(
    draft: Draft,
    options: Options,
    inputs: SharedInputs,
    out_path: Path,
    mix_type: str | None,
    usage: Usage | None,
) -> tuple[Draft, PlannedTable]:
    """Apply the table's options to the draft, and plan the table's files if it is paged.

    `mix_type` is the type that a mix or --tensor-type chose for the table. `usage` has the experts'
    counts, which matter because the experts compete with the hot file for a machine's RAM.
    """
    table = PlannedTable()
    if mix_type or _concerns_table(draft, options, inputs):
        from ggufkit.rewrite.table_rewrite import rewrite_table  # This imports numba.

        draft, table = rewrite_table(draft, options, inputs, out_path, mix_type, usage)
    if table.tasks or not is_paged(draft):
        return draft, table
    # An unchanged paged table is copied under the output's name.
    old, tasks, keys = open_table_files(draft.source), [], {}
    if options.set or options.unset:
        keys = binding_keys(binding_of(draft, read_geometry(draft)))
    for (part, path), header in zip(
        table_paths(out_path, old.id).items(), old.headers, strict=True
    ):
        folder = options.cold_folder(out_path) if part == "cold" else None
        planned = PlannedFile(path, header.file_size, part, folder=folder)
        tasks.append(copy_file(header.path, planned))
        keys[f"{PREFIX}.{part}_file"] = text(path.name)
    return draft, replace(table, tasks=tuple(tasks), keys=keys, paging=old.paging)


def _concerns_table(draft: Draft, options: Options, inputs: SharedInputs) -> bool:
    """Tell whether any option may change the n-gram table, or must be validated against it."""
    if options.given().keys() & _TABLE_OPTIONS or options.new_table_type or options.drops_rows:
        return True
    if options.tokenizer and not options.calibrate:
        return True
    if options.layout and not options.splits_for_machine:
        return True
    if is_paged(draft) and (options.splits_for_machine or options.trust_source):
        return True
    return bool(inputs.profile) and has_table(draft)


def table_paths(out_path: Path, table_id: str = UNKNOWN_ID) -> dict[str, Path]:
    """Return the paths of the hot and the cold file of the model at `out_path`."""
    stem = f"{stem_of(out_path)}.{table_id[:8]}"
    return {part: out_path.with_name(f"{stem}.{part}.ngram") for part in PARTS}


class TableForm(enum.Enum):
    KEPT = enum.auto()  # left as it is in the source
    TENSOR = enum.auto()  # written as one tensor, which stock llama.cpp can load
    PAGED = enum.auto()  # written as a hot and a cold file


@dataclass
class TableDecision:
    """Derives the output table's form, types, page size and hot size, without reading any file.

    The fields are the inputs. The results are the attributes that `__post_init__` sets.
    """

    options: Options
    width: int  # values per row
    rows: int
    stored_types: tuple[TensorType, TensorType]  # of the input's hot and cold rows
    rows_missing: bool = False  # whether an earlier `--table-type drop` removed input rows
    old: Paging | None = None  # the source's paging, if its table is paged
    has_new_counts: bool = False  # from a corpus or a profile
    mix_type: str | None = None
    layout: DriveLayout | None = None
    target: Target | None = None

    def __post_init__(self) -> None:
        options, old, layout = self.options, self.old, self.layout
        hot, cold = self.stored_types
        if name := self.mix_type or options.new_table_type:
            hot = cold = self._named_type("--table-type", name, cold)
        if options.hot_type:
            hot = self._named_type("--hot-type", options.hot_type, self.stored_types[0])
        self.types = hot, cold
        self.drop = options.drops_rows or self.rows_missing  # Only profiled rows are stored.
        from_elsewhere = options.table_from or options.table_only
        changes_rows = name or options.hot_type or options.drops_rows or from_elsewhere

        # An existing row order is kept unless there are new n-gram counts.
        wants_order = options.cluster_ngrams or options.drops_rows
        had_order = bool(old and old.profiled_rows)
        self.reorder = wants_order and (self.has_new_counts or not had_order)
        self._clustered = self.reorder or (had_order and not options.table_only)
        self._paged = (
            self._clustered or wants_order or self.drop or not is_standard(cold, self.width)
        )

        # Pages whose order is kept can be copied verbatim, so --layout does not resize them.
        self._new_pages = self._paged and (self.reorder or not old)
        self.page_size = old.page_size if old else PAGE_SIZE
        if layout and self._new_pages:
            self.page_size = layout.page_size
        of_layout = layout.max_profiled_rows if layout else None
        self.max_profiled_rows = options.max_profiled_rows or of_layout

        # `hot_bytes` is None if the plan for a machine chooses the hot file's size. That is not
        # allowed if hot and cold pages differ in type: moving rows between them would requantize.
        self.hot_bytes: int | None = DEFAULT_HOT_BYTES
        may_move_cut = changes_rows or not old or old.hot_type == old.cold_type
        if options.hot_gib is not None:
            self.hot_bytes = int(options.hot_gib * GIB)
        elif options.splits_for_machine and may_move_cut:
            self.hot_bytes = None
        elif old:
            self.hot_bytes = replace(old, version=VERSION).hot_size(old.hot_rows)

        resizes_hot = options.hot_gib is not None or self.hot_bytes is None
        repages = wants_order or options.trust_source or options.upgrade or options.text
        self.form = TableForm.TENSOR if changes_rows else TableForm.KEPT
        if self._paged and (resizes_hot or changes_rows or repages):
            self.form = TableForm.PAGED

    def _named_type(self, flag: str, name: str, present: TensorType) -> TensorType:
        """Parse a type's name. The rows' present type is valid even if ggufkit cannot encode it."""
        qtype = present if name.upper() == present.name else parse_table_type(name, self.width)
        if saves_nothing(present, qtype) and (not self.target or self.target.accepts(present)):
            raise UsageError(
                f"the table's rows are {present.name} already, so {flag} {name} would add error "
                "and save nothing",
                f"Name a smaller type, or {present.name} or F32 to lose nothing, or start from an "
                "F16 or BF16 release",
            )
        return qtype

    def paging(self, profiled_rows: int, hot_bytes: int) -> Paging:
        return lay_out(
            width=self.width,
            page_size=self.page_size,
            hot_type=self.types[0],
            cold_type=self.types[1],
            rows=self.rows,
            profiled_rows=profiled_rows,
            hot_budget=hot_bytes,
            drop=self.drop,
        )

    def check(self, command: str) -> None:
        """Refuse options that are impossible for this table, or would have no effect on it."""
        options, paged, clustered = self.options, self._paged, self._clustered
        if options.table_only and (paged or options.hot_type):
            raise UsageError(
                "llama.cpp's --ple takes only a stock table: one that is not clustered, in a type "
                f"of its own that fits rows of {self.width}",
                "Try --table-only --table-type int4",
            )
        if self.reorder and self.rows_missing:
            raise UsageError(
                "this table has dropped rows, so it cannot take a new order",
                "Start from the original, or give `ggufkit repack` its rows with --table-from",
            )
        if options.hot_type and not clustered:
            raise UsageError("--hot-type needs to know which rows are hot", "Add --cluster-ngrams")
        if options.hot_gib is not None and not paged:
            raise UsageError("--hot-gib applies to a paged table", "Add --cluster-ngrams")
        if options.upgrade and not (self.old and paged):
            cause = "--upgrade applies to a table that is paged, and stays so"
            raise UsageError(cause, "Leave it out")
        if options.text and not clustered:
            raise unused_option("--text", "--cluster-ngrams")
        estimates_gain = clustered and self.form is TableForm.PAGED
        if options.tokenizer and not (options.corpus or options.calibrate or estimates_gain):
            uses = join_flags(command, "--corpus", "--calibrate", "--cluster-ngrams")
            raise unused_option("--tokenizer", uses)
        new_order = "a new order, from --cluster-ngrams"
        if clustered:
            new_order += " with --corpus or --profile"
        if options.max_profiled_rows and not self.reorder:
            raise unused_option("--max-profiled-rows", new_order)
        if self.layout and not (self._new_pages or options.splits_for_machine):
            raise unused_option("--layout", f"--ram-gib, or {new_order}")


def mark_source_public(draft: Draft, command: str) -> Draft:
    """Mark the row order and the embedded profile as made from public text, if still unmarked."""
    if profile.has_private_order(draft):
        raise UsageError(
            f"{draft.path} was ordered by private text, and --public-corpus cannot change that",
            "Order it again, with `ggufkit repack --cluster-ngrams --corpus TEXT --public-corpus`",
        )
    keys = profile.order_keys(public=True) if profile.has_unmarked_order(draft.source) else {}
    if (embedded := profile.embedded_profile(draft)) and embedded.public is None:
        keys |= profile.keys_embedding(replace(embedded, public=True))
    if not keys:
        uses = join_flags(command, "--corpus", "--profile", "--calibrate")
        raise unused_option("--public-corpus", uses)
    return draft.with_keys(keys)


def table_faults(draft: Draft) -> Iterator[str]:
    """Yield a message, or raise, for each mismatch between the draft's keys and its table."""
    if not (has_table(draft) or is_paged(draft)):
        return
    hashing = read_geometry(draft)
    if not (table := draft.source.tensors.get(TABLE)):
        return
    if paging := paging_of(draft.source):
        geometry.require_shape(draft, hashing, paging.width, paging.rows)
        if stub_for(hashing).shape != table.shape:
            yield "the stub of its paged table was made for other heads"
    elif table.type.known:
        geometry.require_shape(draft, hashing, table.width, table.rows)
    yield from geometry.head_defects(draft, hashing)


def _type_is_fixed(draft: Draft, options: Options) -> bool:
    """Tell whether mixes, --tensor-type and budgets must leave the table's type unchanged."""
    named = options.table_type and not options.drops_rows
    return bool(is_paged(draft) or named or options.table_from)


def mix_covers_table(draft: Draft, types: TypeRequest, options: Options) -> bool:
    """Tell whether a mix, a --tensor-type rule or --types-from chooses the table's type."""
    chosen = types.mix or types.rule_for(TABLE) or TABLE in types.copied
    return bool(chosen) and not _type_is_fixed(draft, options)


def tables_for_budget(draft: Draft, types: TypeRequest, options: Options) -> list[str]:
    """Return a list of the table's tensor name if a budget may choose its type, or else no names.

    A RAM budget never chooses it, since the table can stay on storage.
    """
    if not has_table(draft) or options.fit or _type_is_fixed(draft, options):
        return []
    if types.rule_for(TABLE) or any(change.tensor == TABLE for change in draft.changes):
        return []
    return [TABLE] if TABLE in draft.tensors and draft.tensors[TABLE].type.known else []


def advice_to_shrink(draft: Draft, table: PlannedTable) -> list[str]:
    """Return a sentence about the table, if any, for the error that a size budget is too small."""
    if not has_table(draft):
        return []
    counts, paging = "That includes the n-gram table", table.paging
    qtype = paging.cold_type if paging else draft.tensors[TABLE].type
    if not qtype.known or qtype.bits < TRELLIS_BITS["TRELLIS3"] or (paging and paging.dropped):
        return [counts]
    return [f"{counts}, which --table-type trellis2 would make smaller, in a paged model"]


def require_loadable_table(draft: Draft, target: Target) -> None:
    if is_paged(draft) and not target.paged:
        cause = f"{target.name} cannot load a paged table"
        raise UsageError(cause, "Start from the standard model")
    changed = any(change.tensor == TABLE for change in draft.changes)
    if changed and not target.accepts(qtype := draft.tensors[TABLE].type):
        raise UsageError(f"{target.name} cannot load {qtype.name}", "Choose another --table-type")
