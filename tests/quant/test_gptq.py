import gguf
import numpy as np
import pytest

from ggufkit.check.block_stats import calibrated_shares
from ggufkit.container.types import TYPES
from ggufkit.quant import codec, gptq
from ggufkit.quant.codec import convert_rows, shrinkage_correction
from ggufkit.quant.formats import GPTQ_TYPES, row_of
from ggufkit.quant.gptq import Hessian, round_rows, round_unchecked

WIDTH = 512
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((40, WIDTH), np.float32) * 0.02
each_type = pytest.mark.parametrize("kind", GPTQ_TYPES, ids=lambda kind: kind.name)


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


@each_type
def test_the_bit_layout_covers_its_block_once(kind):
    layout = codec.kernels_of(kind.name).layout
    factors = [each for each in (layout.scale, layout.offset) if each]
    halves = [8 * each.f16_at + np.arange(16) for each in factors if each.f16_at is not None]
    bits = np.concatenate([layout.codes, *(each.bits for each in factors), *halves], axis=None)
    assert sorted(bits) == list(range(8 * kind.size))


def test_the_factors_multiply_back_to_the_covariance():
    hessian = Hessian.of(COVARIANCE)
    order = (32 * hessian.order[:, None] + np.arange(32)).ravel()
    again = hessian.lower.T @ (hessian.costs[:, None] * hessian.lower)
    assert np.allclose(again, COVARIANCE[order][:, order], atol=1e-3 * COVARIANCE.max())
    assert np.allclose(np.triu(hessian.lower), np.eye(WIDTH))


@each_type
def test_it_leaves_about_the_share_of_the_cost_that_the_factors_promise(kind):
    hessian = Hessian.of(COVARIANCE)
    own = cost(kind, round_rows(kind, WEIGHTS, hessian), COVARIANCE)
    share = own / cost(kind, plain(kind, COVARIANCE), COVARIANCE)
    assert hessian.remainder < 0.35
    assert share < hessian.remainder * (1.3 if kind.bits > 3 else 1.8)


@each_type
def test_where_inputs_are_independent_it_is_no_worse_than_an_imatrix(kind):
    covariance = np.diag(COVARIANCE.diagonal())
    own = cost(kind, round_rows(kind, WEIGHTS, Hessian.of(covariance)), covariance)
    corrected = WEIGHTS * shrinkage_correction(kind, covariance.diagonal())
    assert own <= 1.005 * cost(kind, plain(kind, covariance, corrected), covariance)


@each_type
def test_zeros_stay_zeros_and_extreme_rows_stay_finite_and_alone(kind):
    weights = WEIGHTS[:19].copy()
    weights[0], weights[1], weights[2], weights[3, 7] = (
        0,
        weights[1] * 1e-30,
        weights[2] * 1e9,
        3e38,
    )
    hessian = Hessian.of(COVARIANCE)
    with np.errstate(all="ignore"):
        blocks = round_rows(kind, weights, hessian)
    values = codec.decode(kind, blocks).reshape(weights.shape)
    assert np.isfinite(values).all() and np.abs(values[0]).max() < 1e-5
    assert np.array_equal(blocks[4:16], round_rows(kind, WEIGHTS[:19], hessian)[4:16])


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
    unguarded = round_unchecked(kind, weights, Hessian.of(covariance))
    assert not np.array_equal(blocks, unguarded)


@each_type
def test_columns_that_dominate_a_block_do_not_get_the_others_clipped(kind):
    """An attention sink's columns outweigh all others, and a small scale fits them best."""
    weights = np.random.default_rng(1).standard_normal((256, WIDTH), np.float32) * 0.02
    variances = np.ones(WIDTH, np.float32)
    variances[[141, 152]] = 1e7
    blocks = round_rows(kind, weights, Hessian.of(np.diag(variances)))
    decoded = codec.decode(kind, blocks).reshape(weights.shape)
    assert calibrated_shares(weights, decoded, kind).max() <= 1


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_XS", "IQ2_S"])
def test_the_coarsest_types_hardly_shrink_with_gptq_or_with_an_imatrix(name):
    def slope(blocks):
        return codec.decode(kind, blocks) @ WEIGHTS.ravel() / np.square(WEIGHTS).sum()

    kind, importance = TYPES[name], codec.Importance.of(COVARIANCE.diagonal())
    shrunk = 1 - slope(plain(kind, COVARIANCE))
    converted, _ = convert_rows(TYPES["F32"], WEIGHTS.view(np.uint8), kind, importance)
    for blocks in (converted, round_rows(kind, WEIGHTS, Hessian.of(COVARIANCE))):
        assert 0 < 1 - slope(blocks) < 0.7 * shrunk


@pytest.mark.parametrize(
    "kind", [k for k in GPTQ_TYPES if not row_of(k).shrinks], ids=lambda k: k.name
)
@pytest.mark.parametrize("outlier, most", [(0, 0.995), (3, 1), (100, 1)])
def test_the_sweep_after_gptq_lowers_the_cost(kind, outlier, most, monkeypatch):
    """A rotation spreads an outlier channel over its block, whose columns are then correlated."""
    covariance = COVARIANCE.copy()
    covariance[:64, :64] += outlier * np.median(COVARIANCE.diagonal())
    hessian = Hessian.of(covariance)
    swept = cost(kind, round_unchecked(kind, WEIGHTS, hessian), covariance)
    monkeypatch.setattr(gptq, "_descend", lambda *arguments: None)
    assert swept < most * cost(kind, round_unchecked(kind, WEIGHTS, hessian), covariance)
