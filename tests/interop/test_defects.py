"""A few rows of benchmarks/defects.py: real weights, and both quantizers."""

import pytest

import ggufkit
from benchmarks import defects
from oracles import models

MAKERS = {
    "smollm2": {
        "llama-quantize": ("Q8_0", "Q3_K"),
        "llama-quantize+imatrix": ("Q4_0", "IQ3_XXS"),
        "ggufkit": ("Q4_K", "IQ3_S"),
        "ggufkit+imatrix": ("Q3_K", "IQ3_XXS"),
    },
    "granite": {
        "llama-quantize": ("Q3_K",),
        "llama-quantize+imatrix": ("Q4_0",),
        "ggufkit+imatrix": ("IQ3_XXS",),
    },
}


def assert_just_the_defects_are_named(trials):
    assert {each.named for each in trials} == {False, True}
    assert [each for each in trials if each.named != bool(each.defect)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_from_three_bits_up_every_defect_is_named_and_nothing_else(name, tmp_path):
    assert_just_the_defects_are_named(list(defects.trials(name, MAKERS[name], tmp_path)))


def test_so_it_is_for_the_table(tmp_path):
    assert_just_the_defects_are_named(list(defects.table_trials(tmp_path)))


@pytest.mark.slow
def test_a_codebook_with_no_imatrix_loses_more_than_its_errors_suggest_and_is_sound(tmp_path):
    source, behaviours = models.gguf("smollm2"), []
    for maker in ("llama-quantize", "llama-quantize+imatrix"):
        output = defects.quantize(maker, ["IQ3_S"], source, models.imatrix("smollm2"), tmp_path)
        report = ggufkit.verify(source, output)
        assert report.passed
        behaviours.append(report.verdicts[0].checks[2].measures)
    plain, weighted = behaviours
    assert plain["mean_kld"] > weighted["max_kld"]
