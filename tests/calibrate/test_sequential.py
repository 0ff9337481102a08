"""Each matrix makes up for the errors before it, and `verify` can tell that from damage."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.calibrate import compensation, sequential
from ggufkit.calibrate.gptq import spans_of
from ggufkit.calibrate.sample import sample_of
from ggufkit.check.products import ProductErrors, _repayments
from ggufkit.container.metadata import u32
from ggufkit.container.model import open_model
from ggufkit.llamacpp.rotation import rotation_of
from ggufkit.runner.model import Runner
from ggufkit.text.corpus import AUTO_TEXT, Corpus, read_auto_text
from ggufkit.text.tokenizer import Tokenizer
from tests.defects import low_rank, planted, scaled
from tests.helpers import (
    CALIBRATION,
    FIXTURE,
    HELD_OUT,
    dense_parts,
    floats,
    moe_model,
    parts_of,
    put,
    quantized,
    refusal,
    with_changes,
    write_gguf,
)
from tests.rotation import llama, rotated_parts

TEXT = "--calibrate", CALIBRATION, "--calibrate-tokens", 2048


def error_of(source, output, average=np.mean):
    """Return the squared error of a token's last hidden state, on held-out text."""
    models = [open_model(Path(each)) for each in (source, output)]
    tokens = Tokenizer(models[0]).encode(HELD_OUT.read_text()[:4000])[:512].reshape(4, -1)
    old, new = (Runner(model).hidden(tokens) for model in models)
    return average(np.square(new - old).sum(axis=-1)) / np.square(old).sum(axis=-1).mean()


def failures(source, output):
    (verdict,) = ggufkit.verify(source, output, skip="behaviour").verdicts
    return {each.message.partition(",")[0] for each in verdict.findings if each.severity == "error"}


def unshifted(*words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compensation.Regression, "fit", lambda self, cross: 0 * cross[0])
        return quantized(*words, output="unshifted.gguf").path


def test_fine_matrices_make_up_for_a_coarse_one_and_verify_takes_only_that():
    source, last = llama(), "blk.1.attn_output.weight"
    words = source, "Q8_0", "--tensor-type", r"blk\.0\.(attn_v|ffn_down)=Q2_0", *TEXT
    output = quantized(*words).path
    assert error_of(source, output) < 0.8 * error_of(source, unshifted(*words))
    assert failures(source, output) == set()

    # A random change as large as that shift repays nothing.
    old, new = (Runner(open_model(each)).weights.rows(last) for each in (source, output))
    size = np.linalg.norm(new - old) / np.linalg.norm(old)
    assert size > 0.012  # Rounding to Q8_0 leaves 0.006.
    parts = parts_of(source)
    changed = with_changes(parts, {}, {last: planted(parts[1][last], low_rank(size, 64))}, "c.gguf")
    plain = parts_of(quantized(changed, "Q8_0", output="plain.gguf").path)[1][last]
    assert failures(source, with_changes(parts_of(output), {}, {last: plain}, "d.gguf")) == {last}


@pytest.mark.parametrize("flags", [(), ("--rotate",)], ids=["plain", "rotated"])
def test_damage_does_not_get_the_shifted_matrices_after_it_blamed(flags):
    source, victim = llama(), "blk.0.ffn_up.weight"
    words = "Q8_0", "--tensor-type", r"blk\.0\.(attn_v|ffn_down)=Q4_0", *TEXT, *flags
    parts = parts_of(source)
    changed = with_changes(parts, {}, {victim: planted(parts[1][victim], scaled(3))}, "c.gguf")
    wrong = parts_of(quantized(changed, *words, output="wrong.gguf").path)[1][victim]
    sound = parts_of(quantized(source, *words).path)
    assert failures(source, with_changes(sound, {}, {victim: wrong}, "d.gguf")) == {victim}


@pytest.mark.parametrize("is_shift", [True, False])
def test_outlier_channels_neither_hide_a_small_shift_nor_excuse_another_change(is_shift):
    rng = np.random.default_rng(0)
    z, shift, other = (rng.standard_normal((n, 64), np.float32) for n in (512, 256, 256))
    drift = z @ shift.T + 40 * rng.standard_normal((512, 256), np.float32)
    drift[:, :4] *= 300 * rng.standard_normal((512, 4), np.float32)
    pairs = [compensation.Pair(z, 0 * z, drift)]
    change, repaid = _repayments(pairs, 0 * shift, shift if is_shift else other, slice(None))
    found = ProductErrors(change=change.sum(), repaid=repaid.sum(), variance=256 * repaid.var())
    assert found.unpaid == (0 if is_shift else 1)


@pytest.mark.parametrize("make", [llama, lambda: FIXTURE], ids=["dense", "shared experts"])
def test_keeping_results_between_runs_of_a_block_changes_no_byte(make, monkeypatch):
    words = make(), "Q4_0", "--calibrate", CALIBRATION, "--calibrate-tokens", 256
    kept = quantized(*words).path.read_bytes()
    forgetful = property(lambda self: {}, lambda self, value: None)
    monkeypatch.setattr(sequential._RoundedStream, "_kept", forgetful, raising=False)
    assert quantized(*words, output="again.gguf").path.read_bytes() == kept


