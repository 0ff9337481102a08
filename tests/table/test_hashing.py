"""tests/interop checks the hash against llama.cpp. These keep its rules in the quick suite."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ggufkit.container.model import open_model
from ggufkit.table.geometry import read_geometry
from ggufkit.table.hashing import Hasher
from ggufkit.text.corpus import BREAK


def hashes(geometry, tokens):
    return Hasher(geometry)(np.array(tokens, np.int32)).tolist()


def test_qwen_takes_a_missing_or_eos_predecessor_and_all_before_it_as_eos(synthetic):
    geometry = read_geometry(open_model(synthetic["qwen"]))
    a, b, c = geometry.multipliers
    assert geometry.filler_token == 0
    assert hashes(geometry, [5, 6, 0, 7, 8, BREAK, 9]) == [
        [5 * a, 5 * a],
        [6 * a ^ 5 * b, 6 * a ^ 5 * b],
        [6 * b, 6 * b ^ 5 * c],  # being EOS cuts nothing
        [7 * a, 7 * a],
        [8 * a ^ 7 * b, 8 * a ^ 7 * b],
        [9 * a, 9 * a],
    ]


def test_deepseek_maps_tokens_and_is_not_cut_by_eos(synthetic):
    geometry = read_geometry(open_model(synthetic["deepseek"]))
    expected = []
    for a, b, c, d in (geometry.multipliers[:4], geometry.multipliers[4:]):
        expected += [9 * a, 9 * a ^ 6 * c, 9 * a ^ 6 * c ^ 3 * d]
        assert b
    assert hashes(geometry, [4, 8, 0, 12])[-1] == expected


@given(
    st.lists(st.integers(-1, 4), max_size=20),
    st.integers(0, 20),
    st.sampled_from(["qwen", "deepseek"]),
)
def test_hashes_do_not_depend_on_how_the_stream_is_cut(synthetic, tokens, cut, name):
    geometry = read_geometry(open_model(synthetic[name]))
    hasher, tokens = Hasher(geometry), np.array(tokens, np.int32)
    assert hasher(tokens[:cut]).tolist() + hasher(tokens[cut:]).tolist() == hashes(geometry, tokens)
