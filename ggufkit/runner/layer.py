"""What a block of a model is given: its weights and keys, and what it remembers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggufkit.container.metadata import Keys, Kind
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.weights import Weights


@dataclass(frozen=True)
class Step:
    """Some sequences of one length, on their way through the model."""

    weights: Weights
    tokens: Array  # [sequence, token]
    start: int = 0  # the position of the first token
    memory: dict[str, Array] | None = None  # kept between steps; None if there is no next step
    on_routing: Callable[[int, Array], None] = field(default=lambda layer, experts: None)
    on_input: Callable[[str, Floats, "Routed | None"], None] = field(default=lambda *seen: None)
    context: int = 0  # the length that the sequences may reach in later steps
    # An expert that fewer tokens pick is also given those that its router rates highest, with a
    # share of 0. They change no output, and let `on_input` see inputs for every expert.
    tokens_per_expert: int = 0
    # What a block leaves for later ones beside its output. Each is [sequence, token or pool, ...].
    passed: dict[str, Array] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return int(self.start + self.tokens.shape[1])

    @property
    def positions(self) -> Array:
        return np.arange(self.start, self.stop)


class Routed(NamedTuple):
    """Some tokens at one slab of a tensor: an expert's, or a head's."""

    expert: int
    shares: Floats | None  # by which an expert's output for each is multiplied


@dataclass(frozen=True)
class Layer:
    """Activations are [sequence, token, ...]. `number` is None before and after the blocks."""

    step: Step
    number: int | None = None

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
        return self.keys.integer("embedding_length") // self.own("attention.head_count")

    def own(self, key: str, default: int | None = None) -> int:
        """An integer key that may differ from layer to layer."""
        return self.keys.per_layer(key, (self.number or 0) + 1, default)[-1]

    def own_number(self, key: str, default: float | None = None) -> float:
        if self.is_array(key):
            return self.keys.numbers(key)[self.number or 0]
        return self.keys.number(key, default)

    def is_array(self, key: str) -> bool:
        value = self.keys.metadata.get(self.keys.prefix + key)
        return value is not None and value.kind is Kind.ARRAY

    def size(self, key: str, most: int, default: int | None = None) -> int:
        """An integer key that sizes an array, and so is checked before it can fill the memory."""
        if not 0 <= (value := self.keys.integer(key, default)) <= most:
            raise ValueError(f"{key} is {value:,}, and can be at most {most:,}")
        return value

    def has(self, name: str, part: str = "weight") -> bool:
        return self._named(f"{name}.{part}") in self.step.weights.tensors

    def linear(self, name: str, x: Floats, routed: Routed | None = None) -> Floats:
        self.step.on_input(f"{self._named(name)}.weight", x, routed)
        return self.step.weights.linear(self._named(name), x, routed.expert if routed else None)

    def linear_by_head(self, name: str, x: Floats) -> Floats:
        """Each head of [sequence, token, head, dimension] has its own rows of the tensor."""
        weights, name, heads = self.step.weights, self._named(name), x.shape[2]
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

    def values(self, name: str) -> Floats:
        return self.step.weights.vector(self._named(name))

    def norm(self, name: str, x: Floats) -> Floats:
        """RMS norm over the last axis. The weight may also cover the axis before it."""
        weight = self.values(f"{name}.weight").reshape(-1, x.shape[-1])
        return rms_norm(x, self.epsilon) * (weight if len(weight) > 1 else weight[0])

    def recall(self, name: str, initial: Array) -> Array:
        return (self.step.memory or {}).get(self._named(name), initial)

    def remember(self, name: str, value: Array) -> None:
        if self.step.memory is not None:
            self.step.memory[self._named(name)] = value

    def with_past(self, name: str, new: Array, keep: int | None = None, blank: float = 0) -> Array:
        """`new`, after all earlier tokens' values; or after the last `keep`, blank at the start."""
        initial = np.full((len(new), keep or 0, *new.shape[2:]), blank, new.dtype)
        past = self.recall(name, initial)
        whole = np.concatenate([past, new], axis=1) if past.size else new
        self.remember(name, whole if keep is None else whole[:, whole.shape[1] - keep :])
        return whole

    def _named(self, name: str) -> str:
        return name if self.number is None else f"blk.{self.number}.{name}"


def rms_norm(x: Floats, epsilon: float) -> Floats:
    squares = np.einsum("...i,...i->...", x, x)[..., None]
    return x / np.sqrt(squares / x.shape[-1] + epsilon)  # type: ignore[no-any-return]


def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))  # type: ignore[no-any-return]


def silu(x: Floats) -> Floats:
    return x / (1 + np.exp(-x))  # type: ignore[no-any-return]


def softmax(x: Floats) -> Floats:
    """Over the last axis, in place."""
    x -= x.max(axis=-1, keepdims=True)
    np.exp(x, out=x)
    x /= x.sum(axis=-1, keepdims=True)
    return x


def best(scores: Array, count: int) -> Array:
    """Along the last axis, the places of the highest, in order."""
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def among_best(scores: Array, count: int) -> Array:
    """The same, as a mask."""
    chosen = np.zeros(scores.shape, bool)
    np.put_along_axis(chosen, best(scores, count), True, axis=-1)
    return chosen


def split_heads(x: Floats, size: int) -> Floats:
    return x.reshape(*x.shape[:2], -1, size)


def causal_convolution(layer: Layer, name: str, x: Floats, dilation: int = 1) -> Floats:
    """Each channel by itself, over this token and earlier ones."""
    kernel = layer.values(f"{name}.weight").reshape(x.shape[-1], -1)
    padded = layer.with_past(name, x, keep=(kernel.shape[1] - 1) * dilation)
    y = np.zeros_like(x)
    for tap, column in enumerate(np.ascontiguousarray(kernel.T)):
        y += padded[:, tap * dilation :][:, : x.shape[1]] * column
    return y
