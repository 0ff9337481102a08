"""What would make a model faster on a machine. Each remedy is costed by planning again with it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ggufkit.container.header import encode_header
from ggufkit.container.model import Model, stem_of
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TensorType
from ggufkit.ngram.curve import ReadCurve, typical_curve
from ggufkit.ngram.format import MIN_HEADS, Paging, Slab, lay_out, rows_per_page
from ggufkit.placement.demand import Demand, TableDemand, paged_table, stock_table
from ggufkit.placement.fitting import Sizes
from ggufkit.placement.machine import Machine
from ggufkit.placement.placement import Placement, launch_line
from ggufkit.placement.planner import TooLittleRamError, place
from ggufkit.quant import budget, prior
from ggufkit.quant.formats import encodable
from ggufkit.quant.policy import left_open
from ggufkit.quant.request import TypeRequest
from ggufkit.store.layouts import Layout
from ggufkit.units import as_argument, format_size

_WORTHWHILE = 1.05  # the least gain that is recommended
_DECENT = 0.8 * budget.TOO_LOSSY  # with room for the tensors to be less usual than was assumed
_STARTER_ROWS = 10_000_000
_LOCAL = "/path/on/nvme"


@dataclass(frozen=True)
class Remedy:
    id: str
    summary: str
    gain: float  # an estimate: the ratio of tokens per second
    lossy: bool
    commands: list[list[str]]


@dataclass(frozen=True)
class Case:
    """A model on a machine, as it is now."""

    model: Model
    demand: Demand
    machine: Machine
    layout_flag: str  # what --layout is given for this machine
    usage_flags: tuple[str, ...] = ()  # where the expert counts came from, if not the model
    heads: int = 0  # per order; 0 if the table is not a hashed one
    paging: Paging | None = None
    curve: ReadCurve | None = None
    bridge_runs: bool = True
    sensitivities: dict[str, float] | None = None  # if a profile has measured ones

    @property
    def path(self) -> str:
        return as_argument(self.model.path)

    @cached_property
    def streamed(self) -> Placement | None:
        """None if the experts fit, or the bridge cannot run here."""
        if not self.bridge_runs:
            return None
        then = place(self.demand, self.machine, pinned=False, streamed=True)
        return then if then.is_cold("experts") else None

    @property
    def weighted(self) -> bool:
        """Whether `usage_flags` also give the importance of columns."""
        return "--imatrix" in self.usage_flags or bool(self.sensitivities)

    def split(self, *options: str) -> list[str]:
        flags = [*self.machine.flags, "--layout", self.layout_flag, *self.usage_flags]
        return ["ggufkit", "split", self.path, *flags, *options]


_Option = tuple[str, str, bool, Placement, list[list[str]]]


def remedies(case: Case, now: Placement, local: Layout) -> list[Remedy]:
    """The worthwhile ones, or else the advice to do nothing. Streaming comes first, since it is
    exact and writes nothing, and the rest by their gain."""
    found = []
    holding = _streaming if case.bridge_runs else _pinning
    for options in (holding, _smaller_quant, _recut, _clustering, _smaller_table, _local_table):
        with contextlib.suppress(TooLittleRamError):
            for name, summary, lossy, then, commands in options(case, now, local):
                gain = then.forecast.tokens_per_second / now.forecast.tokens_per_second
                if gain >= _WORTHWHILE:
                    found.append(Remedy(name, summary, gain, lossy, commands))
    nothing = Remedy("nothing", "Nothing: no change would gain as much as 5%", 1.0, False, [])
    return sorted(found, key=lambda each: (each.id != "stream", -each.gain)) or [nothing]


class Quant(NamedTuple):
    """The weights of a smaller model, and what `quantize` must be told to make it."""

    size: int
    loss: float  # a rough guess at its KL divergence
    placement: Placement
    command: list[str]

    @property
    def loss_in_words(self) -> str:
        return f"a KL divergence of roughly {self.loss:.2g}, which is {budget.in_words(self.loss)}"


def quant_that_fits(case: Case) -> Quant | None:
    """The largest whose experts all fit. Or else the smallest that is worth having, or the very
    smallest, if only that runs."""
    model = case.model
    weights = [t for t in model.tensors.values() if t.name != TABLE or not case.heads]
    errors = {
        name: budget.typical_errors(tensor, budget.candidates(tensor, case.weighted))
        for name in left_open(model, weights, TypeRequest())
        if (tensor := model.tensors[name])
    }
    sensitivities = prior.updated(prior.sensitivities(model), case.sensitivities or {})
    knapsack = budget.knapsack_of(model, errors, sensitivities, {})
    sizes = Sizes(model, case.demand, knapsack, case.machine)
    fit = least = sizes.largest_resident()
    if not fit.resident and fit.loss >= budget.TOO_LOSSY:
        fit = decent if (decent := sizes.smallest_below(_DECENT)).placement else least
    size = sum(fit.offers[t.name].size if t.name in fit.offers else t.nbytes for t in weights)
    if not fit.placement or size >= sum(tensor.nbytes for tensor in weights):
        return None
    with_header = size + len(encode_header(model.metadata, weights))
    goal = ["--size", "least" if fit is least else format_size(with_header).replace(" ", "")]
    goal = case.machine.flags if fit.resident else goal
    command = ["ggufkit", "quantize", case.path, *goal, *case.usage_flags * case.weighted]
    return Quant(size, fit.loss, fit.placement, command)


def _smaller_quant(case: Case, now: Placement, local: Layout) -> Iterator[_Option]:
    if now.is_cold("experts") and (quant := quant_that_fits(case)):
        effect = "would still not all fit" if quant.placement.is_cold("experts") else "would fit"
        summary = (
            f"A quant with {format_size(quant.size)} of weights, which {effect}. Expect "
            f"{quant.loss_in_words}. Download one, or make it"
        )
        yield "quantize", summary, True, quant.placement, [quant.command]


def _streaming(case: Case, now: Placement, local: Layout) -> Iterator[_Option]:
    if then := case.streamed:
        run = launch_line(then, case.path, bool(case.paging))
        yield "stream", "Stream the experts. It is exact, and writes nothing", False, then, [run]


def _pinning(case: Case, now: Placement, local: Layout) -> Iterator[_Option]:
    then = place(case.demand, case.machine, pinned=True)
    pin = ["ggufkit", "pin", case.path, *case.machine.flags, "--layout", case.layout_flag]
    run = launch_line(then, case.path, bool(case.paging), mapped=True)
    yield "pin", "Pin the hottest experts", False, then, [[*pin, *case.usage_flags], run]


def _with_table(case: Case, table: TableDemand) -> Placement:
    return place(replace(case.demand, table=table), case.machine, pinned=False)


def _recut(case: Case, now: Placement, local: Layout) -> Iterator[_Option]:
    paging, table = case.paging, case.demand.table
    if paging and table and case.curve and paging.hot_type == paging.cold_type:
        then = _with_table(case, paged_table(paging, table.rows_per_token, case.curve))
        summary = f"Cut the table's hot file at {format_size(then.ram['table'])}"
        yield "split", summary, False, then, [case.split()]


def _paged(case: Case, kind: TensorType, profiled_rows: int, curve: ReadCurve) -> Placement | None:
    """None if the table cannot be paged."""
    old, table = case.paging, case.demand.table
    width, rows = (old.width, old.rows) if old else case.model.tensors[TABLE].shape[:2]
    page_size = case.machine.layout.page_size
    if not table or case.heads < MIN_HEADS or not rows_per_page(kind, width, page_size):
        return None
    paging = lay_out(
        width=width, page_size=page_size, hot_type=kind, cold_type=kind, rows=rows,
        profiled_rows=min(profiled_rows, rows), hot_budget=0,
    )  # fmt: skip
    return _with_table(case, paged_table(paging, table.rows_per_token, curve))


def _table_type(case: Case) -> TensorType | None:
    """None unless there is a hashed table that ggufkit can read."""
    if not case.heads or not case.demand.table:
        return None
    kind = case.paging.cold_type if case.paging else case.model.tensors[TABLE].type
    return kind if kind.known else None


def _clustering(case: Case, now: Placement, local: Layout) -> Iterator[_Option]:
    paging, table, kind = case.paging, case.demand.table, _table_type(case)
    if not kind or not table or (paging and paging.profiled_rows):
        return
    rows = paging.rows if paging else case.model.tensors[TABLE].rows
    if then := _paged(case, kind, _STARTER_ROWS, typical_curve(rows, table.rows_per_token, True)):
        lossy = bool(paging and not kind.fits(paging.width))  # rows that share blocks
        summary = "Cluster the table. A --corpus of text like your own gains more"
        yield "cluster", summary, lossy, then, [case.split("--cluster-ngrams")]


def _smaller_table(case: Case, now: Placement, local: Layout) -> Iterator[_Option]:
    paging, table, kind = case.paging, case.demand.table, _table_type(case)
    if not kind or not table or not case.curve or not now.is_cold("table"):
        return
    tensor = case.model.tensors[TABLE]
    name = "int4" if kind.bits > 6 else "iq3"
    if (smaller := encodable(name, tensor.width)).bits >= kind.bits:
        return
    if paging or not smaller.fits(tensor.width):
        then = _paged(case, smaller, paging.profiled_rows if paging else 0, case.curve)
    else:
        stock = stock_table(Slab(TABLE, tensor.shape, smaller), table.rows_per_token, case.curve)
        then = _with_table(case, stock)
    if then:
        summary = (
            f"A smaller table: {format_size(sum(then.bytes['table'].values()))} as {smaller.name}"
        )
        yield "table-type", summary, True, then, [case.split("--table-type", name)]


def _local_table(case: Case, now: Placement, local: Layout) -> Iterator[_Option]:
    if not _table_type(case):
        return
    then = place(case.demand, replace(case.machine, table_layout=local), pinned=False)
    output = f"{_LOCAL}/{stem_of(case.model.path)}"
    if case.paging:
        summary = "Keep the table's cold file on a local NVMe drive, behind a symlink"
        commands = [replace(case, layout_flag=local.name).split("--cold-dir", _LOCAL)]
    else:
        summary = "Keep a copy of the table on a local NVMe drive"
        commands = [
            ["ggufkit", "repack", case.path, "--table-only", "-o", f"{output}-table.gguf"],
            [*launch_line(then, case.path, paged=False), "--ple", f"{output}-table.gguf"],
        ]
    yield "local-table", summary, False, then, commands
