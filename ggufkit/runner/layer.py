"""What an architecture's code works with: a batch of tokens, one block's keys, tensors and
cache, and the small functions that all blocks use. Activations are [sequence, token, ...]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggufkit.container.metadata import Keys, Kind
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.weights import Weights


class Routed(NamedTuple):
    """Says which slab of a tensor multiplies some tokens: an expert's, or a head's."""

    expert: int
    router_weights: Floats | None  # for each token, the factor on an expert's output


@dataclass(frozen=True)
class Step:
    """One forward pass over a batch of sequences that have the same length."""

    weights: Weights
    tokens: Array  # [sequence, token]
    start: int = 0  # the position of the first token
    # The KV cache and recurrent states, as in llama.cpp's "memory". None if no step follows.
    memory: dict[str, Array] | None = None
    # These are called with each block's choice of experts, and with each matrix's name and input.
    on_routing: Callable[[int, Array], None] = field(default=lambda block, experts: None)
    on_input: Callable[[str, Floats, Routed | None], None] = field(default=lambda *seen: None)
    context: int = 0  # the length that the sequences may reach in later steps
    # An expert that fewer tokens pick is also given those that its router rates highest, with a
    # weight of 0. They change no output, and let `on_input` see inputs for every expert.
    tokens_per_expert: int = 0
    # What a block passes to later ones beside the residual. Each is [sequence, token or pool, ...].
    passed: dict[str, Array] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return int(self.start + self.tokens.shape[1])

    @property
    def positions(self) -> Array:
        return np.arange(self.start, self.stop)


@dataclass(frozen=True)
class Layer:
    """One block's view of a step. Its tensors are named without the prefix `blk.N.`."""

    step: Step
    number: int = -1  # -1 for what comes before and after the blocks

    @property
    def keys(self) -> Keys:
        return self.step.weights.model.parameters

    @property
    def epsilon(self) -> float:
        return self.keys.number("attention.layer_norm_rms_epsilon")

    @property
    def head_size(self) -> int:
        if size := self.keys.integer("attention.key_length", 0):
            return size
        return self.keys.integer("embedding_length") // self.integer("attention.head_count")

    def integer(self, key: str, default: int | None = None) -> int:
        """Return this block's value of a key that holds one integer, or one for each block."""
        return self.keys.per_layer(key, self.number + 1, default)[-1]

    def is_array(self, key: str) -> bool:
        value = self.keys.metadata.get(self.keys.prefix + key)
        return value is not None and value.kind is Kind.ARRAY

    def bounded(self, key: str, most: int) -> int:
        """Return an integer key, checked first so that a wrong one cannot exhaust the machine."""
        if not 0 <= (value := self.keys.integer(key)) <= most:
            raise ValueError(f"{key} is {value:,}, and can be at most {most:,}")
        return value

    def has(self, name: str, part: str = "weight") -> bool:
        return self._full_name(f"{name}.{part}") in self.step.weights.tensors

    def vector(self, name: str) -> Floats:
        return self.step.weights.vector(self._full_name(name))

    def linear(self, name: str, x: Floats, routed: Routed | None = None) -> Floats:
        self.step.on_input(f"{self._full_name(name)}.weight", x, routed)
        return self.step.weights.linear(self._full_name(name), x, routed.expert if routed else None)

    def linear_by_head(self, name: str, x: Floats) -> Floats:
        """Multiply each head of [sequence, token, head, dimension] by its own rows of a tensor."""
        weights, name, heads = self.step.weights, self._full_name(name), x.shape[2]
        tensor = weights.tensor(f"{name}.weight")
        slabs = tensor.rows // tensor.shape[1]
        if slabs not in (1, heads) or tensor.rows % heads:
            raise ValueError(f"{tensor.name} is not made for {heads} heads")
        parts = []
        for head in range(heads):
            own = np.ascontiguousarray(x[:, :, head])
            self.step.on_input(tensor.name, own, Routed(head, None) if slabs > 1 else None)
            parts.append(weights.linear(name, own, head, tensor.rows // heads))
        return np.stack(parts, axis=2)

    def norm(self, name: str, x: Floats) -> Floats:
        """Apply an RMS norm over the last axis. Its weight may also cover the axis before that."""
        weight = self.vector(f"{name}.weight").reshape(-1, x.shape[-1])
        return rms_norm(x, self.epsilon) * (weight if len(weight) > 1 else weight[0])

    def cached(self, name: str, initial: Array) -> Array:
        """Return what this block cached in the step before, or `initial` in the first step."""
        return (self.step.memory or {}).get(self._full_name(name), initial)

    def cache(self, name: str, value: Array) -> None:
        if self.step.memory is not None:
            self.step.memory[self._full_name(name)] = value

    def with_past(self, name: str, new: Array, keep: int | None = None, blank: float = 0) -> Array:
        """Append this step's values to the cached ones of earlier tokens, and return them all.
        With `keep`, just that many earlier tokens are cached, and they start out as `blank`."""
        initial = np.full((len(new), keep or 0, *new.shape[2:]), blank, new.dtype)
        past = self.cached(name, initial)
        whole = np.concatenate([past, new], axis=1) if past.size else new
        self.cache(name, whole if keep is None else whole[:, whole.shape[1] - keep :])
        return whole

    def convolve(self, name: str, x: Floats, dilation: int = 1) -> Floats:
        """Apply a causal depthwise convolution: each channel by itself, over earlier tokens."""
        kernel = self.vector(f"{name}.weight").reshape(x.shape[-1], -1)
        padded = self.with_past(name, x, keep=(kernel.shape[1] - 1) * dilation)
        y = np.zeros_like(x)
        for tap, column in enumerate(np.ascontiguousarray(kernel.T)):
            y += padded[:, tap * dilation :][:, : x.shape[1]] * column
        return y

    def _full_name(self, name: str) -> str:
        return name if self.number < 0 else f"blk.{self.number}.{name}"


def rms_norm(x: Floats, epsilon: float) -> Floats:
    squares = np.einsum("...i,...i->...", x, x)[..., None]
    return x / np.sqrt(squares / x.shape[-1] + epsilon)  # type: ignore[no-any-return]


def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))  # type: ignore[no-any-return]


def silu(x: Floats) -> Floats:
    return x / (1 + np.exp(-x))  # type: ignore[no-any-return]


def softmax(x: Floats) -> Floats:
    """Take the softmax over the last axis, in place."""
    x -= x.max(axis=-1, keepdims=True)
    np.exp(x, out=x)
    x /= x.sum(axis=-1, keepdims=True)
    return x


def top_k(scores: Array, k: int) -> Array:
    """Return the indices of the `k` highest scores along the last axis, highest first."""
    return np.argsort(-scores, axis=-1, kind="stable")[..., :k]


def top_k_mask(scores: Array, k: int) -> Array:
    chosen = np.zeros(scores.shape, bool)
    np.put_along_axis(chosen, top_k(scores, k), True, axis=-1)
    return chosen


def split_heads(x: Floats, size: int) -> Floats:
    return x.reshape(*x.shape[:2], -1, size)


def flatten(x: Floats) -> Floats:
    """Lay each token's heads or streams end to end, giving [sequence, token, value]."""
    return x.reshape(*x.shape[:2], -1)
