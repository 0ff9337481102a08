"""How far two models' predictions are apart, in the measures of llama-perplexity."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggufkit.job import ordered_map
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats

_LOGITS_AT_ONCE = 1 << 17  # so that all the passes over them stay in the processor's cache


@dataclass(frozen=True)
class Divergence:
    """An output against its original. docs/gates.md lists the measures."""

    identical: bool
    measures: dict[str, Any] = field(default_factory=dict)


def score(old: Floats, new: Floats, targets: Array, threads: int) -> Array:
    """From [token, vocabulary] logits: for each token the KL divergence, whether the first
    choices agree, and each model's loss."""
    step = max(_LOGITS_AT_ONCE // old.shape[1], 1)
    parts = (slice(at, at + step) for at in range(0, len(targets), step))
    found = ordered_map(lambda part: _score(old[part], new[part], targets[part]), parts, threads)
    return np.concatenate(list(found), axis=1)


@np.errstate(all="ignore")  # NaN in a damaged model should reach the measures
def _score(old: Floats, new: Floats, targets: Array) -> Array:
    tokens = np.arange(len(targets))
    old_best, new_best = old.argmax(axis=1), new.argmax(axis=1)
    old, new = old - old[tokens, old_best, None], new - new[tokens, new_best, None]
    odds = np.exp(old)
    old_sum, new_sum = (each.sum(axis=1).astype(np.float64) for each in (odds, np.exp(new)))
    kld = np.einsum("tv,tv->t", odds, old - new) / old_sum + np.log(new_sum / old_sum)
    losses = np.log(old_sum) - old[tokens, targets], np.log(new_sum) - new[tokens, targets]
    return np.stack([kld, old_best == new_best, *losses])


@np.errstate(all="ignore")
def summarize(scores: Array) -> dict[str, Any]:
    kld, agreement, old_loss, new_loss = scores
    return {
        "tokens": len(kld),
        "mean_kld": float(kld.mean()),
        "kld_error": float(kld.std() / np.sqrt(len(kld) - 1)),
        "p99_kld": float(np.percentile(kld, 99)),
        "top1_agreement": float(agreement.mean()),
        "original_perplexity": float(np.exp(old_loss.mean())),
        "perplexity": float(np.exp(new_loss.mean())),
        "perplexity_ratio": float(np.exp(new_loss.mean() - old_loss.mean())),
    }
