"""`--rotate`, and what other commands make of a rotated source."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.container.metadata import u32
from ggufkit.container.model import open_model
from ggufkit.llamacpp.rotation import rotation_of
from ggufkit.runner.model import Runner
from ggufkit.runner.weights import Weights
from tests.helpers import (
    CALIBRATION,
    FIXTURES,
    dense_parts,
    imatrix_for,
    parts_of,
    put,
    quantized,
    refusal,
    run,
    run_json,
    tensor_bytes,
    types_of,
    with_changes,
    write_gguf,
)
from tests.rotation import llama, rotated_parts

Q, GUARD = "blk.0.attn_q.weight", "blk.0.attn_q.input_scale"


def logits(path):
    runner = Runner(open_model(Path(path)))
    return runner.logits(runner.hidden(np.arange(40)[None]))


def measured_imatrix(source):
    run("profile", source, "--calibrate", CALIBRATION, "--calibrate-tokens", 512, "-o", "p.profile")
    run("export", source, "--profile", "p.profile", "--format", "imatrix", "-o", "imatrix.gguf")
    return "imatrix.gguf"


def passes(original, output):
    return ggufkit.verify(original, output, tokens=128, context=64).passed


@pytest.mark.parametrize(("kind", "error"), [("F32", 1e-4), ("F16", 0.02), ("BF16", 0.2)])
def test_a_rotated_float_model_has_other_weights_and_the_same_logits(kind, error):
    source = llama()
    plain, rotated = (
        quantized(source, kind, output="plain.gguf"),
        quantized(source, kind, "--rotate"),
    )
    assert Q in rotation_of(rotated) and rotated.tensors[GUARD].type.name == "F8_E4M3"
    assert tensor_bytes(plain.tensors[Q]) != tensor_bytes(rotated.tensors[Q])
    assert np.abs(logits("out.gguf") - logits(source)).max() < error
    assert passes(source, "out.gguf")
    run("validate", "out.gguf", "--target", "llama.cpp", "--fail-on", "warning")


@pytest.mark.parametrize("options", [{"signs": False}, {"embeddings": True}, {"block": 128}])
def test_the_runner_runs_another_tools_rotation(options):
    write_gguf("theirs.gguf", *rotated_parts(source := llama(), **options))
    assert np.abs(logits("theirs.gguf") - logits(source)).max() < 0.02


def test_each_rung_of_a_sharded_ladder_has_the_bytes_of_its_own_run_on_one_thread():
    source = llama()
    imatrix = measured_imatrix(source)
    options = "--rotate", "--imatrix", imatrix
    run("quantize", source, "F16", "Q4_0", "int4", *options, "--max-size", "600K", "-o", "all")
    for kind in ("F16", "Q4_0", "int4"):
        quantized(source, kind, *options, "--threads", 1)
        first, *_ = sorted(Path("all").glob(f"llama-{kind}*.gguf"))
        assert parts_of(first)[1] == parts_of("out.gguf")[1]
        assert passes(source, first)


def test_a_size_counts_the_keys_and_the_guard():
    source = llama()
    least = ggufkit.plan_repack(source, "o.gguf", ggufkit.Options(size="least", rotate=True))
    for cap in (least.choice["cap"], least.choice["cap"] + 50_000, source.stat().st_size):
        run("quantize", source, "--size", cap, "--rotate", "-o", f"{cap}.gguf")
        assert sum(path.stat().st_size for path in Path().glob(f"{cap}.*")) <= cap
        assert GUARD in types_of(f"{cap}.gguf") and passes(source, f"{cap}.gguf")


def test_a_budget_samples_the_errors_of_rotated_rows():
    """Rotating spreads a large column over its block, which makes 4 bits lose much less."""
    metadata, tensors = parts_of(llama())
    for name, (kind, shape, data) in tensors.items():
        if name.startswith("blk.") and shape[1:]:
            values = np.frombuffer(data, np.float16).copy()
            values[::32] *= 8
            tensors[name] = kind, shape, values.tobytes()
    source = write_gguf("peaks.gguf", metadata, tensors)
    plain, rotated = (
        ggufkit.plan_repack(source, "o.gguf", ggufkit.Options(size="least", rotate=rotate))
        for rotate in (False, True)
    )
    assert rotated.choice["kl_divergence"] < 0.95 * plain.choice["kl_divergence"]


def test_an_imatrix_lowers_the_error_of_a_rotated_model_and_its_predicted_loss():
    options = "--rotate", "--imatrix", measured_imatrix(source := llama())
    rows, errors, losses = Weights(open_model(source)).rows(Q), [], []
    sums = Weights(open_model(Path("imatrix.gguf"))).vector(f"{Q}.in_sum2")
    for given in (options, options[:1], options[1:]):
        weights = Weights(quantized(source, "Q4_0", *given))
        errors.append(np.square(weights.rotation.undo(Q, weights.rows(Q)) - rows).sum(0) @ sums)
        assert passes(source, "out.gguf")
        plan = run_json("quantize", source, "--bpw", 5.5, *given, "--dry-run")
        losses.append(plan["outputs"][0]["choice"]["kl_divergence"])
    assert errors[0] < 0.5 * errors[1] and errors[0] < errors[2] and losses[0] < losses[1]


def test_the_imatrix_of_a_rotated_source_counts_only_by_its_mean_over_each_block():
    """That mean is the same whether the imatrix was made before or after rotating."""
    run("repack", llama(), "--rotate", "-o", "rotated.gguf")

    def bytes_with(sums):
        imatrix = imatrix_for("rotated.gguf", sums=lambda shape: sums(np.arange(shape[1]))[None])
        output = quantized("rotated.gguf", "Q4_K", "--imatrix", imatrix)
        return tensor_bytes(output.tensors["blk.0.ffn_down.weight"])

    even = bytes_with(lambda column: 4.0 ** (column // 64))
    assert even == bytes_with(lambda column: 4.0 ** (column // 64) * (0.5 + column % 2))
    assert even != bytes_with(lambda column: 4.0 ** -(column // 64))


def test_a_quantized_matrix_that_keeps_its_type_is_copied():
    source = quantized(llama(), "Q8_0", output="q8.gguf")
    output = quantized("q8.gguf", "Q4_0", "--rotate", "--tensor-type", "attn_q=keep")
    assert Q not in rotation_of(output) and "blk.0.attn_k.weight" in rotation_of(output)
    assert tensor_bytes(output.tensors[Q]) == tensor_bytes(source.tensors[Q])
    assert passes("q8.gguf", "out.gguf")
    assert "--rotate has no effect" in refusal("repack", "q8.gguf", "--rotate", "-o", "no.gguf")


def test_mtp_blocks_are_not_rotated():
    source = with_changes(parts_of(llama()), {"llama.nextn_predict_layers": u32(1)}, path="m.gguf")
    names = rotation_of(quantized(source, "Q8_0", "--rotate")).names
    assert Q in names and not any(name.startswith("blk.1.") for name in names)


def test_a_rotated_source_keeps_its_rotation():
    run("repack", source := llama(), "--rotate", "-o", "rotated.gguf")
    rotation = rotation_of(open_model(Path("rotated.gguf")))
    assert rotation_of(quantized("rotated.gguf", "Q4_0", "--target", "llama.cpp")) == rotation
    assert passes("rotated.gguf", "out.gguf") and passes(source, "out.gguf")
    run("split", "rotated.gguf", "--max-size", "600K", "-o", "part.gguf")
    run("merge", min(Path().glob("part-*.gguf")), "-o", "whole.gguf")
    assert np.array_equal(logits("whole.gguf"), logits("rotated.gguf"))
    assert "rotated already" in refusal("quantize", "rotated.gguf", "Q4_0", "--rotate")


def test_types_come_from_a_rotated_quant():
    quantized(source := llama(), "Q4_K_M", "--rotate", output="donor.gguf")
    run("quantize", source, "--types-from", "donor.gguf", "--rotate", "-o", "out.gguf")
    assert parts_of("out.gguf")[1] == parts_of("donor.gguf")[1]


def test_a_quant_of_an_unguarded_source_gets_a_guard_and_an_exact_copy_does_not():
    theirs = write_gguf("theirs.gguf", *rotated_parts(llama()))
    assert GUARD in quantized(theirs, "Q8_0").tensors and passes(theirs, "out.gguf")
    run("repack", theirs, "--set", "general.name=copy", "-o", "copy.gguf")
    assert types_of("copy.gguf") == types_of(theirs)


def test_a_target_that_rotates_but_lacks_the_guards_type_gets_no_guard():
    put("fork.toml", 'rotated = true\nrejected_types = ["F8_E4M3"]\n')
    output = quantized(llama(), "Q8_0", "--rotate", "--target", "fork.toml")
    assert rotation_of(output) and GUARD not in output.tensors
    run("validate", "out.gguf", "--target", "fork.toml")


@pytest.mark.parametrize("target", ["ollama", "llama.cpp-b9222", FIXTURES / "v1" / "target.toml"])
def test_a_target_that_lacks_the_feature_is_refused(target):
    source = llama()
    assert "Leave out --rotate" in refusal(
        "quantize", source, "Q8_0", "--rotate", "--target", target
    )
    quantized(source, "Q8_0", "--rotate")
    assert "without --rotate" in refusal("repack", "out.gguf", "--target", target)
    report = ggufkit.validate("out.gguf", target=target)
    assert [finding.id for finding in report.verdicts[0].findings] == ["target.layout"]


def test_what_cannot_be_rotated_is_refused(model):
    assert "rotates only models of llama" in refusal("quantize", model, "Q8_0", "--rotate")
    narrow = with_changes(dense_parts(), tensors={"blk.0.ffn_down.weight": (8, 32)})
    assert "no matrix whose width" in refusal("quantize", narrow, "Q8_0", "--rotate")


def test_commands_say_that_a_rotated_model_needs_a_recent_build():
    said = run("quantize", source := llama(), "Q8_0", "--rotate", "-o", "out.gguf").stdout
    assert "needs a recent llama.cpp" in said and "--max-kld" not in said
    assert "needs a recent llama.cpp" in run("inspect", "out.gguf").stdout
    assert [run_json("inspect", path)["rotated"] for path in (source, "out.gguf")] == [False, True]
    card = run("verify", source, "out.gguf", "--markdown", "--no-greedy").stdout
    assert "need a recent llama.cpp" in card
    exporting = "export", "out.gguf", "--format", "modelfile", "-o", "Modelfile"
    assert "cannot run the rotated weights" in refusal(*exporting)
