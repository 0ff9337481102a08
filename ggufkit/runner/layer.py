"""The interface that architecture code is written against: `Step` is a forward pass, and `Layer`
gives one block its metadata, tensors and cache. Activations are [sequence, token, ...].
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggufkit.container.metadata import Keys, Kind
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.weights import Weights

# What passes from one block to the next. "x" is the residual stream, as [sequence, token, ...].
State = dict[str, Array]


class Picks(NamedTuple):
    """The tokens of a batch that a router sent to one expert."""

    tokens: Array  # their indices
    weights: Floats  # the factor on each one's output
    totals: Floats  # the sum of each one's factors, over all its experts


class Routed(NamedTuple):
    """Selects one expert's matrix in a 3D tensor. For per-head matrices, `expert` is the head."""

    expert: int
    picks: Picks | None = None  # Only `on_input` uses it.


@dataclass(frozen=True)
class Step:
    """One forward pass over a batch of sequences that have the same length."""

    weights: Weights
    tokens: Array  # [sequence, token]
    start: int = 0  # the position of the first token
    # The KV cache and recurrent states, like llama.cpp's "memory". None turns caching off.
    memory: dict[str, Array] | None = None
    # Called with each block's number and its [token, k] picked experts.
    on_routing: Callable[[int, Array], None] = field(default=lambda block, experts: None)
    # Called with each matrix's name and input, before they are multiplied.
    on_input: Callable[[str, Floats, Routed | None], None] = field(default=lambda *seen: None)
    # Called with the residual stream before a sublayer that adds its output straight to it, and
    # with the factor by which that output is multiplied.
    on_residual: Callable[[Floats, float], None] = field(default=lambda stream, factor: None)
    # Called with the name of a costly part of a block, and the function that computes its result.
    # A caller that runs one block several times may return the result of an earlier run.
    reuse: Callable[[str, Callable[[], Floats]], Floats] = field(default=lambda name, part: part())
    context: int = 0  # the length that the sequences may reach, by which LongRoPE scales
    # An expert that fewer tokens pick is also given the tokens that the router scores highest for
    # it, at weight 0. That changes no output, but lets `verify` see inputs for every expert.
    tokens_per_expert: int = 0
    # Arrays other than the residual that a block leaves for later blocks, each [sequence, ...].
    passed: dict[str, Array] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return int(self.start + self.tokens.shape[1])

    @property
    def positions(self) -> Array:
        return np.arange(self.start, self.stop)


@dataclass(frozen=True)
class Layer:
    """One block's access to the model during a `Step`. Tensor names omit the prefix `blk.N.`, and
    metadata keys omit the architecture's prefix."""

    step: Step
    number: int = -1  # -1 for what comes before and after the blocks

    @property
    def keys(self) -> Keys:
        """The GGUF metadata under the architecture's name."""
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

    def bounded_integer(self, key: str, maximum: int) -> int:
        """Read an integer key that sizes an array or a loop, and refuse a value over `maximum`, so
        that a corrupt file cannot exhaust memory or time."""
        if not 0 <= (value := self.keys.integer(key)) <= maximum:
            raise ValueError(f"{key} is {value:,}, and can be at most {maximum:,}")
        return value

    def has(self, name: str, part: str = "weight") -> bool:
        return self._full_name(f"{name}.{part}") in self.step.weights.tensors

    def vector(self, name: str) -> Floats:
        return self.step.weights.vector(self._full_name(name))

    def linear(self, name: str, x: Floats, routed: Routed | None = None) -> Floats:
        self.step.on_input(f"{self._full_name(name)}.weight", x, routed)
        return self.step.weights.linear(self._full_name(name), x, routed.expert if routed else None)

    def linear_by_head(self, name: str, x: Floats) -> Floats:
        """Multiply each head of [sequence, token, head, dimension] by its part of a matrix."""
        weights, name, heads = self.step.weights, self._full_name(name), x.shape[2]
        tensor = weights.tensor(f"{name}.weight")
        slabs = tensor.rows // tensor.shape[1]  # 1 for a 2D matrix, or else one for each head
        if slabs not in (1, heads) or tensor.rows % heads:
            raise ValueError(f"{tensor.name} is not made for {heads} heads")
        parts = []
        for head in range(heads):
            x_head = np.ascontiguousarray(x[:, :, head])
            self.step.on_input(tensor.name, x_head, Routed(head % slabs))
            parts.append(weights.linear(name, x_head, head, tensor.rows // heads))
        return np.stack(parts, axis=2)

    def norm(self, name: str, x: Floats) -> Floats:
        """Apply RMSNorm over the last axis. The weight may have a row for each head, or for each
        of several parallel residual streams."""
        weight = self.vector(f"{name}.weight").reshape(-1, x.shape[-1])
        return rms_norm(x, self.epsilon) * (weight if len(weight) > 1 else weight[0])

    def pre_norm(self, name: str, residual: Floats, factor: float = 1.0) -> Floats:
        """Normalise the residual stream for a sublayer whose output, times `factor`, joins it."""
        self.step.on_residual(residual, factor)
        return self.norm(name, residual)

    def cached(self, name: str, initial: Array) -> Array:
        """Return what this block cached in the step before, or `initial` in the first step."""
        return (self.step.memory or {}).get(self._full_name(name), initial)

    def cache(self, name: str, value: Array) -> None:
        if self.step.memory is not None:
            self.step.memory[self._full_name(name)] = value

    def with_past(self, name: str, new: Array, keep: int | None = None, blank: float = 0) -> Array:
        """Append this step's values to those cached for earlier tokens, and return them all.

        By default the cache grows like a KV cache. With `keep`, it holds only the last `keep`
        tokens, and is initially filled with `blank`."""
        initial = np.full((len(new), keep or 0, *new.shape[2:]), blank, new.dtype)
        past = self.cached(name, initial)
        whole = np.concatenate([past, new], axis=1) if past.size else new
        self.cache(name, whole if keep is None else whole[:, whole.shape[1] - keep :])
        return whole

    def convolve(self, name: str, x: Floats, dilation: int = 1) -> Floats:
        """Apply a causal depthwise convolution along the token axis."""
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
    y = np.negative(x)  # One buffer serves all steps, which keeps them in the processor's cache.
    np.exp(y, out=y)
    y += 1
    return np.divide(x, y, out=y)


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
    """Concatenate each token's heads or streams, giving [sequence, token, value]."""
    return x.reshape(*x.shape[:2], -1)
