"""How a feed-forward network joins its two projections: a gate, and the values that it lets by."""

import math
from collections.abc import Callable

import numpy as np

from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import sigmoid, silu

Activation = Callable[[Floats, Floats], Floats]


def swiglu(gate: Floats, up: Floats) -> Floats:
    return silu(gate) * up


def geglu(gate: Floats, up: Floats) -> Floats:
    """GELU in its usual form with tanh."""
    inner = math.sqrt(2 / math.pi) * gate * (1 + 0.044715 * gate * gate)
    return 0.5 * gate * (1 + np.tanh(inner)) * up  # type: ignore[no-any-return]


def shifted_swiglu(gate: Floats, up: Floats) -> Floats:
    """gpt-oss's. The slope of 1.702 makes the sigmoid a stand-in for GELU."""
    return gate * sigmoid(1.702 * gate) * (up + 1)


def clamped(activation: Activation, limit: float) -> Activation:
    """The gate is limited from above, and the values on both sides. A limit of 0 is none."""
    if limit <= 0:
        return activation
    return lambda gate, up: activation(np.minimum(gate, limit), np.clip(up, -limit, limit))
