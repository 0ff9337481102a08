"""Estimating each matrix's sensitivity from its name, for when none was measured.

A sensitivity is the KL divergence that one unit of relative squared error in a matrix causes. The
figures here are SmolLM2-135M's, from `profile --calibrate` and smoothed.
"""

import math
import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.model import Structure
from ggufkit.container.tensors import TABLE, block_of
from ggufkit.container.types import TensorType
from ggufkit.llamacpp.architectures import architecture_of
from ggufkit.llamacpp.kinds import has_unknown_tensor_names, is_adapter
from ggufkit.quant.formats import TYPICAL_ERRORS
from ggufkit.quant.policy import OUTPUT, TOKENS

# A prediction caps each column's importance at this many times the median. One that is larger still
# usually serves an attention sink, and would hide what the error does to all other tokens.
MAX_IMPORTANCE = 100.0
# The sensitivity of a kind of matrix, summed over all layers. The first match counts.
_IN_BLOCKS = {
    r"ffn_gate_up": 6.7,
    r"ffn_gate": 2.8,
    r"ffn_up": 3.9,
    r"ffn_down": 4.0,
    r"qkv|ssm_in|kv_[ab]": 7.1,
    r"attn_[qk]": 0.85,
    r"attn_v": 5.4,
    r"": 2.1,
}
_OF_ALL_MATRICES = 29.4  # SmolLM2's sum
_LEAST_SHARE = 0.01  # of its estimate, that a measured sensitivity keeps
_AS_OUTPUT, _LOOKED_UP = 6.5, 1.0  # of the matrix that gives the logits, and of embeddings
# KL divergence for each unit of variance in the logits' noise. With it, the estimate for SmolLM2's
# output matrix is the sensitivity that was measured.
_PER_LOGIT_NOISE = 0.17
# Factors by depth. Feed-forward blocks matter most at both ends, and attention the earlier it is.
_FEED_FORWARD = {0.0: 3.0, 0.04: 1.0, 0.96: 1.0, 1.0: 4.0}
_ATTENTION = {0.0: 1.4, 1.0: 0.6}


def applies_to(model: Structure) -> bool:
    """Tell whether a KL divergence can be predicted: an adapter or a projector has no logits."""
    is_projector = architecture_of(model).role == "projector"
    return not (is_adapter(model) or is_projector or has_unknown_tensor_names(model))


def sensitivities(model: Structure) -> dict[str, float]:
    """Estimate every tensor's sensitivity from its name and depth. A layer's experts count as one
    feed-forward block: a token meets only a few of them, but its output is as far off as they are.
    """
    layers, found = max(len(set(map(block_of, model.tensors)) - {None}), 1), {}
    for name in model.tensors:
        if name in (TOKENS, TABLE):
            found[name] = _LOOKED_UP
        elif (block := block_of(name)) is None:
            found[name] = _AS_OUTPUT
        else:
            whole = next(each for role, each in _IN_BLOCKS.items() if re.search(role, name))
            curve = _FEED_FORWARD if "ffn" in name else _ATTENTION
            factor = np.interp(block / max(layers - 1, 1), [*curve], [*curve.values()])
            found[name] = whole / layers * float(factor)
    if TOKENS in found and OUTPUT not in found:
        found[TOKENS] = max(_LOOKED_UP + _AS_OUTPUT, _tied_floor(model, found))
    return found


def _tied_floor(model: Structure, found: Mapping[str, float]) -> float:
    """Return the sensitivity at which tied embeddings get as many bits as the blocks' matrices.
    Where they are a large part of a model, a budget would otherwise do its saving there."""
    matrices = [t for t in model.tensors.values() if block_of(t.name) is not None and t.shape[1:]]
    weights = sum(math.prod(tensor.shape) for tensor in matrices)
    share = math.prod(model.tensors[TOKENS].shape) / max(weights, 1)
    return share * sum(found[tensor.name] for tensor in matrices)


def estimate_output_sensitivity(
    mean_square: float, gains: NDArray[np.float32], logit_scale: float
) -> float:
    """Estimate the output matrix's sensitivity from its weights' size and the last norm's gains.

    Its error reaches the logits in proportion to the energy of its input. The norm fixes that
    energy before the gains, and this takes it to lie where the gains are large. It does in GPT-2,
    whose output matrix is many times as sensitive as usual.
    """
    squares = np.square(gains, dtype=np.float64)
    if not 0 < squares.sum() < math.inf:
        return 0.0
    energy = len(gains) * float(squares @ squares / squares.sum())
    # Some architectures multiply by the scale and others divide, but all shrink the logits.
    shrinking = min(logit_scale, 1 / logit_scale) if logit_scale > 0 else 1.0
    return _PER_LOGIT_NOISE * mean_square * energy * shrinking**2


def loss_of_types(model: Structure, kinds: Mapping[str, TensorType]) -> float:
    """Guess the KL divergence of giving these tensors these types, from headers alone. The sum
    of sensitivities is capped at SmolLM2's, since more matrices in a block only share the block's.
    """
    found = sensitivities(model)
    whole = sum(found[name] for name, tensor in model.tensors.items() if tensor.shape[1:])
    loss = sum(found[name] * TYPICAL_ERRORS[kind.name] for name, kind in kinds.items())
    return loss * _OF_ALL_MATRICES / max(whole, _OF_ALL_MATRICES)


def with_measurements(
    usual: Mapping[str, float], measured: Mapping[str, float]
) -> dict[str, float]:
    """Replace estimated sensitivities by measured ones, and scale the others to match. A matrix
    that did nothing on a short text may matter on another, so it keeps a little of its estimate."""
    whole = sum(measured.values())
    scale = whole / sum(usual[name] for name in measured) if whole else 1.0
    return {
        name: max(measured.get(name, scale * each), _LEAST_SHARE * scale * each)
        for name, each in usual.items()
    }
