import numpy as np
import pytest

from ggufkit.calibrate.compensation import Pair, Regression, cross_products, misses_of
from ggufkit.calibrate.gptq import moments_of

WIDTH, OUTPUTS = 64, 96


def fitted(z, miss):
    moments = moments_of([(z, None)], WIDTH)
    misses = misses_of([Pair(z, miss, None)], lambda pair: pair.error)
    return Regression.of(moments.covariances[0], moments.total).fit(cross_products(misses, [z]))


def problem(tokens, signal):
    """Return inputs, a miss of unit noise and a part that they predict, and its coefficients."""
    random = np.random.default_rng(tokens)
    z = random.standard_normal((tokens, WIDTH), np.float32)
    truth = random.standard_normal((OUTPUTS, WIDTH), np.float32) * signal / WIDTH**0.5
    return z, z @ truth.T + random.standard_normal((tokens, OUTPUTS), np.float32), truth


@pytest.mark.parametrize("signal", [0, 0.3, 3])
@pytest.mark.parametrize("tokens", [1, 2, 16, 64, 512, 8000])
def test_however_few_the_tokens_a_shift_does_no_harm_on_new_inputs(tokens, signal):
    z, miss, truth = problem(tokens, signal)
    left = np.square(truth - fitted(z, miss)).sum()
    assert left < np.square(truth).sum() + 0.01 * OUTPUTS  # which is 1% of the noise


def test_with_many_tokens_a_shift_cancels_what_the_inputs_predict():
    z, miss, truth = problem(8000, 0.5)
    assert np.square(truth - fitted(z, miss)).sum() < 0.1 * np.square(truth).sum()


def test_a_few_tokens_with_a_huge_miss_do_not_decide_the_fit():
    z, miss, truth = problem(8000, 0.5)
    z[::500], miss[::500] = z[0], 1000
    assert np.square(truth - fitted(z, miss)).sum() < 0.15 * np.square(truth).sum()
