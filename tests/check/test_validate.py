from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from tests.helpers import (
    cluster,
    contents,
    flip,
    floats,
    parts_of,
    patch,
    quantized,
    refusal,
    run,
    run_json,
    table_files,
    types_of,
    write_gguf,
)  # fmt: skip


def findings(*words, code=1):
    checks = run_json("validate", *words, code=code)["models"][0]["checks"]
    return {f["id"]: f["message"] for check in checks for f in check["findings"]}


@pytest.mark.parametrize("name", ["fixture", "qwen", "qwen-fp8", "deepseek"])
def test_sound_models_pass_and_every_file_to_upload_is_listed(synthetic, name):
    run("validate", synthetic[name], "--fail-on", "warning")
    report = run_json("validate", cluster(synthetic[name]), "--fail-on", "warning")
    assert sorted(report["models"][0]["files"]) == sorted(contents())


def edited(model, keys=None, tensors=None, without=None):
    metadata, old = parts_of(model)
    old.pop(without, None)
    return write_gguf("out.gguf", metadata | (keys or {}), old | (tensors or {}))


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ("key.type", {"keys": {"qwen4exp.block_count": Value.of(Kind.I32, 3)}}),
        ("vocabulary.size", {"keys": {"tokenizer.ggml.tokens": Value.array(Kind.STRING, "abc")}}),
        ("table.keys", {"keys": {"qwen4exp.ple.head_offsets": Value.array(Kind.U64, range(16))}}),
        ("table.keys", {"tensors": {TABLE: floats(np.ones((9, 32)))}}),
        ("tensor.unused", {"tensors": {"blk.0.novelty": floats(np.ones(1))}}),
        ("tensor.unused", {"keys": {"qwen4exp.block_count": u32(2)}}),
        ("tensor.missing", {"without": "blk.1.ssm_a"}),
        ("model.shapes", {"tensors": {"blk.1.ssm_a": floats(np.ones(3))}}),
        ("model.shapes", {"keys": {"qwen4exp.rope.dimension_count": u32(2**31 - 1)}}),
        ("tensor.needs-float", {"tensors": {"blk.0.ssm_norm.weight": ("Q8_0", (32,), bytes(34))}}),
        ("tensor.not-finite", {"tensors": {"blk.1.ssm_a": floats([1, 2, np.inf, 4])}}),
        ("profile.damaged", {"keys": {"ggufkit.ngram_profile.data": text("AAAA")}}),
    ],
)
def test_each_rule_can_fail(model, rule, change):
    assert rule in findings(edited(model, **change))


def test_warnings_fail_only_when_asked_and_can_be_ignored(model):
    path = edited(model, {"general.alignment": u32(64), "tokenizer.ggml.bos_token_id": u32(5000)})
    path.write_bytes(path.read_bytes() + b"more")
    warnings = {"file.unusual-alignment", "file.trailing", "vocabulary.id"}
    assert set(findings(path, code=0)) == {*warnings, "manifest.absent"}
    findings(path, "--fail-on", "warning")
    findings(path, "--fail-on", "warning", *(f"--ignore={rule}" for rule in warnings), code=0)


def test_a_nan_scale_names_tensor_and_expert(model):
    tensor = quantized(model, "Q4_K").tensors["blk.2.ffn_gate_exps.weight"]
    patch("out.gguf", tensor.offset + 6 * 32 * tensor.row_bytes, b"\x00\x7e")
    assert (
        "blk.2.ffn_gate_exps.weight, expert 6, row 0" in findings("out.gguf")["tensor.not-finite"]
    )


def test_damage_to_a_paged_table_is_found_without_a_manifest(model):
    hot, cold = table_files(cluster(model, "out.gguf", "--table-type", "iq3")).paths
    Path("out.manifest.json").unlink()
    patch(cold, 4096 * 3, b"\x00\x7c")
    found = findings("out.gguf")
    assert (
        f"page 2 of {cold}" in found["tensor.not-finite"] and str(cold) in found["manifest.digest"]
    )
    flip(hot, 4096)
    assert "paged.index" in findings("out.gguf")
    cold.unlink()
    assert "paged.missing" in findings("out.gguf")


def test_a_shard_from_another_of_our_quants_is_found_without_a_manifest(model):
    metadata, tensors = parts_of(quantized(model, "Q8_0", output="q8.gguf").path)
    name = "blk.0.ssm_out.weight"
    write_gguf("out.gguf", metadata, tensors | {name: parts_of(model)[1][name]})
    assert name in findings("out.gguf")["shard.foreign"]


