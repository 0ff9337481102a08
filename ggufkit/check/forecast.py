"""The most KL divergence that an output may have by default.

It follows from the original and the output's types. It takes no account of the output's keys or of
its measured errors, so that neither a claim nor damage can raise it.
"""

from collections.abc import Mapping

from ggufkit.check.soundness import CODEBOOKS, usual_error
from ggufkit.container.model import Model
from ggufkit.container.tensors import parts_of
from ggufkit.container.types import TensorType
from ggufkit.llamacpp.floats import needs_float
from ggufkit.quant.prior import sensitivities

HIGHEST_MAX_KLD = 1.0  # beyond this the perplexity is about three times the original's
_ANY_OUTPUT = 0.01  # the least error can tip a router's choice, and an engine rounds its inputs too
_MARGIN = 3.0  # for models and texts that are more sensitive than usual
_WHOLE = 30.0  # a Llama's sensitivities. More kinds of matrix share that, and do not add to it
# A codebook has no zero, so it inflates the tiny weights that meet a model's few huge inputs. In
# SmolLM2 with no imatrix, 14 columns cause most of IQ3_S's divergence.
_CODEBOOK_FACTOR = 3.0


def default_max_kld(original: Model, types: Mapping[str, TensorType]) -> float:
    """`types` has the new type of each tensor that changed, by its unfused name."""
    predicted = whole = 0.0
    for name, sensitivity in sensitivities(original).items():
        tensor = original.tensors[name]
        if not needs_float(tensor, original, mixed=True):
            whole += sensitivity
        for part in parts_of(original, tensor):
            if kind := types.get(part.name):
                error = usual_error(kind) * (_CODEBOOK_FACTOR if kind.name in CODEBOOKS else 1)
                predicted += sensitivity * part.rows / tensor.rows * error
    return min(_ANY_OUTPUT + _MARGIN * predicted * _WHOLE / max(whole, _WHOLE), HIGHEST_MAX_KLD)
