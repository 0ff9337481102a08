"""A few rows of benchmarks/defects.py: real weights, and both quantizers."""

import pytest

from benchmarks import defects

MAKERS = {
    "llama-quantize": ("Q8_0", "Q3_K"),
    "llama-quantize+imatrix": ("Q4_0", "IQ3_XXS"),
    "ggufkit": ("Q4_K", "IQ3_S"),
    "ggufkit+imatrix": ("Q3_K", "IQ3_XXS"),
}


def assert_just_the_defects_are_named(trials):
    assert {each.named for each in trials} == {False, True}
    assert [each for each in trials if each.named != bool(each.defect)] == []


@pytest.mark.parametrize("name", ["smollm2", "granite"])
def test_from_three_bits_up_every_defect_is_named_and_nothing_else(name, tmp_path):
    assert_just_the_defects_are_named(list(defects.trials(name, MAKERS, tmp_path)))


def test_so_it_is_for_the_table(tmp_path):
    assert_just_the_defects_are_named(list(defects.table_trials(tmp_path)))
