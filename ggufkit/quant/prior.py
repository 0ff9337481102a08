"""Estimating each matrix's sensitivity from its name, for use when none was measured.

A sensitivity is the KL divergence that one unit of relative squared error in a matrix causes. The
figures here were measured on SmolLM2-135M with `profile --calibrate`, and smoothed.
"""

import math
import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.model import Structure
from ggufkit.container.tensors import TABLE, block_of
from ggufkit.container.types import TensorType
from ggufkit.llamacpp.kinds import has_unknown_tensor_names, kind_of
from ggufkit.quant.formats import TYPICAL_ERRORS
from ggufkit.quant.policy import OUTPUT, TOKENS

# A prediction caps each column's importance at this many times the median. A column above that
# usually serves an attention sink, and would hide the effect of the error on all other tokens.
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
_OF_ALL_MATRICES = 29.4  # the sum of all of SmolLM2's sensitivities
_MIN_SHARE = 0.01  # a measured sensitivity is at least this fraction of its estimate
_OF_OUTPUT, _OF_EMBEDDINGS = 6.5, 1.0  # the sensitivities of the output matrix and of embeddings
# KL divergence for each unit of variance in the logits' noise. With it, the estimate for SmolLM2's
# output matrix is the sensitivity that was measured.
_PER_LOGIT_NOISE = 0.17
# Factors by relative depth, from the first layer (0) to the last (1), to be interpolated.
# Feed-forward blocks matter most at both ends, and attention matters more in early layers.
_FEED_FORWARD = {0.0: 3.0, 0.04: 1.0, 0.96: 1.0, 1.0: 4.0}
_ATTENTION = {0.0: 1.4, 1.0: 0.6}


def applies_to(model: Structure) -> bool:
    """Tell whether a KL divergence can be predicted, which takes logits for the next token."""
    has_logits = kind_of(model) not in ("adapter", "projector", "embedder", "reranker")
    return has_logits and not has_unknown_tensor_names(model)


def sensitivities(model: Structure) -> dict[str, float]:
    """Estimate every tensor's sensitivity from its name and depth. A layer's experts count as one
    dense feed-forward block: a token uses only a few, but with the same relative error."""
    layers, found = max(len(set(map(block_of, model.tensors)) - {None}), 1), {}
    for name in model.tensors:
        if name in (TOKENS, TABLE):
            found[name] = _OF_EMBEDDINGS
        elif (block := block_of(name)) is None:
            found[name] = _OF_OUTPUT
        else:
            total = next(each for role, each in _IN_BLOCKS.items() if re.search(role, name))
            curve = _FEED_FORWARD if "ffn" in name else _ATTENTION
            factor = np.interp(block / max(layers - 1, 1), [*curve], [*curve.values()])
            found[name] = total / layers * float(factor)
    if TOKENS in found and OUTPUT not in found:
        found[TOKENS] = max(_OF_EMBEDDINGS + _OF_OUTPUT, _tied_floor(model, found))
    return found


def _tied_floor(model: Structure, found: Mapping[str, float]) -> float:
    """Return the sensitivity at which a budget gives tied embeddings as many bits as the other
    matrices. Without this minimum, a budget would save mostly on the embeddings where they are a
    large part of the model."""
    matrices = [t for t in model.tensors.values() if block_of(t.name) is not None and t.shape[1:]]
    weights = sum(math.prod(tensor.shape) for tensor in matrices)
    share = math.prod(model.tensors[TOKENS].shape) / max(weights, 1)
    return share * sum(found[tensor.name] for tensor in matrices)


def estimate_output_sensitivity(
    mean_square: float, gains: NDArray[np.float32], logit_scale: float
) -> float:
    """Estimate the output matrix's sensitivity from its weights and the final norm's gains.

    The matrix's error reaches the logits in proportion to the squared norm of its input. RMS
    normalization fixes that norm before the gains are applied, and this estimate assumes that it is
    concentrated in the channels with large gains. That is true of GPT-2, whose output matrix is
    many times as sensitive as most.
    """
    squares = np.square(gains, dtype=np.float64)
    if not 0 < squares.sum() < math.inf:
        return 0.0
    energy = len(gains) * float(squares @ squares / squares.sum())
    # Some architectures multiply by the scale and others divide, but all shrink the logits.
    shrinking = min(logit_scale, 1 / logit_scale) if logit_scale > 0 else 1.0
    return _PER_LOGIT_NOISE * mean_square * energy * shrinking**2


def loss_of_types(model: Structure, kinds: Mapping[str, TensorType]) -> float:
    """Estimate the KL divergence from giving the named tensors these types, using only headers. The
    sensitivities are scaled to sum to at most SmolLM2's total: a layer with more matrices divides
    its sensitivity among them, and is not more sensitive as a whole."""
    found = sensitivities(model)
    total = sum(found[name] for name, tensor in model.tensors.items() if tensor.shape[1:])
    loss = sum(found[name] * TYPICAL_ERRORS[kind.name] for name, kind in kinds.items())
    return loss * _OF_ALL_MATRICES / max(total, _OF_ALL_MATRICES)


def with_measurements(
    estimated: Mapping[str, float], measured: Mapping[str, float]
) -> dict[str, float]:
    """Replace estimated sensitivities by measured ones, and scale the remaining estimates to match.
    A matrix that had no effect on a short text may matter on another, so each keeps at least 1% of
    its scaled estimate."""
    total = sum(measured.values())
    scale = total / sum(estimated[name] for name in measured) if total else 1.0
    return {
        name: max(measured.get(name, scale * each), _MIN_SHARE * scale * each)
        for name, each in estimated.items()
    }
