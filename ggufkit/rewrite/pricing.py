"""Predicting the loss of each candidate type of each tensor, from the best evidence at hand.

A loss is the product of three things: the type's error on a sample of the tensor's rows, the
tensor's sensitivity, and the *remainder*, which is the share of the error that careful rounding
leaves.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ggufkit.container.tensors import block_of, describe_row
from ggufkit.container.types import TensorType
from ggufkit.job import ordered_map, progress
from ggufkit.llamacpp.rotation import rotation_of
from ggufkit.quant import prior
from ggufkit.quant.budget import Distortion, Knapsack, build_knapsack
from ggufkit.quant.imatrix import Array, Measurements
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.store.tasks import not_finite_error

# The share of a block's error that reaches the logits, once later matrices have made up for it. On
# SmolLM2-135M it is about 0.65 with one type throughout, and 0.75 with types chosen for a size.
_AFTER_COMPENSATION = 0.7
_Types = Mapping[str, Sequence[TensorType]]  # each tensor's candidates
_Importance = Callable[[str], Array | None]  # gives a tensor's imatrix entry


def sampled_knapsack(draft: Draft, types: _Types, inputs: SharedInputs) -> Knapsack:
    """Price the candidate types. With --calibrate and no saved measurement, this runs the model."""
    from ggufkit.quant.sampling import output_sensitivity  # This imports numba.

    measured, sensitivities = inputs.saved_measurement, prior.sensitivities(draft)
    if inputs.calibration and not measured:
        measured = inputs.calibration.measure(then_round=True)
    importance = _importance(inputs, measured)
    errors = _sampled_errors(types, inputs, measured, importance)
    if measured:
        sensitivities = prior.with_measurements(sensitivities, measured.sensitivities)
    else:
        for name, estimate in output_sensitivity(draft.source).items():
            sensitivities[name] = max(sensitivities[name], estimate)
    return build_knapsack(draft, errors, sensitivities, _remainders(inputs, measured, importance))


def _importance(inputs: SharedInputs, measured: Measurements | None) -> _Importance:
    """Take a calibrated tensor's entry from the measurement, and any other's from the imatrix."""
    source, seen = inputs.source, None
    if measured and inputs.calibration:
        # A calibration's sums are of unrotated columns, even for a source that is rotated.
        seen = replace(measured.imatrix(source.path), rotation=rotation_of(source))

    def entry(name: str) -> Array | None:
        imatrix = seen if name in inputs.calibrated else inputs.importance
        return imatrix.for_tensor(source.tensors[name]) if imatrix else None

    return entry


def _sampled_errors(
    types: _Types, inputs: SharedInputs, measured: Measurements | None, importance: _Importance
) -> dict[str, dict[TensorType, Distortion]]:
    """Sample the tensors that no earlier output of a ladder has sampled for the same types."""
    from ggufkit.quant.codec import NotFiniteError  # These import numba.
    from ggufkit.quant.sampling import sampled_errors

    tensors = inputs.source.tensors
    rotated = inputs.rotation.names | rotation_of(inputs.source).names

    def sample(name: str) -> dict[TensorType, Distortion]:
        tensor, matrix = tensors[name], measured.matrices.get(name) if measured else None
        # What was measured of an input does not hold once that is rotated.
        known = matrix.input_errors if matrix and name not in rotated else {}
        try:
            return sampled_errors(tensor, types[name], importance(name), inputs.rotation, known)
        except NotFiniteError as error:
            raise not_finite_error(describe_row(tensor, error.row), tensor.path) from None

    keys = {name: (name, *qtypes) for name, qtypes in types.items()}
    new = [name for name, key in keys.items() if key not in inputs.errors]
    with progress("sampling", sum(tensors[name].nbytes for name in new)) as advance:
        for name, found in zip(new, ordered_map(sample, new, inputs.job.threads), strict=True):
            inputs.errors[keys[name]] = found
            advance(tensors[name].nbytes)
    return {name: inputs.errors[key] for name, key in keys.items()}


def _remainders(
    inputs: SharedInputs, measured: Measurements | None, importance: _Importance
) -> dict[str, float]:
    """Return the remainders that GPTQ, later matrices' compensation and a rotation leave."""
    from ggufkit.quant.rotated import remainder  # This imports numba.

    shares: dict[str, float] = {}
    for name, matrix in measured.matrices.items() if measured and inputs.calibration else ():
        shares[name] = matrix.remainder * (1 if block_of(name) is None else _AFTER_COMPENSATION)
    for name in inputs.rotation.names:
        if (sums := importance(name)) is not None:
            shares[name] = shares.get(name, 1) * remainder(sums, inputs.rotation.block)
    return shares
