"""Planning new data for the n-gram table: converting it, paging it, or importing another file's.

In this module `current` is the source model's table, and `rows` is the table whose data is read.
They are the same unless --table-from names a donor: another file to take the rows from.
"""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufkit.container.atomic import existing_parent
from ggufkit.container.files import plain_opener
from ggufkit.container.metadata import Kind, Value, u32
from ggufkit.container.model import Model
from ggufkit.container.rows import TensorRows
from ggufkit.container.tensors import TABLE, TABLE_SCALE
from ggufkit.container.types import F32
from ggufkit.errors import InputError, UsageError
from ggufkit.experts.usage import Usage
from ggufkit.plan.tables import hot_file_size
from ggufkit.quant import codec
from ggufkit.quant.formats import has_encoder, is_trellis
from ggufkit.rewrite.draft import Change, Computed, Draft, OutTensor, literal
from ggufkit.rewrite.encode import EncodedRows
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.table import PlannedTable, TableDecision, TableForm, table_paths
from ggufkit.store.manifest import REQUANTIZED_KEY, requantized_types
from ggufkit.table import format
from ggufkit.table.clustering import Clustering
from ggufkit.table.geometry import Geometry, binding_of, hash_keys, read_geometry
from ggufkit.table.index import unclustered_index
from ggufkit.table.model import ReadCurve, is_paged, stored_curve, typical_curve, unpaged_table
from ggufkit.table.pager import pager_for
from ggufkit.table.profile import Profile, order_keys, profile_keys
from ggufkit.table.reader import SCALE_KEY, PagedTable, RowSource, open_table, scale_of
from ggufkit.table.writer import TableOutput
from ggufkit.text.corpus import Corpus
from ggufkit.units import GIB, as_argument, format_size

_SAMPLED_RUNS, _ROWS_IN_RUN = 8, 64  # A donor's table is compared on 8 runs of 64 adjacent rows.
log = logging.getLogger(__name__)


def rewrite_table(
    draft: Draft,
    options: Options,
    inputs: SharedInputs,
    out_path: Path,
    mix_type: str | None,
    usage: Usage | None,
) -> tuple[Draft, PlannedTable]:
    """Convert, page or replace the draft's table. The arguments are those of `plan_table`."""
    try:
        geometry = read_geometry(draft)
    except UsageError as error:
        if inputs.command == "quantize":
            flag = "--table-type" if options.table_type else "--tokenizer"
            error.with_remedy(f"Leave out {flag}")
        raise
    current = rows = open_table(draft.source, geometry, checked=False)
    scale = scale_of(draft.source)
    if inputs.table_donor:
        rows, scale = _open_donor(draft, inputs.table_donor, geometry, current)
        draft = _with_scale(draft, scale)
    decision = TableDecision(
        options,
        rows.width,
        rows.rows,
        rows.stored_types,
        rows_missing=isinstance(rows, PagedTable) and rows.paging.dropped,
        old=current.paging if isinstance(current, PagedTable) else None,
        has_new_counts=bool(options.corpus or inputs.ngram_profile),
        mix_type=mix_type,
        layout=inputs.layout,
        target=inputs.target,
    )
    decision.check(inputs.command)
    if options.splits_for_machine and options.hot_gib is None and decision.hot_bytes is not None:
        log.info("keeping the cut between hot and cold pages, as their types differ")

    def hot_size(trunk: Draft, paging: format.Paging, curve: ReadCurve) -> int:
        if decision.hot_bytes is not None:
            return decision.hot_bytes
        machine = options.host(inputs.layout)
        assert machine
        return hot_file_size(trunk, usage, machine, paging, curve)

    # If --calibrate is the only text, --field and --tokenizer apply to it and not to clustering.
    only_calibrates = options.calibrate and not (options.corpus or options.text)
    clustering = Clustering(
        draft,
        geometry,
        corpus=Corpus() if only_calibrates else options.corpus_of(*options.corpus),
        saved=inputs.ngram_profile,
        min_count=options.min_count,
        public_corpus=options.public_corpus,
        has_text=bool(options.corpus or (options.calibrate and options.public_corpus)),
        with_trial=options.cluster_ngrams,
        scratch=existing_parent(out_path),
        job=inputs.job,
    )
    table = PlannedTable()
    if decision.form is TableForm.PAGED:
        draft, table = _plan_pages(draft, decision, clustering, current, rows, hot_size, out_path)
    elif decision.form is TableForm.TENSOR:
        draft = _as_one_tensor(draft, decision, current, rows)
    if decision.has_new_counts and not decision.reorder:
        draft = _with_embedded_counts(draft, options, clustering)
    if options.table_only:
        return _table_alone(draft, scale, out_path)
    return draft, table


