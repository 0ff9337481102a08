"""A few rows of benchmarks/defects.py: real weights, and both quantizers."""

import pytest

import ggufkit
from benchmarks import defects
from oracles import models
from tests.helpers import run

MAKERS = {
    "smollm2": {
        "llama-quantize": ("Q8_0", "Q3_K"),
        "llama-quantize+imatrix": ("Q4_0", "IQ3_XXS"),
        "ggufkit": ("Q4_K", "IQ3_S"),
        "ggufkit+imatrix": ("Q3_K", "IQ3_XXS"),
        "ggufkit+rotate": ("Q4_0",),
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


def test_every_defect_in_the_table_is_named_and_nothing_else(tmp_path):
    assert_just_the_defects_are_named(list(defects.table_trials(tmp_path)))


@pytest.mark.slow
def test_a_sound_codebook_with_no_imatrix_passes_and_a_correct_q2_0_does_not(tmp_path):
    source = models.gguf("smollm2")
    defects.quantize("llama-quantize", ["IQ3_S"], source, None, tmp_path)
    run("quantize", source, "Q2_0", "-o", "Q2_0.gguf")
    outputs = "IQ3_S.gguf", "Q2_0.gguf"
    codebook, ruined = ggufkit.verify(source, outputs).verdicts
    assert codebook.passed
    assert [each.id for each in ruined.findings] == ["behaviour.kld"]


@pytest.mark.slow
def test_textbook_gptq_of_a_model_with_an_attention_sink_passes(tmp_path):
    """It loads single weights beside the sink's columns with many times their own size."""
    source = models.gguf("smollm2")
    run("verify", source, *defects.quantize("gptq", ["Q4_0"], source, None, tmp_path))