def llama_with_experts():
    metadata, tensors = parts_of(llama())
    random = np.random.default_rng(0)
    for block in range(2):
        tensors[f"blk.{block}.ffn_gate_inp.weight"] = floats(random.normal(0, 0.05, (4, 128)))
        for stem in (f"blk.{block}.ffn_{each}" for each in ("gate", "up", "down")):
            shape = *tensors.pop(f"{stem}.weight")[1], 4
            values = random.normal(0, 0.05, shape[::-1]).astype(np.float16)
            tensors[f"{stem}_exps.weight"] = "F16", shape, values.tobytes()
    keys = {"llama.expert_count": u32(4), "llama.expert_used_count": u32(2)}
    return write_gguf("experts.gguf", metadata | keys, tensors)


@pytest.mark.parametrize("experts", ["(gate|up)_exps", "down_exps"])
def test_experts_make_up_for_a_coarse_matrix_before_them(experts):
    source, rules = llama_with_experts(), (f"{experts}=Q5_0", r"blk\.0\.attn_v=Q2_0", ".=keep")
    words = source, "Q5_0", *(word for rule in rules for word in ("--tensor-type", rule)), *TEXT
    # The few tokens that pick other experts would decide a mean.
    shifted, plain = (
        error_of(source, each, np.median) for each in (quantized(*words).path, unshifted(*words))
    )
    assert shifted < 0.95 * plain and failures(source, "out.gguf") == set()


@pytest.mark.long
def test_the_shifted_experts_of_a_trained_model_pass_verify():
    assert failures(FIXTURE, quantized(FIXTURE, "Q2_K", *TEXT).path) == set()


def test_rotating_and_calibrating_gain_together():
    source = llama()
    ways = {"rotated": ("--rotate",), "calibrated": TEXT, "both": ("--rotate", *TEXT)}
    errors = {
        name: error_of(
            source, quantized(source, "Q4_0", "--pure", *way, output=f"{name}.gguf").path
        )
        for name, way in ways.items()
    }
    assert errors["both"] < 0.9 * min(errors["rotated"], errors["calibrated"])
    assert failures(source, "both.gguf") == set()


def test_a_rotated_source_keeps_its_rotation_and_is_calibrated_as_well_as_its_original():
    source = llama()
    theirs = write_gguf("theirs.gguf", *rotated_parts(source, block=64))
    output = quantized(theirs, "Q4_0", *TEXT)
    assert rotation_of(output) == rotation_of(open_model(theirs))
    own = quantized(source, "Q4_0", "--rotate", *TEXT, output="own.gguf")
    assert error_of(source, output.path) < 1.2 * error_of(source, own.path)


@pytest.mark.long
def test_a_rotated_matrix_of_several_spans_is_rounded_in_each():
    width, random = 4352, np.random.default_rng(0)
    shapes = {"gate": (width, 32), "up": (width, 32), "down": (32, width)}
    wide = {f"blk.0.ffn_{n}.weight": floats(random.normal(0, 0.1, s)) for n, s in shapes.items()}
    source = with_changes(dense_parts(feed_forward_length=width), {}, wide, "wide.gguf")
    assert len(spans_of(width)) == 2
    plain = quantized(source, "Q4_0", "--rotate", output="plain.gguf").path
    output = quantized(source, "Q4_0", "--rotate", *TEXT).path
    assert error_of(source, output) < 0.8 * error_of(source, plain)


def test_an_engine_is_refused_where_it_has_no_effect_or_is_none():
    words = "quantize", FIXTURE, "Q4_0", "--engine", "."
    assert "without --calibrate" in refusal(*words)
    assert "without --calibrate" in refusal(
        "profile", FIXTURE, "--corpus", HELD_OUT, "-o", "p", *words[3:]
    )
    assert "has no program of llama.cpp's" in refusal(*words, *TEXT)


@pytest.mark.parametrize(("experts", "tokens"), [(8, 16384), (64, 40960), (512, 65536)])
def test_the_default_sample_grows_with_the_experts_that_share_it(experts, tokens):
    keys, tensors = parts_of(moe_model(experts=experts))
    vocabulary = {key: value for key, value in dense_parts()[0].items() if "token" in key}
    model = open_model(write_gguf("m.gguf", keys | vocabulary, tensors))
    put("long.txt", 8 * CALIBRATION.read_text())
    assert sample_of(model, Corpus((Path("long.txt"),)), None, ggufkit.Job()).windows.size == tokens


def test_a_window_in_which_a_chat_begins_starts_with_that_chat():
    model = open_model(FIXTURE)
    tokenizer = Tokenizer(model)
    opening = read_auto_text("chat", tokenizer)[:2].tobytes()
    sample = sample_of(model, Corpus((AUTO_TEXT,)), 6144, ggufkit.Job())
    with_chats = [each.tobytes() for each in sample.windows if opening in each.tobytes()]
    assert len(with_chats) > 2 and all(each.startswith(opening) for each in with_chats)
    # There are as many probes as windows here, each from the start of one as it was sampled.
    assert sum(each.tobytes().startswith(opening) for each in sample.probes) < len(with_chats)
