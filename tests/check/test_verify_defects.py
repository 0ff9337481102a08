"""Outputs that are sound roundings, but of something else than the original."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.container.tensors import TABLE
from ggufkit.quant.formats import TYPICAL_ERRORS
from tests.defects import DEFECTS, EXPERT, TABLE_DEFECTS, low_rank, planted, scaled, zeroed
from tests.helpers import (
    FIXTURE,
    HELD_OUT,
    cluster,
    imatrix_for,
    parts_of,
    quantized,
    run,
    run_json,
    with_changes,
)

UP = "blk.1.ffn_up_exps.weight"
VICTIMS = [
    UP,
    *(f"blk.{block}.ffn_{part}_exps.weight" for block in (0, 2) for part in ("gate", "up")),
]
GROSS = {
    "x0.5": scaled(0.5),
    "x1.4": scaled(1.4),
    "x2": scaled(2),
    "a low-rank change of 30%": low_rank(0.3),
    "half of the columns zeroed": zeroed(0.5, 2),
}


def damaged(model, name, defect):
    parts = parts_of(model)
    return with_changes(parts, {}, {name: planted(parts[1][name], defect)}, "damaged.gguf")


def errors(original, output="out.gguf"):
    (verdict,) = ggufkit.verify(original, output, skip="behaviour").verdicts
    return [finding for finding in verdict.findings if finding.severity == "error"]


def skewed(model):
    return imatrix_for(model, sums=lambda shape: np.random.default_rng(0).lognormal(0, 1, shape))


@pytest.mark.parametrize("kind", ["Q8_0", pytest.param("int4", marks=pytest.mark.long), "iq3"])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
def test_each_defect_is_caught_and_only_its_place_is_named(model, kind, weighted):
    """Each file has five defects, in five tensors."""
    options = ("--imatrix", skewed(model)) if weighted else ()
    parts, defects = parts_of(model), list((DEFECTS | GROSS).items())
    for first in range(0, len(defects), len(VICTIMS)):
        tensors, places = {}, set()
        for victim, (name, defect) in zip(VICTIMS, defects[first:], strict=False):
            tensors[victim] = planted(parts[1][victim], defect)
            places.add(f"{victim}, expert {EXPERT}," if "expert" in name else f"{victim}, expert ")
        quantized(with_changes(parts, {}, tensors, "damaged.gguf"), kind, *options)
        named = {
            next((place for place in places if each.message.startswith(place)), each.message)
            for each in errors(model)
        }
        assert named == places


@pytest.mark.parametrize(
    ("defect", "rule", "words"),
    [
        (scaled(1.25), "data.slope", "is 1.2"),
        (low_rank(0.1), "data.order", "made from other weights"),
        (low_rank(0.3), "data.noise", "where a sound IQ3_S encoding of the original has 1"),
        (zeroed(0.1, 2), "data.columns", "has lost 51 of its 512 columns"),
    ],
)
def test_each_test_says_what_it_saw(model, defect, rule, words):
    quantized(damaged(model, UP, defect), "IQ3_S")
    assert words in {each.id: each.message for each in errors(model)}[rule]


@pytest.mark.parametrize("defect", TABLE_DEFECTS)
@pytest.mark.parametrize("kind", ["int4", pytest.param("iq3", marks=pytest.mark.long)])
def test_a_quarter_of_the_table_zeroed_is_caught(model, defect, kind):
    cluster(damaged(model, TABLE, TABLE_DEFECTS[defect]), "out.gguf", "--table-type", kind)
    assert any(each.message.startswith("the table, in pages") for each in errors(model))


@pytest.mark.long
def test_columns_that_shrink_with_a_neighbour_of_great_importance_are_not_lost(model):
    """As in SmolLM2, where a column of small weights meets inputs a thousand times the usual."""

    def shrink(values):
        values[..., ::256] *= 0.03

    def sums(shape):
        return np.where(np.arange(np.prod(shape)).reshape(shape) % 256, 1, 1e6)

    source = damaged(model, UP, shrink)
    quantized(source, "IQ2_XXS", "--imatrix", imatrix_for(model, sums=sums))
    assert errors(source) == []


@pytest.mark.parametrize(
    ("where", "weighted", "sound"),
    [
        (np.s_[..., 32:64], True, True),
        (np.s_[..., 32:64], False, False),
        (np.s_[:, 3], True, False),
    ],
    ids=["columns, with an imatrix", "columns, with none", "a row, with an imatrix"],
)
def test_only_an_imatrix_may_give_up_values_and_only_by_column(model, where, weighted, sound):
    def shrink(values):
        values[where] *= 0.6

    quantized(
        damaged(model, UP, shrink), "Q6_K", *(("--imatrix", skewed(model)) if weighted else ())
    )
    assert ("data.noise" not in {each.id for each in errors(model)}) == sound


@pytest.mark.long
def test_in_a_calibrated_file_a_scaled_expert_is_caught(model):
    source = damaged(model, UP, DEFECTS["one expert x0.8"])
    quantized(source, "IQ3_S", "--calibrate", HELD_OUT, "--calibrate-tokens", 512)
    assert {each.message.partition(", in ")[0] for each in errors(model)} == {f"{UP}, expert 3"}


def test_a_manifest_that_names_another_source_is_reported(model):
    quantized(damaged(model, UP, scaled(1.001)), "Q8_0")
    words = "verify", model, "out.gguf", "--skip", "behaviour"
    said = run(*words).stdout
    assert "warning [manifest.source] out.manifest.json" in said and "named damaged.gguf" in said
    run(*words, "--fail-on", "warning", code=1)


def test_the_true_source_is_not_reported_under_another_name_or_behind_other_steps(model):
    quantized(model, "Q8_0")
    run("repack", model, "--table-only", "--table-type", "int4", "-o", "table.gguf")
    run("split", "out.gguf", "--max-size", "6M", "-o", "shards.gguf")
    (shards,) = Path().glob("shards-00001-*.gguf")
    paged = cluster(model, "paged.gguf")
    quantized(paged, "Q8_0", output="later.gguf")
    strictly = "--skip", "behaviour", "--fail-on", "warning"
    run("verify", model, "table.gguf", shards, "later.gguf", *strictly)
    run("verify", paged, "later.gguf", *strictly)
    run("verify", model.rename("renamed.gguf"), "out.gguf", paged, *strictly)


def test_the_limit_on_divergence_follows_the_types(model):
    def limit(output, *options):
        checks = run_json("verify", model, output, "--tokens", 16, *options)["models"][0]["checks"]
        return checks[2]["measures"]["max_kld"]

    fine, coarse = (quantized(model, kind, output=f"{kind}.gguf").path for kind in ("Q8_0", "iq3"))
    run("repack", model, "--tensor-type", f"{UP}=iq3", "-o", one := Path("one.gguf"))
    assert limit(fine) < limit(one) < limit(coarse) / 5
    assert limit(coarse, "--skip", "data") == limit(coarse)


def test_many_kinds_of_matrix_do_not_raise_the_limit_on_divergence():
    """The fixture's blocks have up to three times the matrices of a Llama's."""
    quantized(FIXTURE, "Q4_0", "--pure")
    (verdict,) = ggufkit.verify(FIXTURE, "out.gguf", tokens=64).verdicts
    limit = verdict.checks[2].measures["max_kld"]
    assert limit == pytest.approx(0.01 + 3 * 30 * TYPICAL_ERRORS["Q4_0"], rel=0.05)


@pytest.mark.long
def test_two_wrong_signs_among_eight_values_show_other_weights(model):
    quantized(damaged(model, UP, low_rank(0.07)), "IQ2_XS", "--imatrix", imatrix_for(model))
    assert {each.id for each in errors(model)} == {"data.order"}
