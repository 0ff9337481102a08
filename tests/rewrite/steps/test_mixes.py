"""Mixes as a user meets them. tests/interop/test_mixes.py compares them with llama-quantize."""

from pathlib import Path

import pytest

import ggufkit
from ggufkit.container.model import open_model
from ggufkit.container.roles import TABLE
from ggufkit.store.manifest import read_manifest
from tests.helpers import (
    cluster,
    imatrix_for,
    moe_model,
    parts_of,
    put,
    quantized,
    refusal,
    run,
    types_of,
    write_gguf,
)  # fmt: skip

UP, DOWN, TOKENS = "blk.1.ffn_up_exps.weight", "blk.2.ffn_down_exps.weight", "token_embd.weight"


def test_a_mix_sets_its_file_type_and_favours_some_tensors():
    out = quantized(moe_model(), "q4_k_m")
    assert out.keys.integer("general.file_type") == 15
    assert (out.tensors[UP].type.name, out.tensors[DOWN].type.name) == ("Q4_K", "Q6_K")
    assert types_of(quantized("moe.gguf", "Q4_K_M", "--pure").path)[DOWN] == "Q4_K"


def test_a_name_with_two_meanings_keeps_ours_and_tells_of_theirs():
    said = run("quantize", moe_model(), "Q4_K", "-o", "out.gguf").stderr
    assert "llama-quantize's Q4_K_M gives 1 tensors other types" in said
    assert types_of("out.gguf")[DOWN] == "Q4_K"
    assert types_of(quantized("moe.gguf", "Q4_K", "--mix", "llama.cpp").path)[DOWN] == "Q6_K"
    assert "llama-quantize" not in run("quantize", "moe.gguf", "Q8_0").stderr


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ((), "Q8_0"),  # as the output's type, since the embeddings are tied
        (("--table-type", "keep"), "F16"),
        (("--tensor-type", "per_layer=keep"), "F16"),
        (("--table-type", "Q4_1"), "Q4_1"),
    ],
)
def test_a_mix_gives_the_table_a_type_unless_it_is_told_another(model, options, kind):
    assert quantized(model, "Q4_K_M", *options).tensors[TABLE].type.name == kind
    run("verify", model, "out.gguf")


def test_a_mix_leaves_a_paged_table_alone(model):
    quantized(paged := cluster(model), "Q4_K_M", output="new.gguf")
    assert TABLE not in read_manifest(Path("new.manifest.json")).changed_tensors
    run("verify", paged, "new.gguf")


def test_keep_and_a_file_of_rules():
    put("rules.txt", "UP_EXPS=q8_0\n\nblk.2.ffn_down=keep  absent=q4_0\n")
    options = ("--tensor-type", "blk.0.ffn_up=Q5_1", "--tensor-type-file", "rules.txt")
    assert "'absent' in rules.txt" in run("quantize", moe_model(), "Q3_K_S", *options).stderr
    found = types_of("moe-quantize.gguf")
    assert [found[name] for name in (UP.replace("1", "0"), UP, DOWN)] == ["Q5_1", "Q8_0", "F32"]


@pytest.mark.parametrize("name", ["Q4_K_M", "int4"])
def test_the_embeddings_and_the_output_take_their_own_options(name):
    tied = quantized(moe_model(), name, "--output-tensor-type", "q5_0")
    assert tied.tensors[TOKENS].type.name == "Q5_0"
    metadata, tensors = parts_of("moe.gguf")
    write_gguf("m.gguf", metadata, tensors | {"output.weight": tensors[TOKENS]})
    out = quantized("m.gguf", name, "--leave-output-tensor", "--token-embedding-type", "q4_1")
    assert [out.tensors[n].type.name for n in (TOKENS, "output.weight")] == ["Q4_1", "F32"]


def test_nothing_is_requantized_in_vain_without_a_warning_first():
    quantized(moe_model(), "MXFP4_MOE", output="mx.gguf")
    said = run("quantize", "mx.gguf", "int4", "--dry-run").stderr
    assert "6 tensors are MXFP4 already, so IQ4_XS adds error and saves nothing" in said
    rule = said.partition("add --tensor-type '")[2].partition("'")[0]
    kept = types_of(quantized("mx.gguf", "int4", "--tensor-type", rule).path)
    assert {kind for name, kind in kept.items() if "exps" in name} == {"MXFP4"}
    assert kept["blk.0.attn_q.weight"] == "IQ4_NL"


@pytest.mark.parametrize("name", ["Q4_K_M", "Q3_K_M", "Q5_1", "MXFP4"])
def test_a_new_name_changes_a_quantized_tensor_only_to_make_it_smaller(name):
    old = quantized(moe_model(), "int4", output="old.gguf")
    assert "would be no smaller" in run("quantize", "old.gguf", name, "-o", "new.gguf").stderr
    for tensor in open_model(Path("new.gguf")).tensors.values():
        before = old.tensors[tensor.name]
        assert tensor.type == before.type or tensor.nbytes < before.nbytes


@pytest.mark.parametrize(
    "words",
    [
        ("IQ1_S",), ("IQ2_M",), ("Q2_K_S",), ("IQ3_XS",), ("IQ3_XXS", "--mix", "llama.cpp"),
        ("Q8_0", "--tensor-type", "up=IQ2_XS"),
    ],
    ids=" ".join,
)  # fmt: skip
def test_a_new_type_that_needs_an_imatrix_refuses_without_one(words):
    assert "importance matrix. Add --imatrix" in refusal("quantize", moe_model(), *words)
    run("quantize", "moe.gguf", *words, "--imatrix", imatrix_for("moe.gguf"))


