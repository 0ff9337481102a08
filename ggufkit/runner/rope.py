"""Rotary positions: pairs of a head's dimensions are turned, each pair at its own rate."""

import math
from dataclasses import dataclass

import numpy as np

from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer

DEFAULT_BASE = 10000.0
_YARN_TURNS = (32, 1)  # over the original context: faster pairs are kept, slower ones stretched


@dataclass(frozen=True)
class Rope:
    dims: int
    base: float
    stretch: float = 1.0  # of the context, beyond the original one
    yarn_context: int = 0  # the original context, if only the slow pairs are stretched
    magnitude: float = 1.0  # a factor for the turned values
    divisors: Floats | None = None  # of the rates, one for each pair
    neighbours: bool = False  # pairs are (0, 1), (2, 3)...; or else one from each half
    trailing: bool = False  # the last dimensions turn; or else the first

    def turn(self, x: Floats, positions: Array) -> Floats:
        """Of [sequence, token, head, dimension]."""
        if not 0 <= self.dims <= x.shape[-1]:
            raise ValueError(f"{self.dims:,} of a head's {x.shape[-1]} dimensions are to be turned")
        angles = (positions[:, None] * self._rates())[:, None]
        cos, sin = ((self.magnitude * each(angles)).astype(np.float32) for each in (np.cos, np.sin))
        start = x.shape[-1] - self.dims if self.trailing else 0
        middle, stop = start + self.dims // 2, start + self.dims
        first, second = (
            (slice(start, stop, 2), slice(start + 1, stop, 2))
            if self.neighbours
            else (slice(start, middle), slice(middle, stop))
        )
        y = x.copy()
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., first] * sin + x[..., second] * cos
        return y

    def _rates(self) -> Array:
        """Radians per position, for each pair."""
        pairs = np.arange(self.dims // 2)
        rates: Array = self.base ** (-2 * pairs / self.dims)
        if self.divisors is not None:
            rates = rates / self.divisors
        if not self.yarn_context:
            return rates / self.stretch
        low, high = (
            self.dims * math.log(self.yarn_context / (2 * math.pi * turns), self.base) / 2
            for turns in _YARN_TURNS
        )
        low, high = max(math.floor(low), 0), min(math.ceil(high), self.dims - 1)
        stretched = np.clip((pairs - low) / max(high - low, 1e-3), 0, 1)
        rates = rates * (1 - stretched + stretched / self.stretch)
        return rates


def rope_of(layer: Layer, *, neighbours: bool = False, stretched: bool = True) -> Rope:
    """As the keys describe it; but unless `stretched`, for the original context."""
    keys = layer.keys.under("rope")
    _require_one_position(layer)
    scaling = keys.text("scaling.type", "linear")
    if scaling not in ("none", "linear", "longrope", "yarn"):
        raise UnsupportedError(f"the reference runner lacks the rope scaling {scaling!r}")
    stretch = keys.number("scaling.factor", keys.number("scale_linear", 0.0)) or 1.0
    stretch = stretch if stretched and scaling != "none" else 1.0
    yarn = scaling == "yarn"
    return Rope(
        dims=keys.integer("dimension_count", layer.head_size),
        base=keys.number("freq_base", DEFAULT_BASE),
        stretch=stretch,
        yarn_context=_original_context(layer) if yarn else 0,
        magnitude=keys.number("scaling.attn_factor", 1.0) * (yarn_gain(stretch) if yarn else 1.0),
        divisors=_divisors(layer),
        neighbours=neighbours,
    )


def yarn_gain(stretch: float, slope: float = 0.1) -> float:
    """YaRN sharpens the attention of a stretched context, by this on both queries and keys."""
    return 1 + slope * math.log(max(stretch, 1.0))


def _require_one_position(layer: Layer) -> None:
    """Multi-axis rotation gives text the same position on three axes, and so is the plain kind."""
    keys = layer.keys.under("rope")
    fourth = keys.integers("dimension_sections", [])[3:]
    if any(fourth) or keys.text("section_order", "tyxz") != "tyxz":
        raise UnsupportedError("the reference runner lacks rotation on a fourth axis")


def _original_context(layer: Layer) -> int:
    key = "rope.scaling.original_context_length"
    return layer.keys.integer(key, 0) or layer.keys.integer("context_length")


def _divisors(layer: Layer) -> Floats | None:
    """LongRoPE has two sets. The length of the whole context chooses one, for all its tokens."""
    step, weights = layer.step, layer.step.weights
    if "rope_freqs.weight" in weights.tensors:
        return weights.vector("rope_freqs.weight")
    if "rope_factors_long.weight" not in weights.tensors:
        return None
    short, long = (weights.vector(f"rope_factors_{name}.weight") for name in ("short", "long"))
    is_long = np.array(max(step.context, step.stop) > _original_context(layer))
    if is_long != layer.recall("long context", is_long):
        raise UnsupportedError(
            "this model turns its keys differently in a context of over "
            f"{_original_context(layer):,} tokens",
            "Set the runner's `context` before the first step",
        )
    layer.remember("long context", is_long)
    return long if is_long else short
