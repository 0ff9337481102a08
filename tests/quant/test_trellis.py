import itertools

import numpy as np
import pytest

from ggufkit.quant import codec
from ggufkit.quant.formats import TRELLIS_BITS, TYPICAL_ERRORS, trellis_type
from tests.by_the_document import trellis_rows

pytestmark = pytest.mark.parametrize("name", TRELLIS_BITS)


def gaussian(rows, width):
    return np.random.default_rng(7).standard_normal((rows, width), np.float32)


def encoded(name, rows):
    return codec.encode(trellis_type(name, rows.shape[1]), rows).reshape(len(rows), -1)


def rounded(name, rows):
    return trellis_rows(encoded(name, rows), TRELLIS_BITS[name], rows.shape[1])


def error(old, new):
    old = old.astype(float)
    return np.linalg.norm(new - old) / np.linalg.norm(old)


@pytest.mark.parametrize("width", [128, 160, 256])
def test_gaussian_rows_lose_less_than_with_a_fixed_first_state(name, width):
    rows = gaussian(3000, width)
    found = error(rows, rounded(name, rows))
    assert found < {"TRELLIS2": 0.292, "TRELLIS3": 0.152}[name]
    assert found**2 == pytest.approx(TYPICAL_ERRORS[name], rel=0.02)


@pytest.mark.parametrize("width", [1, 7, 8, 17, 25, 33, 160, 1001])
def test_any_bytes_decode_as_the_document_says(name, width):
    kind = trellis_type(name, width)
    data = np.random.default_rng(width).integers(0, 256, (600, kind.size), np.uint8)
    expected = trellis_rows(data, TRELLIS_BITS[name], width)
    assert np.array_equal(codec.decode(kind, data), expected.ravel(), equal_nan=True)


@pytest.mark.parametrize("width", [1, 7, 25, 33, 1001])
def test_a_row_of_any_width_is_encoded_by_itself(name, width):
    rows = gaussian(53, width)
    assert np.array_equal(encoded(name, rows), [encoded(name, row[None])[0] for row in rows])
    assert error(rows, rounded(name, rows)) < 1.1 * TYPICAL_ERRORS[name] ** 0.5


def test_the_search_finds_the_nearest_of_all_rows(name):
    bits, width, unit = TRELLIS_BITS[name], 4, 127 << 8  # a head whose scale is 1
    codes = itertools.product(range(8), [unit >> 8], *[range(1 << width)] * bits)
    every = trellis_rows(np.array(list(codes), np.uint8), bits, width)
    rows = gaussian(200, width)
    data = encoded(name, rows)
    data[:, 0], data[:, 1] = data[:, 0] & 7, unit >> 8
    aim = rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True)) * {2: 68, 3: 51.5}[bits]
    found = np.square(trellis_rows(data, bits, width) - aim).sum(axis=1)
    best = np.square(every - aim[:, None]).sum(axis=2).min(axis=1)
    assert np.isclose(found, best, atol=0.01).mean() > 0.97  # borders are whole numbers
    assert found.sum() < 1.005 * best.sum()


@pytest.mark.parametrize("power", [-115, -70, 70, 120])
def test_huge_and_tiny_rows_lose_no_more_than_others(name, power):
    rows, factor = gaussian(40, 160), np.float32(2.0**power)
    assert np.array_equal(rounded(name, rows * factor), rounded(name, rows) * factor)


def test_zeros_stay_zeros_and_no_row_upsets_its_neighbours(name):
    rows = gaussian(32, 160)
    plain = rounded(name, rows)
    rows[0], rows[1], rows[2] = 0, 1e-45, np.sign(rows[2]) * np.finfo(np.float32).max
    rows[3, 5], rows[4, 9], rows[5] = np.nan, np.inf, np.nan
    found = rounded(name, rows)
    assert not found[:2].any() and np.isfinite(found).all() and error(rows[2], found[2]) < 0.8
    assert np.array_equal(found[6:], plain[6:])