def test_a_release_from_another_tool_can_be_given_a_manifest(model):
    run("validate", model, "--write-manifest")
    assert not findings(model, "--fail-on", "note", code=0)
    assert "--force" in refusal("validate", model, "--write-manifest")
    flip(model, open_model(model).tensors[TABLE].offset, 1)
    assert "manifest.digest" in findings(model)
    edited(model, without="blk.1.ssm_a")
    run("validate", "out.gguf", "--write-manifest", code=1)
    assert not Path("out.manifest.json").exists()


def test_a_users_own_target_lists_tensors_and_repack_converts_just_those(model):
    old = types_of(quantized(model, "Q4_K", output="k.gguf").path)
    Path("importer.toml").write_text('rejected_types = ["q4_k"]')
    listed = run("validate", "k.gguf", "--target", "importer.toml", code=1).stdout
    assert (
        {name for name in old if f"] {name} is Q4_K" in listed}
        == {n for n in old if old[n] == "Q4_K"}
        != set()
    )
    run("repack", "k.gguf", "--target", "importer.toml", "-o", "out.gguf")
    assert types_of("out.gguf") == {
        n: "Q5_0" if kind == "Q4_K" else kind for n, kind in old.items()
    }
    run("validate", "out.gguf", "--target", "importer.toml")
    run("verify", "k.gguf", "out.gguf", "--tokens", 64)


def test_fused_matrices_are_taken_apart_exactly(model):
    Path("old.toml").write_text("fused = false")
    assert "target.layout" in findings(model, "--target", "old.toml")
    assert "exact" in run("repack", model, "--target", "old.toml", "-o", "out.gguf").stdout
    run("validate", "out.gguf", "--target", "old.toml")
    assert "identical logits" in run("verify", model, "out.gguf", "--tokens", 64).stdout
    run("restore", "out.gguf", "-o", "back")
    assert contents("back") == {"model.gguf": model.read_bytes()}


def test_an_architecture_that_the_engine_lacks_cannot_be_converted(model):
    assert "target.architecture" in findings(model, "--target", "llama.cpp-b9222")
    assert "lacks the architecture" in refusal("repack", model, "--target", "llama.cpp-b9222")


def test_json_and_junit_keep_their_shape_and_hostile_names_stay_text(model):
    path = edited(model, tensors={"a\x1b<b>&\udcff": floats(np.ones(1))})
    report = run_json("validate", path, "--junit", "report.xml", code=1)
    assert list(report) == ["format", "version", "tool", "command", "passed", "original", "models"]
    assert list(report["models"][0]) == ["passed", "model", "checks", "files", "kind"]
    assert list(report["models"][0]["checks"][0]) == [
        "name",
        "status",
        "summary",
        "findings",
        "measures",
    ]
    suite = ElementTree.parse("report.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("4", "1")
    assert r"a\x1b<b>&\udcff" in suite.find("testcase/failure").text
    run("validate", model, "--junit", "report.xml")
    assert "no JUnit report" in refusal("validate", model, "--junit", model)


def digests_of(model, code=0):
    return run_json("validate", model, code=code)["models"][0]["checks"][2]["status"]


@pytest.mark.parametrize(
    "options", [("--set", "a=b"), ("--max-size", "18M"), ("--cluster-ngrams",)]
)
def test_a_renamed_model_is_still_held_to_its_manifest(model, options):
    run("split" if "--max-size" in options else "repack", model, *options, "-o", "old.gguf")
    for path in (*Path().glob("old*.gguf"), Path("old.manifest.json")):
        path.rename(path.name.replace("old", "new"))
    renamed = min(Path().glob("new*.gguf"))
    assert digests_of(renamed) == "passed"
    run("restore", renamed, "--check")
    tensor = open_model(renamed).tensors["token_embd.weight"]
    patch(tensor.path, tensor.offset, bytes(5000))
    assert digests_of(renamed, code=1) == "failed"
    Path("new.manifest.json").unlink()
    assert digests_of(renamed) == "skipped"


def test_writing_the_manifest_again_loses_no_history_and_no_other_models_manifest(model):
    run("split", model, "--max-size", "18M", "-o", "set.gguf")
    before, first = contents(), min(Path().glob("set-*"))
    run("validate", first, "--write-manifest", "--force")
    assert contents() == before
    model.rename("set.gguf")
    assert f"belongs to {first}" in refusal("validate", "set.gguf", "--write-manifest", "--force")
    flip(first, open_model(first).tensors["token_embd.weight"].offset, 1)
    assert "as it now is" in run("validate", first, "--write-manifest", "--force").stderr
    assert digests_of(first) == "passed"
