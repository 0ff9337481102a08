import numpy as np
import pytest

from ggufkit.calibrate.gptq import moments_of, regularized, spans_of
from ggufkit.container.types import TYPES
from ggufkit.quant import codec
from ggufkit.quant.gptq import Hessian, round_rows

WIDTH, KIND = 256, TYPES["IQ3_S"]


def weights_and_inputs(correlated, seed=0):
    """Return weights, the true covariance of their inputs, and a function that draws inputs."""
    random = np.random.default_rng(seed)
    mixing = np.diag(np.exp(random.standard_normal(WIDTH) / 2))
    if correlated:
        mixing = (
            random.standard_normal((WIDTH, WIDTH)) / (1 + np.arange(WIDTH)[:, None] / 20) @ mixing
        )

    def draw(count):
        return (random.standard_normal((count, WIDTH)) @ mixing).astype(np.float32)

    return random.standard_normal((256, WIDTH), np.float32), mixing.T @ mixing, draw


def cost(weights, blocks, truth):
    error = weights - codec.decode(KIND, blocks).reshape(weights.shape)
    return ((error @ truth) * error).sum()


def against_an_imatrix(samples, correlated, borrowing=False):
    weights, truth, draw = weights_and_inputs(correlated)
    x = draw(samples)
    layer = moments_of([(draw(8000), None)], WIDTH) if borrowing else None
    (hessian,) = map(
        Hessian.of, regularized(moments_of([(x, None)] if samples else [], WIDTH), layer)
    )
    rival = codec.encode(KIND, weights, codec.Importance.of(np.square(x).sum(axis=0)))
    return cost(weights, round_rows(KIND, weights, hessian), truth) / cost(weights, rival, truth)


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("samples", [0, 1, 4, 16, 64, 256, 1024, 8000])
def test_however_few_the_samples_it_is_no_worse_on_new_inputs_than_their_imatrix(
    samples, correlated
):
    assert against_an_imatrix(samples, correlated) < 1.01


def test_the_gain_grows_with_the_samples_and_an_idle_expert_borrows_its_layers():
    shares = [against_an_imatrix(samples, True) for samples in (64, 256, 1024, 8000)]
    assert shares == sorted(shares, reverse=True) and shares[-1] < 0.5
    assert against_an_imatrix(0, True, borrowing=True) < 0.8


def test_a_token_counts_as_the_square_of_its_router_weight():
    x = np.eye(32, dtype=np.float32)[:2]
    (products,), _, samples, _ = moments_of([(x, np.float32([0.3, 0.1]))], 32)
    assert products.diagonal()[:2] == pytest.approx([0.9, 0.1]) and 1 < samples < 1.3


@pytest.mark.parametrize("width", [32, 640, 4096, 4128, 8192, 14336, 29568])
def test_spans_are_whole_blocks_of_bounded_width(width):
    spans = spans_of(width)
    assert [span.start for span in spans] + [width] == [0] + [span.stop for span in spans]
    assert all(span.start % 256 == 0 and 0 < span.stop - span.start <= 4096 for span in spans)
