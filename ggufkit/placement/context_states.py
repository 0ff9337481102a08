"""How many numbers a recurrent block carries from one token to the next, for one sequence.

Each kind has a short history of its inputs, and most have a matrix for each head as well.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ggufkit.container.keys import Keys


@dataclass(frozen=True)
class Widths:
    hidden: int
    heads: int
    kv_heads: int  # the most in any block
    key: int  # of one head
    value: int


def _history(keys: Keys, usual_kernel: int = 1) -> int:
    return (keys.integer("ssm.conv_kernel", 0) or usual_kernel) - 1


def _mamba(keys: Keys, _: Widths) -> int:
    """Delta nets have the same keys."""
    inner, state = keys.integer("ssm.inner_size", 0), keys.integer("ssm.state_size", 0)
    channels = inner + 2 * keys.integer("ssm.group_count", 0) * state
    return _history(keys) * channels + inner * state


def _rwkv(keys: Keys, widths: Widths) -> int:
    return widths.hidden * (keys.integer("token_shift_count", 2) + keys.integer("wkv.head_size"))


def _kda(keys: Keys, widths: Widths) -> int:
    """Queries, keys and values are each convolved."""
    head = keys.integer("kda.head_dim")
    return widths.heads * head * (3 * _history(keys, 4) + head)


def _short_convolution(keys: Keys, widths: Widths) -> int:
    return (keys.integer("shortconv.l_cache") - 1) * widths.hidden


def _four_convolutions(keys: Keys, widths: Widths) -> int:
    """Of keys, of values, and of what attention and the feed-forward part give."""
    channels = 2 * (widths.kv_heads * widths.key + widths.hidden)
    return (keys.integer("shortconv.l_cache", 1) - 1) * channels


def _lightning(_: Keys, widths: Widths) -> int:
    return widths.heads * widths.key**2


def _convolved_attention(keys: Keys, widths: Widths) -> int:
    """Queries and keys are convolved twice, and half of the values come a token late."""
    channels = (widths.heads + widths.kv_heads) * widths.key
    return 2 * _history(keys) * channels + widths.kv_heads * widths.value // 2


_Size = Callable[[Keys, Widths], int]
_BY_ARCHITECTURE: dict[str, _Size] = {
    "inkling2": _four_convolutions,
    "inkling2_loop": _four_convolutions,
    "minimax-01": _lightning,
    "zaya1": _convolved_attention,
}
_BY_KEY: dict[str, _Size] = {
    "wkv.head_size": _rwkv,
    "shortconv.l_cache": _short_convolution,
    "kda.head_dim": _kda,
}


def state_size(architecture: str, keys: Keys, widths: Widths) -> int:
    """0 if the keys describe no state."""
    described = (size for key, size in _BY_KEY.items() if keys.integer(key, 0))
    return (_BY_ARCHITECTURE.get(architecture) or next(described, _mamba))(keys, widths)


def table_history(keys: Keys, widths: Widths) -> int:
    """What a block that reads the n-gram table keeps besides: the input of a convolution over all
    residual streams, whose taps are one n-gram apart."""
    tokens = max(keys.integer("ple.conv_kernel", 0) - 1, 0) * keys.integer("ple.ngram_size", 0)
    return tokens * keys.integer("hyper_connection.count", 0) * widths.hidden
