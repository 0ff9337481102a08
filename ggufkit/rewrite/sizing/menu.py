"""The types open to each tensor of a draft, priced by the best evidence at hand."""

from ggufkit.container.header import Tensor
from ggufkit.container.roles import TABLE, place_in
from ggufkit.container.types import TensorType
from ggufkit.job import ordered_map
from ggufkit.ngram.geometry import has_table
from ggufkit.quant import budget, prior
from ggufkit.quant.budget import Error
from ggufkit.quant.knapsack import Knapsack
from ggufkit.quant.policy import left_open, type_for_target
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.output.losses import not_finite
from ggufkit.rewrite.request import Request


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
        self.kinds = {
            name: budget.candidates(tensors[name], self._is_weighted(tensors[name]), target)
            for name in self.open
        }
        for name, tensor in tensors.items():
            kind = (
                type_for_target(draft.tensors[name], target) if target else draft.tensors[name].type
            )
            if name not in self.kinds and kind != tensor.type:
                self.kinds[name] = [kind]

    def _is_weighted(self, tensor: Tensor) -> bool:
        if tensor.name in self._materials.calibrated:
            return True
        imatrix = self._materials.importance
        sums = imatrix.for_tensor(tensor) if imatrix else None
        return sums is not None and bool(sums.any())

    @property
    def evidence(self) -> str:
        materials = self._materials
        if materials.stored or materials.study:
            return "measured"
        return "imatrix" if materials.imatrix else "prior"

    @property
    def ways_lower(self) -> str:
        """To end a refusal with."""
        if self.evidence == "prior":
            return ". --imatrix or --calibrate would allow smaller types"
        return ". Types that are given by name stay as given" * bool(self._request.types)

    def by_headers(self) -> Knapsack:
        """Its sizes are those of `priced`, and its losses a guess."""
        tensors = self._source.tensors
        errors = {
            name: budget.typical_errors(tensors[name], own) for name, own in self.kinds.items()
        }
        return budget.knapsack_of(self._draft, errors, prior.sensitivities(self._draft), {})

    def priced(self) -> Knapsack:
        from ggufkit.quant.convert import NotFiniteError  # brings in numba
        from ggufkit.quant.sampling import sampled_errors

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

        new = [name for name, own in self.kinds.items() if own != [*materials.errors.get(name, ())]]
        materials.errors |= zip(new, ordered_map(sample, new, materials.job.threads), strict=True)
        sensitivities, remainders = prior.sensitivities(self._draft), {}
        if measured:
            sensitivities = prior.updated(sensitivities, measured.sensitivities)
            remainders = {n: m.remainder for n, m in measured.matrices.items() if study}
        errors = {name: materials.errors[name] for name in self.kinds}
        return budget.knapsack_of(self._draft, errors, sensitivities, remainders)
