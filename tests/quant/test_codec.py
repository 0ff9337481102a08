import gguf
import numpy as np
import pytest

from ggufkit.container.types import TYPES
from ggufkit.quant import codec
from ggufkit.quant.codec import Importance, NotFiniteError, convert_rows
from ggufkit.quant.formats import ENCODABLE, TYPICAL_ERRORS

RANDOM = np.random.default_rng(0)
GAUSSIAN = RANDOM.standard_normal(256 * 64, np.float32)
UNEVEN = Importance.of(RANDOM.lognormal(0, 1.5, 256))
# Relative RMS error on Gaussian values. tests/interop compares the encoders with ggml's.
ERRORS = {"IQ3_XXS": 0.215, "IQ3_S": 0.137, "IQ4_XS": 0.077, "IQ4_NL": 0.076, "Q4_0": 0.086,
          "Q4_K": 0.072, "Q5_0": 0.043, "Q6_K": 0.018, "Q8_0": 0.0055, "F16": 3e-4, "BF16": 2e-3,
          "F32": 0, "IQ1_S": 0.46, "IQ1_M": 0.425, "IQ2_XXS": 0.335, "IQ2_XS": 0.295,
          "IQ2_S": 0.251, "Q2_0": 0.36, "Q2_K": 0.265, "Q3_K": 0.15, "MXFP4": 0.112, "Q4_1": 0.075,
          "Q5_K": 0.035, "Q5_1": 0.037}  # fmt: skip
# A type that is not listed there is checked against its typical error.
ERRORS = {name: error**0.5 for name, error in TYPICAL_ERRORS.items()} | ERRORS
each_type = pytest.mark.parametrize("kind", ENCODABLE, ids=lambda kind: kind.name)


def awkward_values():
    """Rows of 256: zero, zero in part, constant, lopsided, with an outlier, tiny and huge."""
    rows = GAUSSIAN[: 256 * 14].reshape(-1, 256).copy()
    rows[0], rows[1, :32], rows[2, 64:], rows[3], rows[4] = 0, 0, 0, 0.5, -0.5
    rows[5], rows[6], rows[7, 9] = np.abs(rows[5]) + 3, -np.abs(rows[6]), 300
    rows[8:] *= np.array([1e-4, 1e-9, 1e-42, 1e3, 1e12, 8e37], np.float32)[:, None]
    return rows


def by_the_gguf_package(kind, blocks):
    if kind.name != "Q2_0":
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id))
    blocks = blocks.reshape(-1, kind.size)  # the package lacks it
    levels = (blocks[:, 2:, None] >> np.arange(0, 8, 2, np.uint8) & 3).reshape(-1, 64)
    return ((levels - np.float32(1)) * blocks[:, :2].copy().view("<f2")).ravel()


def round_trip(kind, values, importance=codec.EQUAL_IMPORTANCE):
    blocks = codec.encode(kind, values, importance)
    decoded = codec.decode(kind, blocks)
    assert np.array_equal(decoded, by_the_gguf_package(kind, blocks))
    return decoded.reshape(values.shape)


def error(values, decoded, weights=1):
    values = values.astype(np.float64)
    return np.sqrt((weights * (values - decoded) ** 2).sum() / (weights * values**2).sum())


@each_type
def test_gaussian_values_lose_no_more_than_expected(kind):
    assert error(GAUSSIAN, round_trip(kind, GAUSSIAN)) <= ERRORS[kind.name]


@each_type
@pytest.mark.parametrize("importance", [codec.EQUAL_IMPORTANCE, UNEVEN], ids=["even", "uneven"])
def test_zeros_and_extreme_scales_are_handled(kind, importance):
    rows = awkward_values()
    decoded = round_trip(kind, rows, importance)
    assert np.isfinite(decoded).all() and not decoded[0].any()
    for row in (*range(1, 9), 11):
        limit, weights = 2.5 * ERRORS[kind.name] + 0.02, importance.weights[:256]
        if row == 7 and kind.name.startswith("IQ3"):
            limit, weights = 0.5, 1  # with no zero level, an outlier's neighbours cannot be small
        if row == 7 and kind.name.startswith(("IQ1", "IQ2")):
            limit, weights = 0.99, 1  # with three levels, all that can be asked is to beat zeros
        assert error(rows[row], decoded[row], weights) <= limit, row
    for row in (9, 10):
        assert np.abs(decoded[row]).max() < 1e-6
    for row in (12, 13):  # they saturate, with the right sign
        assert np.sign(decoded[row]) @ np.sign(rows[row]) > 128


@each_type
@pytest.mark.parametrize("blocks", [0, 1, 3, 17, 33])
def test_any_length_gives_the_same_blocks(kind, blocks):
    weights = Importance.of(np.arange(1, 769))
    whole = codec.encode(kind, GAUSSIAN, weights)
    part = codec.encode(kind, GAUSSIAN[: blocks * kind.block], weights)
    assert np.array_equal(part, whole[: blocks * kind.size])
    assert np.array_equal(
        codec.decode(kind, part), codec.decode(kind, whole)[: blocks * kind.block]
    )


@pytest.mark.parametrize(  # MXFP4 has only powers of two to choose its scale from
    "kind", [k for k in ENCODABLE if k.bits < 8 and k.name != "MXFP4"], ids=lambda kind: kind.name
)
def test_importance_lowers_the_weighted_error(kind):
    rows, weights = GAUSSIAN.reshape(-1, 256), UNEVEN.weights[:256]
    assert error(rows, round_trip(kind, rows, UNEVEN), weights) < 0.95 * error(
        rows, round_trip(kind, rows), weights
    )


@each_type
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_inf_name_their_row(kind, bad):
    rows = np.tile(GAUSSIAN, 12).reshape(-1, 256)
    rows[700, 5] = bad
    with pytest.raises(NotFiniteError) as caught:
        convert_rows(TYPES["F32"], rows.view(np.uint8), kind)
    assert caught.value.row == 700


def test_bf16_rounds_as_the_gguf_package_does():
    ours = codec.encode(TYPES["BF16"], GAUSSIAN)
    assert ours.tobytes() == gguf.quantize(GAUSSIAN, gguf.GGMLQuantizationType.BF16).tobytes()
