"""DeepSeek's hyper-connections. The residual is several streams, [sequence, token, stream, value].

Each block's output is dealt to the streams, while they are also mixed among themselves. A block's
input is a weighted sum of them, by weights that were chosen one block earlier.
"""

from collections.abc import Callable

import numpy as np

from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Layer, rms_norm, sigmoid, softmax

_WEIGHTS = "stream weights"  # [sequence, token, stream], passed on to the next block
_MOST_ROUNDS = 1000  # real models take 20


def spread(layer: Layer, x: Floats) -> Floats:
    """The first block reads the first stream."""
    most = layer.step.weights.tensor("blk.0.hc_attn_fn.weight").width // x.shape[-1]
    count = layer.size("hyper_connection.count", most)
    layer.step.passed[_WEIGHTS] = weights = np.zeros((*x.shape[:2], count), np.float32)
    weights[..., 0] = 1
    return np.repeat(x[:, :, None], count, axis=2)


def gathered(layer: Layer, streams: Floats) -> Floats:
    return (layer.step.passed[_WEIGHTS][:, :, None] @ streams)[:, :, 0]


def connected(
    layer: Layer, name: str, streams: Floats, inner: Callable[[Layer, Floats], Floats]
) -> Floats:
    count, epsilon = streams.shape[2], layer.keys.number("hyper_connection.epsilon")
    wide = rms_norm(streams.reshape(*streams.shape[:2], -1), layer.epsilon)
    scales = np.repeat(layer.values(f"{name}_scale.weight"), [count, count, count * count])
    scores = layer.linear(f"{name}_fn", wide) * scales + layer.values(f"{name}_base.weight")
    reading, dealing, mixing = np.split(scores, [count, 2 * count], axis=-1)

    y = inner(layer, gathered(layer, streams))
    layer.step.passed[_WEIGHTS] = sigmoid(reading) + epsilon
    mixing = _balanced(layer, mixing.reshape(*streams.shape[:3], count), epsilon)
    mixed: Floats = mixing.swapaxes(2, 3) @ streams
    return mixed + 2 * sigmoid(dealing)[..., None] * y[:, :, None]


def _balanced(layer: Layer, scores: Floats, epsilon: float) -> Floats:
    """[..., from, to], with every row and column summing to about 1, by Sinkhorn's iteration."""
    shares = softmax(scores) + epsilon
    shares /= shares.sum(axis=-2, keepdims=True) + epsilon
    for _ in range(layer.size("hyper_connection.sinkhorn_iterations", _MOST_ROUNDS) - 1):
        for axis in (-1, -2):
            shares /= shares.sum(axis=axis, keepdims=True) + epsilon
    return shares
