"""Mixes as a user meets them. tests/interop/test_mixes.py compares them with llama-quantize."""

from pathlib import Path

import gguf
import numpy as np
import pytest

import ggufkit
from ggufkit.container.tensors import TABLE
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
    tensor_bytes,
    types_of,
    write_gguf,
)  # fmt: skip

UP, DOWN, TOKENS = "blk.1.ffn_up_exps.weight", "blk.2.ffn_down_exps.weight", "token_embd.weight"


def test_a_mix_sets_its_file_type_and_favours_some_tensors():
    out = quantized(moe_model(), "q4_k_m")
    assert out.keys.integer("general.file_type") == 15
    assert (out.tensors[UP].type.name, out.tensors[DOWN].type.name) == ("Q4_K", "Q6_K")
    assert types_of(quantized("moe.gguf", "Q4_K_M", "--pure").path)[DOWN] == "Q4_K"


@pytest.mark.parametrize("more", [(), ("--mix", "llama.cpp")])
def test_a_name_means_llama_quantizes_mix_unless_it_is_pure(more):
    mixed = types_of(quantized(moe_model(), "Q4_K", *more).path)
    assert (mixed[UP], mixed[DOWN], mixed[TOKENS]) == ("Q4_K", "Q6_K", "Q8_0")
    pure = types_of(quantized("moe.gguf", "Q4_K", "--pure", *more).path)
    assert (pure[UP], pure[DOWN], pure[TOKENS]) == ("Q4_K", "Q4_K", "Q5_0")


def test_a_name_means_the_same_alone_in_a_ladder_and_in_repack(model):
    run("quantize", model, "Q4_0", "Q8_0", "-o", "ladder")
    run("repack", model, "--type", "Q4_0", "-o", "repacked.gguf")
    alone = types_of(quantized(model, "Q4_0").path)
    assert alone == types_of("ladder/model-Q4_0.gguf") == types_of("repacked.gguf")
    assert alone[TABLE] == "Q8_0"


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ((), "Q8_0"),  # as the output's type, since the embeddings are tied
        (("--table-type", "keep"), "F16"),
        (("--tensor-type", "per_layer=keep"), "F16"),
        (("--table-type", "Q4_1"), "Q4_1"),
        (("--pure",), "Q5_0"),
    ],
)
def test_a_mix_gives_the_table_a_type_unless_it_is_told_another(model, options, kind):
    assert quantized(model, "Q4_K_M", *options).tensors[TABLE].type.name == kind
    run("verify", model, "out.gguf", "--tokens", 64)