def _as_one_tensor(
    draft: Draft, decision: TableDecision, current: RowSource, rows: RowSource
) -> Draft:
    qtype, shape = decision.types[1], (rows.width, rows.rows)
    same_values = rows is current and rows.stored_types == (qtype, qtype)
    if same_values and not decision.old:
        return draft
    tensor = OutTensor(TABLE, shape, qtype, qtype.nbytes(shape), EncodedRows(rows, qtype))
    changes = [] if same_values else [Change(TABLE, rows.stored_types[1].name, qtype.name)]
    return draft.without_keys(format.PREFIX).with_tensors([tensor], changes)


def _plan_pages(
    draft: Draft,
    decision: TableDecision,
    clustering: Clustering,
    current: RowSource,
    rows: RowSource,
    hot_size: Callable[[Draft, format.Paging, ReadCurve], int],
    out_path: Path,
) -> tuple[Draft, PlannedTable]:
    """Plan a paged table: its row order, its hot and cold files, and its stub in the trunk.

    `hot_size` returns the bytes that the hot file may take.
    """
    options, geometry, old = decision.options, clustering.geometry, decision.old
    stub = _checked_stub(draft, geometry, decision, rows)
    content = Computed(lambda run: stub.data(run.state.table_id))
    trunk = draft.with_tensors([OutTensor(TABLE, stub.shape, F32, stub.nbytes, content)])

    curve, held_out = typical_curve(rows.rows, geometry.rows_per_token, decision.reorder), None
    if decision.reorder:
        # The order depends a little on the hot file's size, which in turn depends on how many reads
        # the order saves. To break the cycle, the order is made for the size at a typical saving.
        typical = decision.paging(0, hot_size(trunk, decision.paging(0, 0), curve))
        index, held_out = clustering.new_order(typical, decision.drop, decision.max_profiled_rows)
        trunk = _with_order_keys(trunk, clustering.profile, geometry)
    elif isinstance(current, PagedTable):
        log.info("keeping the row order that %s has", draft.path)
        index = current.index
    else:
        index = unclustered_index(current.rows)

    # A trial replays held-out text, to count the page reads. It is slow, and may not be needed.
    default_trial = functools.cache(lambda: held_out or clustering.evaluation_on(index, None))
    if index.profiled_rows and not decision.reorder and (kept := stored_curve(draft)):
        curve = kept
    elif index.profiled_rows:  # The curve is stored in the output, so --text must not affect it.
        trial = default_trial()
        curve = trial.curve(current, decision.paging(trial.order.profiled_rows, 0))
    size = hot_size(trunk, decision.paging(index.profiled_rows, 0), curve)
    paging = decision.paging(index.profiled_rows, size)

    same_pages = old is not None and replace(paging, version=old.version) == old
    # With --trust-source the pages may have been edited, and so they need a new id.
    renew = options.trust_source or (options.upgrade and paging != old)
    unchanged = rows is current and same_pages and not (decision.reorder or renew)
    reads = {}
    if index.profiled_rows and (options.text or not unchanged):
        trial = clustering.evaluation_on(index, options.text) if options.text else default_trial()
        reads = trial.gain(current, decision.paging(trial.order.profiled_rows, size))
    if unchanged:
        if options.upgrade:
            log.info("%s is in the newest paged format already", draft.path)
        return draft, PlannedTable(reads=reads)

    _log_hot_file_advice(paging, size, decision)
    output = TableOutput(rows, index, paging, table_paths(out_path), options.cold_folder(out_path))
    keys = format.prefixed({"version": u32(format.VERSION)})
    keys |= format.binding_keys(binding_of(trunk, geometry)) | output.trunk_keys() | stub.keys
    keys |= curve.keys if curve.measured else {}
    trunk = trunk.without_keys(format.PREFIX).with_keys(keys)
    trunk = trunk.with_tensors([], _changes_of_pages(output, current))
    task = pager_for(output, clustering.job)
    return trunk, PlannedTable((task,), {}, paging, curve, decision.reorder, reads)