def test_the_api_refuses_too():
    plan = ggufkit.plan_repack(moe_model(), "out.gguf", ggufkit.Options(type="IQ2_XS"))
    with pytest.raises(ggufkit.UsageError, match="importance matrix"):
        ggufkit.write(plan)


def test_iq3_xxs_warns_without_one():
    assert "will lose much" in run("quantize", moe_model(), "IQ3_XXS", "--dry-run").stderr
    assert quantized("moe.gguf", "IQ3_XXS").tensors[UP].type.name == "IQ3_XXS"


def test_a_tensor_that_the_imatrix_lacks_is_named_with_a_way_out():
    metadata, entries = parts_of(imatrix_for(moe_model()))
    write_gguf("gap.gguf", metadata, {n: e for n, e in entries.items() if not n.startswith(UP)})
    said = refusal("quantize", "moe.gguf", "IQ2_XS", "--imatrix", "gap.gguf").splitlines()[-1]
    assert f"gap.gguf has nothing for {UP}" in said
    out = quantized(
        "moe.gguf", "IQ2_XS", "--imatrix", "gap.gguf", "--tensor-type", said.split("'")[1]
    )
    assert [name for name, kind in types_of(out.path).items() if kind == "Q4_K"] == [UP]


def test_the_arguments_may_be_in_llama_quantizes_order():
    run("quantize", "--pure", moe_model(), "out.gguf", "Q5_K_M", "3")
    assert types_of("out.gguf")[DOWN] == "Q5_K"
    assert "--force" in refusal("quantize", "moe.gguf", "out.gguf", "Q5_K_M")
    run("quantize", "moe.gguf", "out.gguf", "Q5_K_M", "--force")
    assert types_of("out.gguf")[DOWN] == "Q6_K"


def test_a_glob_over_two_models_never_replaces_one():
    words = (moe_model("a.gguf"), moe_model("b.gguf"), "Q8_0", "--force")
    assert "different models" in refusal("quantize", *words)
    quantized("a.gguf", "Q4_K_M", output="b.gguf")
    assert "different models" in refusal("quantize", *words)


def test_a_folder_that_is_named_after_a_type():
    run("quantize", moe_model(), "F16", "-o", "F16/")
    run("quantize", "F16", "Q8_0")
    assert types_of("moe-F16-quantize.gguf")[UP] == "Q8_0"
    assert "Write ./F16" in refusal("quantize", "F16", "Q8_0", "Q6_K")


def test_a_suggested_rule_matches_only_what_it_was_suggested_for():
    quantized(moe_model(), "Q4_K_M", output="km.gguf")
    rule = run("quantize", "km.gguf", "Q4_0", "--dry-run").stderr.split("--tensor-type '")[1]
    found = types_of(quantized("km.gguf", "Q4_0", "--tensor-type", rule.partition("'")[0]).path)
    assert (found[UP], found[DOWN]) == ("Q4_K", "Q4_0")


def test_a_model_that_is_mostly_kept_keeps_its_file_type():
    quantized(moe_model(), "Q4_K_M", "--tensor-type", "attn_q=keep", output="km.gguf")
    out = quantized("km.gguf", "Q5_K_M")
    assert out.tensors["blk.0.attn_q.weight"].type.quantized
    assert out.keys.integer("general.file_type") == 15


def test_no_note_offers_a_mix_for_a_table_that_it_would_leave(model):
    assert "the table too" in run("quantize", model, "Q8_0", "--dry-run").stderr
    assert "--mix" not in run("quantize", model, "Q8_0", "--table-type", "keep", "--dry-run").stderr


def test_an_empty_tensor_is_left_alone():
    metadata, tensors = parts_of(moe_model())
    write_gguf("m.gguf", metadata, tensors | {"blk.0.ffn_up.weight": ("F32", (0, 5), b"")})
    run("verify", "m.gguf", quantized("m.gguf", "Q4_K_M").path, "--skip", "behaviour")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("int4", "--mix", "llama.cpp"), "has no mix int4"),
        (("Q4_K", "--mix", "mine"), "llama.cpp"),
        (("Q4_K", "--tensor-type", "up=Q4_K_M"), "a mix for a whole model"),
        (("Q4_K", "--output-tensor-type", "Q9"), "cannot encode 'Q9'"),
        (("Q4_K", "--output-tensor-type", "Q8_0", "--leave-output-tensor"), "disagree"),
        (("Q4_K", "--tensor-type-file", "absent.txt"), "cannot be read"),
        (("Q4_K", "--tensor-type-file", "moe.gguf"), "cannot be read"),
        (("TQ1_0",), "cannot encode"),
        (("FP16", "Q8_0"), "cannot encode 'FP16'"),
        (("Q4_K_M,", "Q8_0"), "cannot encode 'Q4_K_M,'"),
        (("out.gguf", "15", "8"), "cannot encode '15'"),
        (("Q8_0", ""), "is empty"),
    ],
)
def test_a_wrong_request_is_refused(words, said):
    assert said in refusal("quantize", moe_model(), *words)


def test_a_gap_that_no_imatrix_could_fill_gets_a_warning(model):
    said = run("quantize", model, "IQ2_M", "--imatrix", imatrix_for(model)).stderr
    assert "has zeros or nothing for output_hc_down.weight" in said
