"""The KL divergence that an output's errors predict, and so the most that it may have."""

from collections.abc import Mapping

from ggufkit.check.changes import Changes
from ggufkit.check.soundness import CODEBOOKS
from ggufkit.container.fused import parts_of
from ggufkit.container.model import Model
from ggufkit.quant.prior import sensitivities

_ANY_OUTPUT = 0.01  # the least error can tip a router's choice, and an engine rounds its inputs too
_MARGIN = 3.0  # for models and texts that are more sensitive than usual
_WHOLE = 30.0  # a Llama's sensitivities. More kinds of matrix share that, and do not add to it
# A codebook has no zero, so it inflates the tiny weights that meet a model's few huge inputs. Only
# an imatrix or feedback protects those: in SmolLM2, 14 columns cause most of IQ3_S's divergence.
_UNPROTECTED = 3.0
_ERROR_AT_NO_BITS = 3.0  # squared and relative. Each bit takes off three quarters


def predicted_kld(output: Model, changes: Changes, errors: Mapping[str, float]) -> float:
    """A tensor that is not among the measured `errors` counts with the usual one for its bits."""
    predicted, usually = 0.0, sensitivities(output)
    matrices = (t for t in output.tensors.values() if len(t.shape) > 1 and t.type.name != "F32")
    scale = _WHOLE / max(sum(usually[each.name] for each in matrices), _WHOLE)
    for name, sensitivity in usually.items():
        tensor = output.tensors[name]
        for part in parts_of(output, tensor):
            if part.name in changes.bits:
                usual = min(_ERROR_AT_NO_BITS * 4 ** -changes.bits[part.name], 1.0)
                error = errors.get(part.name, usual)
                protected = changes.weighted or part.name in changes.fed_back
                if tensor.type.name in CODEBOOKS and not protected:
                    error *= _UNPROTECTED
                predicted += sensitivity * part.rows / tensor.rows * error
    return scale * predicted


def default_max_kld(output: Model, changes: Changes, errors: Mapping[str, float]) -> float:
    return _ANY_OUTPUT + _MARGIN * predicted_kld(output, changes, errors)