def _checked_stub(
    draft: Draft, geometry: Geometry, decision: TableDecision, rows: RowSource
) -> format.Stub:
    """Return the stub that replaces the table in the trunk. Refuse a table that cannot be paged."""
    refusal = f"{draft.path} cannot be paged"
    if geometry.heads < format.MIN_HEADS:
        raise UsageError(
            f"{refusal}: it has {geometry.heads} heads per order, and the bridge needs "
            f"{format.MIN_HEADS} to recover a hash",
            "Run it as it is",
        )
    stub = format.stub_for(geometry)
    # The stub must have too few rows for the hash, since only that makes stock llama.cpp refuse it.
    pointless = stub.nbytes >= rows.rows * rows.row_bytes and not isinstance(rows, PagedTable)
    if stub.shape[1] >= geometry.rows_in_use or pointless:
        raise UsageError(
            f"{refusal}: its table is no larger than the stub that would replace it "
            f"({stub.shape[1]:,} rows, {format_size(stub.nbytes)})",
            "Run it as it is",
        )
    per_page = (format.rows_per_page(t, rows.width, decision.page_size) for t in decision.types)
    # The magic and the table's id must fit in one F32 row of the stub.
    if not all(per_page) or 4 * rows.width < len(format.STUB_MAGIC) + format.ID_BYTES:
        raise UsageError(f"{refusal}: rows of {rows.width} values do not suit a page")
    return stub


def _log_hot_file_advice(paging: format.Paging, size: int, decision: TableDecision) -> None:
    if 0 < size < paging.index_bytes:
        log.warning(
            "the index alone takes %s, which is over --hot-gib, and it has to be resident. "
            "--max-profiled-rows or --min-count makes it smaller",
            format_size(paging.index_bytes),
        )
    # A trellis type is often chosen so that the whole table stays in RAM.
    options = decision.options
    by_default = options.hot_gib is None and not (options.splits_for_machine or decision.old)
    if by_default and is_trellis(paging.hot_type) and paging.hot_rows < paging.stored_rows:
        log.info(
            "%s of the table will be held in RAM. `ggufkit repack --hot-gib %g` holds all of it, "
            "and `ggufkit split --ram-gib N` weighs that against the experts",
            format_size(paging.hot_size(paging.hot_rows)),
            math.ceil(10 * paging.hot_size(paging.stored_rows) / GIB) / 10,
        )


def _changes_of_pages(output: TableOutput, current: RowSource) -> list[Change]:
    """Return a list of the table's `Change`, which is empty if paging preserves every value."""
    paging, rows = output.paging, output.source
    if paging.dropped and not (isinstance(current, PagedTable) and current.paging.dropped):
        log.warning(
            "dropping %.0f%% of the table's rows is lossy: every n-gram that the profile lacks "
            "will read zeros. Measure the damage on your own text with `ggufkit verify --text`",
            100 - 100 * paging.profiled_rows / paging.rows,
        )
    elif output.exact and rows is current:
        return []
    types = [part.type for part in paging.parts if part.pages]
    odd = [qtype for qtype in types if not has_encoder(qtype) and qtype != rows.row_type]
    if odd and not output.exact:
        raise UsageError(f"ggufkit cannot encode {odd[0].name}", "Name a type with --table-type")
    label = "/".join(dict.fromkeys(qtype.name for qtype in types))
    old_type = rows.stored_types[1].name
    return [Change(TABLE, old_type, f"{label} dropped" if paging.dropped else label)]


def _with_order_keys(draft: Draft, profile: Profile, geometry: Geometry) -> Draft:
    """Record whether the row order is from public text. If so, embed its most frequent n-grams."""
    draft = draft.with_keys(order_keys(bool(profile.public)))
    if not profile.public:
        return draft.without_keys(format.PROFILE_PREFIX)
    return draft.with_keys(profile_keys(profile, geometry.rows_in_use, geometry.heads))


def _with_embedded_counts(draft: Draft, options: Options, clustering: Clustering) -> Draft:
    """Embed n-gram counts for a later --cluster-ngrams. Private counts are never embedded."""
    saved, geometry = clustering.saved, clustering.geometry
    if clustering.public and (profile := clustering.given_profile):
        return draft.with_keys(profile_keys(profile, geometry.rows_in_use, geometry.heads))
    has_other_use = saved and (saved.experts or (saved.measured and options.changes_types))
    if saved and has_other_use and not (options.corpus or options.min_count):
        log.info("the n-grams of %s are private, so they are not embedded", saved.origin)
        return draft
    raise UsageError(
        "n-gram counts that order no table are only embedded, and anyone could read private text "
        "back from them",
        "Use `ggufkit repack --cluster-ngrams`, or add --public-corpus if the text is public",
    )