def test_a_mix_leaves_a_paged_table_alone(model):
    quantized(paged := cluster(model), "Q4_K_M", output="new.gguf")
    assert TABLE not in read_manifest(Path("new.manifest.json")).changed_tensors
    run("verify", paged, "new.gguf", "--tokens", 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_keep_and_a_file_of_rules(encoding):
    Path("rules.txt").write_text("UP_EXPS=q8_0\n\nblk.2.ffn_down=keep  absent=q4_0\n", encoding)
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


@pytest.mark.parametrize(
    "words",
    [
        ("Q4_K_M",), ("Q3_K_M",), ("IQ4_NL",), ("Q8_0", "--pure"), ("MXFP4",), ("int4",),
        ("Q2_K", "--tensor-type", "up_exps=Q8_0"), ("Q2_K", "--token-embedding-type", "Q8_0"),
    ],
    ids=" ".join,
)  # fmt: skip
def test_a_quantized_tensor_changes_only_to_get_smaller(words):
    kinds = ("--tensor-type", "up_exps=Q3_K", "--tensor-type", "blk.0.ffn_down=keep")
    old = quantized(moe_model(), "Q4_0", *kinds, output="old.gguf")
    new = quantized("old.gguf", *words)
    for tensor in new.tensors.values():
        before = old.tensors[tensor.name]
        assert tensor.type == before.type or tensor.nbytes < before.nbytes


@pytest.mark.parametrize(
    "words",
    [
        ("quantize", "IQ4_NL"), ("quantize", "Q8_0", "--pure"), ("quantize", "Q2_K", "Q5_K_M"),
        ("repack", "--tensor-type", "exps=Q5_0"),
    ],
    ids=" ".join,
)  # fmt: skip
def test_a_run_that_would_only_rename_a_quantized_model_is_refused(words):
    quantized(moe_model(), "Q4_0", "--pure", output="old.gguf")
    assert "nothing would change: old.gguf has Q4_0" in refusal(words[0], "old.gguf", *words[1:])


def test_a_float_type_dequantizes():
    old = quantized(moe_model(), "Q4_0", output="old.gguf").tensors[UP]
    new = quantized("old.gguf", "F32").tensors[UP]
    assert (
        tensor_bytes(new)
        == gguf.dequantize(
            np.frombuffer(tensor_bytes(old), np.uint8), gguf.GGMLQuantizationType.Q4_0
        ).tobytes()
    )


def test_a_target_converts_only_what_it_lacks_and_the_label_follows(model):
    put("old.toml", 'rejected_types = ["Q2_0"]')
    quantized(model, "Q2_0", "--pure", output="q2.gguf")
    assert quantized("q2.gguf", "Q8_0", "--target", "old.toml").tensors[UP].type.name == "Q8_0"
    run("repack", "q2.gguf", "--target", "old.toml", "-o", "converted.gguf")
    assert types_of("converted.gguf")[UP] == "IQ3_S"
    assert "general.file_type" not in parts_of("converted.gguf")[0]
    quantized(model, "Q2_K", output="k.gguf")
    assert quantized("k.gguf", "Q2_0", "--target", "old.toml").tensors[UP].type.name == "Q2_K"


def test_a_mix_that_will_wreck_a_model_is_said_to(model):
    assert "too much to be worth" in run("quantize", model, "Q2_0", "--dry-run").stderr
    assert "worth" not in run("quantize", model, "Q4_0", "Q4_K_M", "--dry-run").stderr


@pytest.mark.parametrize(
    "words",
    [
        ("IQ1_S",), ("IQ2_M",), ("Q2_K_S",), ("IQ3_XS",), ("IQ3_XXS",), ("IQ3_XXS", "--pure"),
        ("int4", "--tensor-type", "up=IQ3_XXS"),
        ("Q8_0", "--tensor-type", "up=IQ2_XS"),
    ],
    ids=" ".join,
)  # fmt: skip
def test_a_new_type_that_needs_an_imatrix_refuses_without_one(words):
    assert "importance matrix. Add --imatrix" in refusal("quantize", moe_model(), *words)
    run("quantize", "moe.gguf", *words, "--imatrix", imatrix_for("moe.gguf"))


def test_the_api_refuses_too():
    plan = ggufkit.plan_repack(moe_model(), "out.gguf", ggufkit.Options(type="IQ2_XS"))
    with pytest.raises(ggufkit.UsageError, match="importance matrix") as raised:
        ggufkit.write(plan)
    assert plan.refusal == str(raised.value) and "--imatrix" in raised.value.remedy


def test_a_plan_that_can_be_written_has_an_empty_refusal():
    assert ggufkit.plan_repack(moe_model(), "out.gguf", ggufkit.Options(type="Q4_0")).refusal == ""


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


def test_a_model_that_is_mostly_kept_keeps_its_file_type():
    quantized(moe_model(), "Q4_K_M", "--tensor-type", "attn_q=keep", output="km.gguf")
    out = quantized("km.gguf", "Q5_K_M")
    assert out.tensors["blk.0.attn_q.weight"].type.quantized
    assert out.keys.integer("general.file_type") == 15


def test_a_plain_type_leaves_the_table_alone_unless_a_rule_names_it(model):
    assert quantized(model, "int4").tensors[TABLE].type.name == "F16"
    named = quantized(model, "int4", "--tensor-type", "per_layer=Q5_1")
    assert named.tensors[TABLE].type.name == "Q5_1"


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
        (("Q4_K", "--tensor-type-file", "moe.gguf"), "binary file"),
        (("TQ1_0",), "cannot encode"),
        (("FP16", "Q8_0"), "cannot encode 'FP16'"),
        (("Q4_K_M,", "Q8_0"), "cannot encode 'Q4_K_M,'"),
        (("out.gguf", "15", "8"), "cannot encode '15'"),
        (("Q8_0", ""), "is empty"),
    ],
)
def test_a_wrong_request_is_refused(words, said):
    assert said in refusal("quantize", moe_model(), *words)


def test_a_tensor_that_no_imatrix_covers_gets_a_type_that_needs_none(model):
    said = run("quantize", model, "IQ2_M", "--imatrix", imatrix_for(model), "-o", "o.gguf").stderr
    assert "llama-imatrix measures nothing outside the blocks" in said
    assert types_of("o.gguf")["output_hc_down.weight"] == "Q4_K"
