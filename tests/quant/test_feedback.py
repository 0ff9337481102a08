import gguf
import numpy as np
import pytest

from ggufkit.check.bounds import calibrated_shares
from ggufkit.container.types import TYPES
from ggufkit.quant import codec
from ggufkit.quant.convert import convert_rows, stretch_of
from ggufkit.quant.fields import FIELDS
from ggufkit.quant.formats import GPTQ_TYPES
from ggufkit.quant.gptq import Hessian, _with_feedback, round_rows

WIDTH = 512
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((40, WIDTH), np.float32) * 0.02
each_type = pytest.mark.parametrize("kind", [TYPES[name] for name in FIELDS], ids=list(FIELDS))


def correlated(width=WIDTH):
    mixing = RANDOM.standard_normal((width, width)) / (1 + np.arange(width) / 40)
    mixing *= np.exp(RANDOM.standard_normal((width, 1)) / 3)
    return (mixing @ mixing.T + np.eye(width)).astype(np.float32)


COVARIANCE = correlated()


def cost(kind, blocks, covariance, weights=WEIGHTS):
    error = weights - codec.decode(kind, blocks).reshape(weights.shape)
    return ((error @ covariance) * error).sum()


def plain(kind, covariance, weights=WEIGHTS):
    return codec.encode(kind, weights, codec.Importance.of(covariance.diagonal()))


def test_every_type_of_2_to_6_bits_has_fields_that_cover_its_block_once():
    assert FIELDS.keys() == {kind.name for kind in GPTQ_TYPES}
    for name, fields in FIELDS.items():
        factors = [each for each in (fields.scale, fields.offset) if each]
        halves = [8 * each.times + np.arange(16) for each in factors if each.times is not None]
        bits = np.concatenate([fields.codes, *(each.bits for each in factors), *halves], axis=None)
        assert sorted(bits) == list(range(8 * TYPES[name].size)), name


def test_the_factors_multiply_back_to_the_covariance():
    feedback = Hessian.of(COVARIANCE)
    order = (32 * feedback.order[:, None] + np.arange(32)).ravel()
    again = feedback.lower.T @ (feedback.costs[:, None] * feedback.lower)
    assert np.allclose(again, COVARIANCE[order][:, order], atol=1e-3 * COVARIANCE.max())
    assert np.allclose(np.triu(feedback.lower), np.eye(WIDTH))


@each_type
def test_it_leaves_about_the_share_of_the_cost_that_the_factors_promise(kind):
    feedback = Hessian.of(COVARIANCE)
    own = cost(kind, round_rows(kind, WEIGHTS, feedback), COVARIANCE)
    share = own / cost(kind, plain(kind, COVARIANCE), COVARIANCE)
    assert feedback.remainder < 0.35
    assert share < feedback.remainder * (1.3 if kind.bits > 3 else 1.8)


@each_type
def test_where_inputs_are_independent_it_is_no_worse_than_an_imatrix(kind):
    covariance = np.diag(COVARIANCE.diagonal())
    own = cost(kind, round_rows(kind, WEIGHTS, Hessian.of(covariance)), covariance)
    stretched = WEIGHTS * stretch_of(kind, covariance.diagonal())
    assert own <= 1.005 * cost(kind, plain(kind, covariance, stretched), covariance)


@each_type
def test_zeros_stay_zeros_and_extreme_rows_stay_finite_and_alone(kind):
    weights = WEIGHTS[:19].copy()
    weights[0], weights[1], weights[2], weights[3, 7] = (
        0,
        weights[1] * 1e-30,
        weights[2] * 1e9,
        3e38,
    )
    feedback = Hessian.of(COVARIANCE)
    with np.errstate(all="ignore"):
        blocks = round_rows(kind, weights, feedback)
    values = codec.decode(kind, blocks).reshape(weights.shape)
    assert np.isfinite(values).all() and np.abs(values[0]).max() < 1e-5
    assert np.array_equal(blocks[4:16], round_rows(kind, WEIGHTS[:19], feedback)[4:16])


@pytest.mark.parametrize("width", [32, 96])
def test_a_row_may_end_within_a_panel(width):
    kind, covariance, weights = TYPES["IQ4_NL"], correlated(width), WEIGHTS[:, :width].copy()
    blocks = round_rows(kind, weights, Hessian.of(covariance))
    error = weights - gguf.dequantize(blocks, gguf.GGMLQuantizationType.IQ4_NL)
    rival = cost(kind, plain(kind, covariance, weights), covariance, weights)
    assert ((error @ covariance) * error).sum() < 0.85 * rival


def test_no_block_is_taken_further_than_the_gate_allows():
    kind, lighter = TYPES["IQ4_NL"], np.repeat(np.float32([1, 0.05]), WIDTH // 2)
    weights, covariance = WEIGHTS * lighter, COVARIANCE * np.outer(lighter, lighter)
    weights[::2] = WEIGHTS[::2]
    blocks = round_rows(kind, weights, Hessian.of(covariance))
    decoded = codec.decode(kind, blocks).reshape(weights.shape)
    assert calibrated_shares(weights, decoded, kind).max() <= 1
    unguarded = _with_feedback(kind, FIELDS[kind.name], weights, Hessian.of(covariance))
    assert not np.array_equal(blocks, unguarded)


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_XS", "IQ2_S"])
def test_the_coarsest_types_hardly_shrink_with_feedback_or_with_an_imatrix(name):
    def slope(blocks):
        return codec.decode(kind, blocks) @ WEIGHTS.ravel() / np.square(WEIGHTS).sum()

    kind, importance = TYPES[name], codec.Importance.of(COVARIANCE.diagonal())
    shrunk = 1 - slope(plain(kind, COVARIANCE))
    converted, _ = convert_rows(TYPES["F32"], WEIGHTS.view(np.uint8), kind, importance)
    for blocks in (converted, round_rows(kind, WEIGHTS, Hessian.of(COVARIANCE))):
        assert 0 < 1 - slope(blocks) < 0.7 * shrunk
