"""The smaller quants of a model that are worth making for a machine, going by headers alone."""

from collections.abc import Iterator
from typing import NamedTuple

from ggufkit.container.header import alignment_of, encode_header
from ggufkit.container.tensors import TABLE
from ggufkit.plan.case import Case, Option
from ggufkit.plan.fitting import Fit, Sizes
from ggufkit.plan.placement import WORTHWHILE, Placement
from ggufkit.quant import budget, prior
from ggufkit.quant.budget import overhead
from ggufkit.quant.policy import TypeRequest, left_open
from ggufkit.store.presets import Layout
from ggufkit.table.format import PARTS
from ggufkit.table.geometry import has_table
from ggufkit.table.paged import open_table_files
from ggufkit.units import format_size, round_up, size_at_least

FOR_SPEED = "quantize-for-speed"
_DECENT = 0.8 * budget.TOO_LOSSY  # with room for the tensors to be less usual than was assumed


class Quant(NamedTuple):
    """A smaller model, and what `quantize` must be told to make it."""

    size: int  # of its files, the table included
    loss: float  # a rough guess at its KL divergence
    placement: Placement
    command: list[str]

    @property
    def loss_in_words(self) -> str:
        guess = f"a KL divergence guessed at {self.loss:.2g}"
        grade = budget.in_words(self.loss, measured=False)
        return f"{guess}, which is {grade}" if grade else guess


class _Quants:
    """Each method gives None for one that does not run, or is no smaller than the model."""

    def __init__(self, case: Case) -> None:
        self._case, model = case, case.model
        weights = [t for t in model.tensors.values() if t.name != TABLE or not has_table(model)]
        errors = {
            name: budget.typical_errors(tensor, budget.candidates(model, tensor, case.weighted))
            for name in left_open(model, weights, TypeRequest())
            if (tensor := model.tensors[name])
        }
        sensitivities = prior.updated(prior.sensitivities(model), case.sensitivities or {})
        knapsack = budget.knapsack_of(model, errors, sensitivities, {})
        self._least = knapsack.least
        self._sizes = Sizes(model, case.demand, knapsack, case.machine)

    def largest_that_fits(self) -> Quant | None:
        """Or the very smallest, if none does."""
        fit = self._sizes.largest_resident()
        return self._quant(fit, self._case.machine.flags if fit.resident else None)

    def smallest_decent(self) -> Quant | None:
        return self._quant(self._sizes.smallest_below(_DECENT), None)

    def _quant(self, fit: Fit, goal: list[str] | None) -> Quant | None:
        case, model = self._case, self._case.model
        changed = [n for n, offer in fit.offers.items() if offer.type != model.tensors[n].type]
        if not fit.placement or not changed:
            return None
        alignment, tensors = alignment_of(model.metadata), list(model.tensors.values())
        chosen = sum(offer.size for offer in fit.offers.values())
        data = chosen + sum(
            round_up(t.nbytes, alignment) for t in tensors if t.name not in fit.offers
        )
        files = len(model.shards)
        if case.paging:
            data, files = data + open_table_files(model).nbytes, files + len(PARTS)
        if not goal:
            enough = size_at_least(data + overhead(model, fit.offers, files))
            goal = ["--size", "least" if chosen == self._least else enough]
            if has_table(model) and not case.paging:  # the forecast is for the table as it is
                goal += ["--table-type", "keep"]
        flags = case.usage_flags if case.weighted else ()
        size = data + len(encode_header(model.metadata, tensors))
        return Quant(
            size, fit.loss, fit.placement, ["ggufkit", "quantize", case.path, *goal, *flags]
        )


def quant_that_runs(case: Case) -> Quant | None:
    """For a model that does not: a decent one if that runs, and else any."""
    quants = _Quants(case)
    largest = quants.largest_that_fits()
    if largest and (largest.loss < budget.TOO_LOSSY or not largest.placement.is_cold("experts")):
        return largest
    return quants.smallest_decent() or largest


def smaller_quants(case: Case, now: Placement, local: Layout) -> Iterator[Option]:
    """The largest that fits, and the quickest that is decent. That one is the same on every
    machine, so more RAM never ends in slower advice."""
    quants = _Quants(case)
    quickest = quants.smallest_decent()
    if not now.is_cold("experts"):
        largest = None
    elif (largest := quants.largest_that_fits()) and _is_decent_and_resident(largest):
        yield _option("quantize", largest, "would fit")
    elif quickest:
        cold = quickest.placement.is_cold("experts")
        yield _option("quantize", quickest, "would still not all fit" if cold else "would fit")
        return
    if (
        quickest
        and quickest.placement.gain_over(largest.placement if largest else now) >= WORTHWHILE
    ):
        yield _option(FOR_SPEED, quickest, "gives a token fewer bytes to read")


def _is_decent_and_resident(quant: Quant) -> bool:
    return quant.loss < _DECENT and not quant.placement.is_cold("experts")


def _option(name: str, quant: Quant, effect: str) -> Option:
    summary = (
        f"A quant of {format_size(quant.size)}, which {effect}. Expect "
        f"{quant.loss_in_words}. Download one, or make it"
    )
    return Option(name, summary, True, quant.placement, [quant.command])
