"""No limit of `verify` depends on what an output says of itself, or on how damaged it is."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE, unfused_tensors
from tests.defects import low_rank, planted, scaled
from tests.gptq import gptq_file
from tests.helpers import (
    BEYOND_THE_RUNNER,
    CALIBRATION,
    FIXTURE,
    HELD_OUT,
    dense_parts,
    floats,
    parts_of,
    quantized,
    refusal,
    run,
    run_json,
    with_changes,
)

UP = "blk.1.ffn_up_exps.weight"
KEEP = "--table-type", "keep"
CALIBRATE = "--calibrate", CALIBRATION, "--calibrate-tokens", 1024


def changed(model, defect, names):
    parts = parts_of(model)
    return with_changes(parts, {}, {n: planted(parts[1][n], defect) for n in names}, "changed.gguf")


def with_claims(path, kind):
    """A copy whose keys claim calibration, an imatrix, and a coarse type on the way."""
    names = [name for name in unfused_tensors(open_model(Path(path))) if name != TABLE]
    steps = (f"{name}={step}" for name in names for step in ("IQ1_S", kind))
    claims = {
        "ggufkit.feedback": Value.array(Kind.STRING, names),
        "ggufkit.requantized": Value.array(Kind.STRING, steps),
        "quantize.imatrix.file": text("imatrix.gguf"),
    }
    return with_changes(parts_of(path), claims, path="claiming.gguf")


def errors(original, output, **options):
    """The id and the tensor of each."""
    (verdict,) = ggufkit.verify(original, output, skip="behaviour", **options).verdicts
    return {(f.id, f.message.partition(",")[0]) for f in verdict.findings if f.severity == "error"}


def max_kld(original, output):
    (verdict,) = ggufkit.verify(original, output, tokens=16).verdicts
    return verdict.checks[2].measures["max_kld"]


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    return gptq_file(FIXTURE, tmp_path_factory.mktemp("gptq") / "gptq.gguf")


@pytest.mark.parametrize(
    "how", [(), pytest.param(CALIBRATE, marks=pytest.mark.long)], ids=["plain", "calibrated"]
)
def test_a_change_of_low_rank_fails_in_every_matrix_whatever_the_keys_say(model, how):
    tensors = open_model(model).tensors.values()
    names = {t.name for t in tensors if "ffn_" in t.name and "hc_" not in t.name}
    names = {name for name in names if "gate_inp" not in name}
    output = quantized(changed(model, low_rank(0.25), names), "Q4_0", "--pure", *KEEP, *how).path
    found = errors(model, output)
    assert {name for _, name in found} == names
    assert errors(model, with_claims(output, "Q4_0")) == found


def shrunk_columns(values):
    values[..., 32:64] *= 0.6


def one_block_doubled(values):
    values[3, 9, :256] *= 2


@pytest.mark.parametrize("defect", [low_rank(0.03), shrunk_columns, one_block_doubled])
def test_claims_do_not_excuse_what_calibration_or_an_imatrix_could_do(model, defect):
    output = quantized(changed(model, defect, [UP]), "Q6_K", "--pure", *KEEP).path
    found = errors(model, output)
    assert {name for _, name in found} == {UP}
    assert errors(model, with_claims(output, "Q6_K")) == found


def test_a_tensor_that_keeps_its_type_must_keep_its_bytes_although_it_is_listed(model):
    output = with_claims(changed(model, scaled(1.0005), [UP]), "F16")
    assert errors(model, output) == {("data.bytes", UP)}


def test_a_fine_type_that_was_made_from_a_coarse_one_fails(model):
    run("repack", model, "--tensor-type", f"{UP}=Q4_0", "-o", "coarse.gguf")
    run("repack", "coarse.gguf", "--tensor-type", f"{UP}=F32", "-o", "fine.gguf")
    assert errors("coarse.gguf", "fine.gguf") == set()
    assert errors(model, "fine.gguf") == {("data.error", UP)}


@pytest.mark.long
def test_noise_does_not_excuse_a_wrong_scale(model):
    def defect(values):
        values *= 0.8
        low_rank(0.35)(values)

    output = quantized(changed(model, defect, [UP]), "Q4_0", *KEEP, *CALIBRATE).path
    assert {name for _, name in errors(model, with_claims(output, "Q4_0"))} == {UP}


def test_the_limit_on_divergence_is_the_same_for_a_damaged_file_and_a_claiming_one(model):
    sound = quantized(model, "IQ3_S", *KEEP, output="sound.gguf").path
    damaged = quantized(changed(model, low_rank(0.5), [UP]), "IQ3_S", *KEEP).path
    limits = {max_kld(model, each) for each in (sound, damaged, with_claims(sound, "IQ3_S"))}
    assert len(limits) == 1


def test_correct_rounding_that_ruins_a_model_fails():
    """A large output matrix makes this model so sure that each changed answer costs much."""
    metadata, tensors = dense_parts()
    size = metadata["tokenizer.ggml.tokens"].count, 32
    head = {"output.weight": floats(np.random.default_rng(0).normal(0, 100, size))}
    source = with_changes((metadata, tensors), {}, head, "source.gguf")
    run("quantize", source, "Q4_0", "--pure", "-o", "out.gguf")
    (verdict,) = ggufkit.verify(source, "out.gguf", tokens=256).verdicts
    assert [finding.id for finding in verdict.findings] == ["behaviour.kld"]


def test_the_limit_on_divergence_is_never_above_one(model):
    assert max_kld(model, quantized(model, "Q2_0", "--pure", *KEEP).path) == 1


def test_another_tools_calibrated_file_passes_by_its_products(gptq):
    data = run_json("verify", FIXTURE, gptq, "--tokens", 64)["models"][0]["checks"][1]
    assert "by their products on real inputs" in data["summary"]
    assert 0 < data["measures"]["shares"]["data.products"] < 1


def test_the_memory_limit_does_not_change_the_errors_of_products(gptq):
    def share(job):
        (verdict,) = ggufkit.verify(FIXTURE, gptq, skip="behaviour", job=job).verdicts
        return verdict.checks[1].measures["shares"]["data.products"]

    assert share(ggufkit.Job(1, "330MiB")) == pytest.approx(share(ggufkit.Job(2)))


@pytest.mark.long
def test_a_changed_expert_that_no_token_picks_is_tested_too(model):
    def one_expert(values):
        low_rank(0.25)(values[3:4])

    down, router = "blk.1.ffn_down_exps.weight", "blk.1.ffn_gate_inp.weight"
    metadata, tensors = parts_of(model)
    rows = np.frombuffer(tensors[router][2], np.float32).reshape(8, -1).copy()
    rows[:4] = rows[0]  # in a tie the first two are picked
    tied = {router: (*tensors[router][:2], rows.tobytes())}
    source = with_changes((metadata, tensors), {}, tied, "source.gguf")
    output = gptq_file(changed(source, one_expert, [down]), "out.gguf")
    (verdict,) = ggufkit.verify(source, output, skip="behaviour").verdicts
    (finding,) = verdict.findings
    assert finding.message.startswith(f"{down}, expert 3,") and finding.id == "data.products"


@pytest.mark.parametrize("offset", [True, False], ids=["offset in its row", "alone"])
def test_a_block_as_far_off_as_a_damaged_one_passes_only_if_its_row_makes_up_for_it(offset):
    """The first two blocks of each row of ffn_down get the same inputs."""
    random, down = np.random.default_rng(0), "blk.0.ffn_down.weight"
    gate, up, weights = random.normal(0, 0.1, (3, 512, 32))
    gate[32:64], up[32:64], weights = gate[:32], up[:32], weights.reshape(32, 512)

    def model(path):
        matrices = {"blk.0.ffn_gate.weight": floats(gate), "blk.0.ffn_up.weight": floats(up)}
        matrices[down] = "F16", (512, 32), weights.astype(np.float16).tobytes()
        return with_changes(dense_parts(feed_forward_length=512), {}, matrices, path)

    source, error = model("source.gguf"), random.normal(0, 0.25, 32)
    weights[9, :32] += error
    weights[9, 32:64] -= error * offset
    output = gptq_file(model("moved.gguf"), "out.gguf")
    (verdict,) = ggufkit.verify(source, output, skip="behaviour").verdicts
    assert "data.error" in verdict.checks[1].measures["shares"]
    damaged = [f.message.partition(", in ")[0] for f in verdict.findings if f.id == "data.error"]
    assert damaged == ([] if offset else [f"{down}, row 9"])
    assert verdict.passed == offset


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (BEYOND_THE_RUNNER, "the reference runner lacks attention to later tokens"),
        ({"qwen4exp.nextn_predict_layers": u32(1)}, "no input was multiplied by it"),
    ],
    ids=["no runner", "an MTP block"],
)
def test_calibrated_weights_that_get_no_inputs_fail_and_the_cause_is_named(gptq, keys, cause):
    source = with_changes(parts_of(FIXTURE), keys, path="source.gguf")
    words = "verify", source, with_changes(parts_of(gptq), keys), "--skip", "behaviour"
    assert cause in run(*words, code=1).stdout
    run(*words, "--ignore", "data.order", "--ignore", "data.noise", "--ignore", "data.error")


def test_a_report_names_the_text_only_if_it_is_public(model):
    def name(*options):
        words = "verify", model, "out.gguf", "--tokens", 16, *options
        return run_json(*words)["models"][0]["checks"][2]["measures"]["text"]

    quantized(model, "Q8_0", *KEEP)
    assert name() is None and name("--text", HELD_OUT) == "a private text"
    assert name("--text", HELD_OUT, "--public-corpus") == "held-out.txt"
    assert "without --text" in refusal("verify", model, "out.gguf", "--public-corpus")


def test_a_finding_does_not_show_a_value_that_was_removed(model):
    source = with_changes(parts_of(model), {"general.author": text("Secret")}, path="source.gguf")
    report = run("verify", source, model, "--skip", "behaviour", code=1).stdout
    assert "general.author is absent" in report and "Secret" not in report