def _open_donor(
    draft: Draft, donor: Model, geometry: Geometry, current: RowSource
) -> tuple[RowSource, float]:
    """Return the table of --table-from and its scale factor. Refuse a different model's table.

    llama.cpp multiplies gathered rows by the model's scale tensor, whatever their type. Published
    BF16 and Q8_0 tables have that scale already applied, and FP8 tables do not.
    """
    if not (tensor := unpaged_table(donor)):
        cause = f"{donor.path} holds no stock {TABLE}"
        raise InputError(cause, "Give --table-from a table-only file")
    table, keys = TensorRows(tensor), hash_keys(draft)
    old_scale, scale = scale_of(draft.source), scale_of(donor)
    if scale == 1 and table.row_type.name == "F8_E4M3":
        scale = old_scale
    if (table.width, table.rows) != (current.width, current.rows):
        fault = (
            f"it has {table.rows:,} rows of {table.width}, not {current.rows:,} of {current.width}"
        )
    elif any(donor.metadata.get(k, value).decode() != value.decode() for k, value in keys.items()):
        fault = "its hash keys differ"
    elif not (fault := _compare_rows(current, old_scale, table, scale, geometry)):
        return table, scale
    raise InputError(
        f"the table in {donor.path} belongs to another model: {fault}",
        f"Use the one published with {draft.path}",
    )


def _compare_rows(
    old: RowSource, old_scale: float, new: RowSource, scale: float, geometry: Geometry
) -> str:
    """Compare sampled rows of two tables. Return "" if they could be quants of the same table.

    Otherwise return a description of the difference. This check is needed because llama.cpp accepts
    any table of the right shape.
    """
    starts = np.linspace(0, geometry.rows_in_use - _ROWS_IN_RUN, _SAMPLED_RUNS).astype(np.int64)
    rows = np.maximum(starts[:, None] + np.arange(_ROWS_IN_RUN), 0).ravel()
    if isinstance(old, PagedTable):  # Dropped rows cannot be compared.
        rows = rows[old.index.positions(rows, old.paging.tail_start) < old.paging.stored_rows]
    with plain_opener() as opener:
        a, b = (
            codec.decode(table.row_type, table.gather(opener, rows)).astype(np.float64) * factor
            for table, factor in ((old, old_scale), (new, scale))
        )
    old_norm, new_norm = np.linalg.norm(a), np.linalg.norm(b)
    if not old_norm > 0:
        return ""
    if not a @ b > 0.7 * old_norm * new_norm:  # the cosine similarity
        return "its rows do not resemble the model's own"
    if not 0.7 < (ratio := new_norm / old_norm) < 1.4:
        return f"its rows are {ratio:.3g} times the model's own, so an FP8 scale is amiss"
    return ""


def _with_scale(draft: Draft, scale: float) -> Draft:
    """Set the table's scale tensor to `scale`, for a donor's rows. A scale of 1 removes it."""
    if scale == scale_of(draft.source):
        return draft
    draft = replace(draft, tensors={n: t for n, t in draft.tensors.items() if n != TABLE_SCALE})
    data = Value.of(Kind.F32, scale).raw
    tensor = OutTensor(TABLE_SCALE, (1,), F32, len(data), literal(data))
    return draft if scale == 1 else draft.with_tensors([tensor])


def _table_alone(draft: Draft, scale: float, out_path: Path) -> tuple[Draft, PlannedTable]:
    """Reduce the draft to its table, for llama.cpp's --ple, which takes a file of that one tensor.

    `scale` is the factor that the rows need. The file cannot hold it as a second tensor, so it must
    equal the scale of the model that loads the file.
    """
    if scale != scale_of(draft.source):
        raise UsageError(
            f"the table of --table-from has another FP8 scale than {draft.path}, so with --ple "
            "that would give wrong answers",
            "Leave out --table-only, to put the table in the model",
        )
    keys = {"general.architecture": draft.metadata["general.architecture"], **hash_keys(draft)}
    if earlier := requantized_types(draft).get(TABLE):
        keys[REQUANTIZED_KEY] = Value.array(Kind.STRING, (f"{TABLE}={t}" for t in earlier))
    if scale != 1:
        keys[SCALE_KEY] = Value.of(Kind.F32, scale)
        log.warning(
            "these rows are right only for a model whose FP8 scale tensor is %g. "
            "With --ple on one that lacks it, they would give wrong answers",
            scale,
        )
    model = as_argument(draft.path)
    if is_paged(draft.source):  # The bridge refuses to run a paged model with --ple.
        log.warning("this table is for other quants of %s, not for --ple on itself", model)
        model = "MODEL"
    alone = replace(draft, metadata=keys, tensors={TABLE: draft.tensors[TABLE]})
    return alone, PlannedTable(launch=("llama-server", "-m", model, "--ple", as_argument(out_path)))
