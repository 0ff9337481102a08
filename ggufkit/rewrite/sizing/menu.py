"""The types open to each tensor of a draft, priced by the best evidence at hand."""

from collections.abc import Mapping, Sequence

from ggufkit.container.tensors import TABLE, place_in
from ggufkit.container.types import TensorType
from ggufkit.job import ordered_map, progress
from ggufkit.llamacpp.targets import NEWEST, Target, load_target
from ggufkit.quant import budget, prior
from ggufkit.quant.budget import Error, Knapsack, Offer
from ggufkit.quant.cautions import covered
from ggufkit.quant.policy import left_open, type_for_target
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.steps.types import table_is_settled
from ggufkit.store.tasks import not_finite
from ggufkit.table.geometry import has_table


class Menu:
    """A tensor that another option gave a type is on it too, with that type alone."""

    def __init__(self, draft: Draft, request: Request) -> None:
        self._request, self._materials, self._source = request, request.materials, draft.source
        self._draft, self.path, target = draft, draft.path, request.target
        hashed = TABLE if has_table(draft) else None
        tensors = {
            name: t
            for name, t in draft.source.tensors.items()
            if name != hashed and name in draft.tensors
        }
        self.open = left_open(draft, tensors.values(), request.types)
        if hashed and self._table_is_open():
            self.open.append(TABLE)
        self.kinds = {name: self._candidates(name, target) for name in self.open}
        for name, tensor in tensors.items():
            kind = (
                type_for_target(draft.tensors[name], target) if target else draft.tensors[name].type
            )
            if name not in self.kinds and kind != tensor.type:
                self.kinds[name] = [kind]

    def _table_is_open(self) -> bool:
        """A size has to hold the table. A machine can leave it on storage."""
        request, draft = self._request, self._draft
        assert request.budget
        if request.budget.machine or table_is_settled(draft, request):
            return False
        if request.types.rule_for(TABLE) or any(c.tensor == TABLE for c in draft.changes):
            return False
        return TABLE in draft.tensors and draft.tensors[TABLE].type.known

    def _candidates(self, name: str, target: Target | None) -> list[TensorType]:
        tensor, materials = self._source.tensors[name], self._materials
        weighted = covered(tensor, materials.importance, materials.calibrated)
        return budget.candidates(self._draft, tensor, weighted, target)

    @property
    def evidence(self) -> str:
        materials = self._materials
        if materials.stored or materials.study:
            return "measured"
        return "imatrix" if materials.imatrix else "prior"

    def ways_lower(self) -> list[str]:
        """Returns a sentence for each thing that would allow a smaller model."""
        ways, request = [], self._request
        if self.evidence == "prior":
            ways.append("--imatrix or --calibrate would allow smaller types")
        if request.types:
            ways.append("Types that are given by name stay as given")
        newest = load_target(NEWEST)
        lowest = (
            self._candidates(name, newest)[0].bits < self.kinds[name][0].bits for name in self.open
        )
        if not request.target and any(lowest):
            ways.append(f"--target {NEWEST} would allow Q2_0, which older builds cannot load")
        return ways

    def unchanged(self) -> dict[str, Offer]:
        """Returns each tensor's offer if the budget changes nothing."""
        tensors, target = self._source.tensors, self._request.target
        own = {} if target else {name: [tensors[name].type] for name in self.open}
        knapsack = self._guessed({name: kinds[-1:] for name, kinds in self.kinds.items()} | own)
        return knapsack.best(knapsack.most)

    def by_headers(self) -> Knapsack:
        """Its losses are a guess. It has the sizes of `priced`, unless values rule out a type."""
        return self._guessed(self.kinds)

    def _guessed(self, kinds: Mapping[str, Sequence[TensorType]]) -> Knapsack:
        tensors = self._source.tensors
        errors = {name: budget.typical_errors(tensors[name], own) for name, own in kinds.items()}
        return budget.knapsack_of(self._draft, errors, prior.sensitivities(self._draft), {})

    def priced(self) -> Knapsack:
        from ggufkit.quant.convert import NotFiniteError  # brings in numba
        from ggufkit.quant.sampling import output_sensitivity, sampled_errors

        materials, study = self._materials, self._materials.study
        measured = materials.stored or (study and study.measure(then_round=True))
        imatrix = measured.imatrix(self.path) if measured and study else materials.importance

        def sample(name: str) -> dict[TensorType, Error]:
            tensor = self._source.tensors[name]
            own = imatrix if name in materials.calibrated else materials.importance
            try:
                return sampled_errors(
                    tensor, self.kinds[name], own.for_tensor(tensor) if own else None
                )
            except NotFiniteError as error:
                raise not_finite(place_in(tensor, error.row), tensor.path) from None

        keys = {name: (name, *kinds) for name, kinds in self.kinds.items()}
        new = [name for name, key in keys.items() if key not in materials.errors]
        sizes = [self._source.tensors[name].nbytes for name in new]
        with progress("sampling", sum(sizes)) as advance:
            found = ordered_map(sample, new, materials.job.threads)
            for name, size, sampled in zip(new, sizes, found, strict=True):
                materials.errors[keys[name]] = sampled
                advance(size)
        sensitivities, remainders = prior.sensitivities(self._draft), {}
        if measured:
            sensitivities = prior.updated(sensitivities, measured.sensitivities)
            remainders = {n: m.remainder for n, m in measured.matrices.items() if study}
        else:
            for name, estimate in output_sensitivity(self._source).items():
                sensitivities[name] = max(sensitivities[name], estimate)
        errors = {name: materials.errors[key] for name, key in keys.items()}
        return budget.knapsack_of(self._draft, errors, sensitivities, remainders)
