from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.check import table_rows
from ggufkit.container.model import open_model
from ggufkit.runner.model import Runner
from tests.helpers import (
    BEYOND_THE_RUNNER,
    HELD_OUT,
    cluster,
    flip,
    imatrix_for,
    parts_of,
    patch,
    quantized,
    refusal,
    run,
    run_json,
    table_files,
    with_changes,
    write_gguf,
)  # fmt: skip

UP = "blk.1.ffn_up_exps.weight"
FEW = "--tokens", 64


def behaviour(*words, code=0):
    return run_json("verify", *words, code=code)["models"][0]["checks"][2]


def failure(*options):
    Path("out.manifest.json").unlink(missing_ok=True)
    return run("verify", "model.gguf", "out.gguf", *options, code=1).stdout


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


def skewed(model, spread):
    return imatrix_for(
        model, sums=lambda shape: np.random.default_rng(0).lognormal(0, spread, shape)
    )


def assert_passes_until_a_block_is_damaged(output):
    """One block gets random bytes, and then zeros."""
    tensor = output.tensors[UP]
    run("verify", "model.gguf", "out.gguf", "--skip", "behaviour")
    row, size = tensor.offset + (3 * 32 + 9) * tensor.row_bytes, tensor.type.size
    for damage in (np.random.default_rng(0).bytes(size - 8), bytes(size)):
        patch("out.gguf", row + (size - len(damage)) // 2, damage)
        report = failure("--skip", "behaviour")
        assert f"[data.error] {UP}, expert 3, row 9, in out.gguf," in report


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", *long("Q6_K", "IQ4_NL", "IQ3_S", "IQ3_XXS")])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
def test_one_damaged_block_is_found_and_a_sound_model_passes(model, kind, weighted):
    options = ("--imatrix", skewed(model, 4)) if weighted else ()
    if not weighted and kind == "IQ3_XXS":  # It needs an imatrix, so it gets an even one.
        options = "--imatrix", imatrix_for(model)
    assert_passes_until_a_block_is_damaged(quantized(model, kind, *options))


@pytest.mark.long
@pytest.mark.parametrize(
    "kind", "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_M Q2_0 Q2_K Q3_K MXFP4 Q4_1 Q5_K Q5_1".split()
)
def test_one_damaged_block_is_found_in_each_type_that_mixes_use(model, kind):
    output = quantized(model, kind, "--pure", "--imatrix", skewed(model, 3))
    assert_passes_until_a_block_is_damaged(output)


@pytest.mark.parametrize("kind", ["Q5_0", *long("IQ2_M")])
def test_one_damaged_block_is_found_in_a_calibrated_file(model, kind):
    output = quantized(model, kind, "--calibrate", HELD_OUT, "--calibrate-tokens", 512)
    assert_passes_until_a_block_is_damaged(output)


def test_the_manifest_catches_damage_that_is_within_a_types_error(model):
    flip("out.gguf", quantized(model, "Q8_0").tensors[UP].offset + 5, 1)
    assert "[manifest.digest] out.gguf" in run("verify", model, "out.gguf", *FEW, code=1).stdout


@pytest.mark.parametrize("small", [False, True], ids=["one sweep", "many"])
def test_a_damaged_block_in_a_packed_page_is_found(model, small, monkeypatch):
    if small:
        real = table_rows.compare_rounded
        monkeypatch.setattr(
            table_rows, "compare_rounded", lambda a, b, memory, *rest: real(a, b, 1, *rest)
        )
    cold = table_files(
        cluster(model, "out.gguf", "--table-type", "iq3", "--hot-type", "Q8_0")
    ).paths[1]
    run("verify", model, "out.gguf", "--skip", "behaviour")
    patch(cold, 4096 * 8 + 110 * 5, bytes(110))
    assert f"in page 7 of {cold}, has a block" in failure("--skip", "behaviour")


def test_a_router_that_no_longer_matches_its_experts_fails_both_levels(model):
    metadata, tensors = parts_of(quantized(model, "Q8_0").path)
    for part in ("gate", "up", "down"):
        kind, shape, stored = tensors[f"blk.1.ffn_{part}_exps.weight"]
        tensors[f"blk.1.ffn_{part}_exps.weight"] = (
            kind,
            shape,
            np.roll(bytearray(stored), len(stored) // 8),
        )
    write_gguf("out.gguf", metadata, tensors)
    report = failure("--max-kld", 0.002, *FEW)
    assert f"[data.error] {UP}, expert" in report and "[behaviour.kld]" in report


def test_a_shard_from_another_quant_fails(model):
    run("split", model, "--max-size", "11M", "-o", "a.gguf")
    shard = Path("a-00002-of-00003.gguf")
    run("repack", shard, "--table-type", "Q8_0", "-o", "b.gguf")
    Path("b-00002-of-00003.gguf").replace(shard)
    assert "[shard.foreign]" in run("verify", model, shard, *FEW, code=1).stdout


def test_a_type_that_no_key_declares_is_named(model):
    tensors = parts_of(quantized(model, "Q8_0").path)[1]
    with_changes(parts_of(model), {}, {UP: tensors[UP]})
    assert f"[data.type] {UP} in out.gguf is Q8_0" in failure("--skip", "behaviour")


def test_behaviour_is_measured_and_held_to_the_limit(model):
    run("repack", model, "--tensor-type", r"blk\.[12]=iq3", "-o", "out.gguf")
    text = "--text", HELD_OUT, "--tokens", 512, "--ctx", 128
    found = behaviour(model, "out.gguf", *text)["measures"]
    assert 0 < found["mean_kld"] < found["p99_kld"] and found["mean_kld"] < found["max_kld"]
    assert 0.7 < found["top1_agreement"] < 1 and 0.95 < found["perplexity_ratio"] < 1.1
    assert (found["first_diverging_layer"], found["layer_errors"][0]) == (1, 0)
    assert found["tokens"] == 4 * 63
    assert "[behaviour.kld]" in failure("--max-kld", found["mean_kld"] / 2, *text)


@pytest.mark.long
def test_by_default_the_second_halves_of_four_contexts_of_512_tokens_are_scored(model):
    found = behaviour(model, quantized(model, "Q8_0").path, "--text", HELD_OUT)["measures"]
    assert (found["tokens"], found["context"]) == (4 * 255, 512)


def test_an_exact_output_must_agree_exactly(model):
    assert "identical logits" in behaviour(model, cluster(model), *FEW)["summary"]
    flip("out.gguf", open_model(Path("out.gguf")).tensors["blk.2.attn_q_norm.weight"].offset, 0x40)
    assert "an exact output computes other values, from layer 2" in failure("--skip", "data", *FEW)


def test_a_changed_output_matrix_shows_although_every_layer_agrees(model):
    metadata, tensors = parts_of(model)
    kind, shape, stored = tensors["token_embd.weight"]
    write_gguf("untied.gguf", metadata, tensors | {"output.weight": (kind, shape, stored)})
    changed = kind, shape, bytes(64) + stored[64:]
    write_gguf("out.gguf", metadata, tensors | {"output.weight": changed})
    report = run("verify", "untied.gguf", "out.gguf", "--skip", "data", *FEW, code=1).stdout
    assert "an exact output computes other values, at the output" in report


def test_the_original_is_run_once_for_all_outputs(model, monkeypatch):
    outputs = [quantized(model, kind, output=f"{kind}.gguf").path for kind in ("Q8_0", "Q4_0")]
    run("repack", model, "--table-only", "--table-type", "int4", "-o", "table.gguf")
    runs, real = [], Runner.hidden
    monkeypatch.setattr(
        Runner, "hidden", lambda self, *a, **k: runs.append(self) or real(self, *a, **k)
    )
    report = ggufkit.verify(model, [*outputs, "table.gguf"], tokens=64)
    assert report.passed and len(runs) == len(set(runs)) == 4
    assert all(verdict.checks[2].measures["mean_kld"] > 0 for verdict in report.verdicts)


def test_without_a_runner_only_a_lossy_output_fails_and_the_way_out_is_named(model):
    source = with_changes(parts_of(model), BEYOND_THE_RUNNER, path="source.gguf")
    assert behaviour(source, cluster(source, "exact.gguf"))["status"] == "skipped"
    run("repack", source, "--table-type", "int4", "-o", "out.gguf")
    check = behaviour(source, "out.gguf", code=1)
    assert check["summary"].startswith("not checked: the reference runner lacks")
    assert "Add --engine DIR" in check["findings"][0]["message"]
    run("verify", source, "out.gguf", "--skip", "behaviour")


def test_bad_usage_is_not_a_defect(model):
    Path("short.txt").write_text("Hi")
    assert "does not exist" in refusal("verify", model, "absent.gguf")
    assert "longer --text" in refusal("verify", model, cluster(model), "--text", "short.txt")
    assert "but not all" in refusal(
        "verify", model, "out.gguf", *("--skip=structure", "--skip=data", "--skip=behaviour")
    )
