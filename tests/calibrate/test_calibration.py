import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.calibrate.activations import LayerPass
from ggufkit.calibrate.gptq import spans_of
from ggufkit.container.metadata import text
from ggufkit.container.model import open_model
from ggufkit.container.tensors import block_of
from ggufkit.quant.imatrix import read_imatrix
from ggufkit.runner.model import Runner
from ggufkit.table.profile import read_profile
from ggufkit.text.tokenizer import Tokenizer
from oracles import random_models
from tests.helpers import (
    CALIBRATION,
    FIXTURE,
    HELD_OUT,
    contents,
    flip,
    floats,
    listing,
    moe_model,
    parts_of,
    put,
    quantized,
    refusal,
    run,
    types_of,
    write_gguf,
)

BRIEFLY = ("--calibrate", CALIBRATION, "--calibrate-tokens", 64)
WELL = ("--calibrate", CALIBRATION, "--calibrate-tokens", 2048)


def fixture_profile(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("measured") / "p.profile"
    run("profile", FIXTURE, *text, "-o", path)
    return path


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return fixture_profile(tmp_path_factory, BRIEFLY)


@pytest.fixture(scope="module")
def good_profile(tmp_path_factory):
    return fixture_profile(tmp_path_factory, WELL)


def log_probabilities(path):
    model = open_model(Path(path))
    runner, tokens = Runner(model), Tokenizer(model).encode(HELD_OUT.read_text())[:2048]
    logits = np.concatenate([*map(runner.logits, runner.hidden(tokens.reshape(-1, 256)))])
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def divergence(path):
    """Return the mean KL divergence from the fixture, without the worst 1% of the tokens. One token
    can lose as much as hundreds of others, and which one does depends on the CPU's rounding."""
    old, new = log_probabilities(FIXTURE), log_probabilities(path)
    losses = np.sort((np.exp(old) * (old - new)).sum(axis=1))
    return losses[: -len(losses) // 100].mean()


@pytest.mark.long
def test_gptq_loses_less_than_plain_rounding():
    plain = quantized(FIXTURE, "Q4_0", output="plain.gguf")
    own = quantized(FIXTURE, "Q4_0", "--calibrate", CALIBRATION, "--calibrate-tokens", 4096)
    assert divergence(own.path) < 0.8 * divergence(plain.path)


@pytest.mark.long
def test_each_kind_of_evidence_gives_a_better_model_of_one_size(good_profile):
    run("export", FIXTURE, "--profile", good_profile, "--format", "imatrix", "-o", "i.gguf")
    losses = []
    for evidence in (
        ("--imatrix", "i.gguf"),
        ("--profile", good_profile),
        ("--profile", good_profile, *WELL),
    ):
        said = run("quantize", FIXTURE, "--bpw", 4, *evidence, "-o", "o.gguf", "--force").stdout
        losses.append(divergence("o.gguf"))
    assert losses == sorted(losses, reverse=True) and losses[2] < 0.7 * losses[0]
    predicted = float(re.search(r"\d\.\d\d +(0\.\d+), ", said)[1])
    assert 0.5 < predicted / losses[2] < 2
    assert ggufkit.verify(FIXTURE, "o.gguf").passed


@pytest.mark.long
def test_a_mix_that_needs_an_imatrix_takes_a_calibration_and_gains_by_it(good_profile):
    rival = quantized(FIXTURE, "IQ2_M", "--profile", good_profile, output="rival.gguf")
    own = quantized(FIXTURE, "IQ2_M", *WELL)
    assert types_of(own.path) == types_of(rival.path) and "ggufkit.feedback" not in rival.keys
    assert divergence(own.path) < 0.8 * divergence(rival.path)
    errors = json.loads(Path("out.manifest.json").read_text())["errors"]["tensors"]
    assert all(0 < each["error"] < 0.6 for each in errors.values())


@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_bytes_depend_on_neither_threads_nor_memory_nor_other_rungs(
    small, limit_workers, trained
):
    source, bpw = (FIXTURE, 4) if trained else (small, 6)
    text = ("--calibrate", CALIBRATION, "--calibrate-tokens", 1024)
    common = ("quantize", source, *text, "--profile", "p", "--bpw", bpw)
    # The fixture's inputs overflow the least memory by themselves, and go to a file.
    limit_workers(batch_tokens=512, **({} if trained else {"input_memory": 0}))
    message = refusal("profile", source, *text, "-o", "p", "--max-memory", "330MiB")
    least = ("--threads", 1, *message.partition("works is")[2].split())
    run("profile", source, *text, "-o", "p", *least)
    run(*common, "-o", "a.gguf", *least)
    limit_workers(batch_tokens=512)
    run("profile", source, *text, "-o", "q", "--threads", 3)
    run(*common, "--bpw", bpw + 1, "-o", "r", "--threads", 3)
    assert Path("p").read_bytes() == Path("q").read_bytes()
    assert Path("a.gguf").read_bytes() == Path(f"r/{source.stem}-{bpw}bpw.gguf").read_bytes()
    assert not [name for name in (*listing(), *listing("r")) if name.startswith(".")]


def count_stages(source, stop=None):
    """Calibrate for a budget, with an interrupt before checkpoint `stop`, and count the stages."""
    stages, checkpoint = [], LayerPass.checkpoint

    def counted(*arguments):
        if len(stages) == stop:
            raise KeyboardInterrupt
        stages.append(checkpoint(*arguments))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LayerPass, "checkpoint", counted)
        options = ggufkit.Options(bpw=6, calibrate=CALIBRATION, calibrate_tokens=64)
        ggufkit.write(ggufkit.plan_repack(source, "o.gguf", options))
    return len(stages)


@pytest.fixture(scope="module")
def uninterrupted(small, tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("whole")):
        assert count_stages(small) == 8
        return contents()


@pytest.mark.parametrize(
    ("stops_at", "damage"),  # It stops at 2 while it measures, and at 6 while it rounds.
    [
        (2, None),
        (6, "state-*"),
        (6, "*.*Q*"),
        pytest.param(6, None, marks=pytest.mark.long),
        pytest.param(2, "state-*", marks=pytest.mark.long),
    ],
)
def test_an_interrupted_run_resumes_and_gives_the_same_bytes(
    small, uninterrupted, stops_at, damage
):
    with pytest.raises(KeyboardInterrupt):
        count_stages(small, stops_at)
    damaged = list(Path().glob(f".*/{damage}")) if damage else []
    assert bool(damaged) == bool(damage)
    for path in damaged:
        flip(path, path.stat().st_size // 2)
    assert count_stages(small) == 8 - stops_at + (2 if damaged else 0)
    assert contents() == uninterrupted


def test_a_refusal_after_the_measuring_does_not_lose_it(small):
    words = ("quantize", small, "--size", "600K", *BRIEFLY, "-o", "new/")
    assert "measuring on" in run(*words, "--bpw", 1, code=2).stderr
    assert "measuring on" not in run(*words).stderr and list(listing()) == ["new"]


def test_an_mtp_block_is_not_run_and_is_rounded_plainly():
    source = random_models.write(random_models.deepseek2(mtp=True), Path("m.gguf"))
    run("quantize", source, "--bpw", 6, *BRIEFLY, "-o", "o.gguf")
    model = open_model(Path("o.gguf"))
    assert model.tensors["blk.3.ffn_up_exps.weight"].type.quantized
    assert {block_of(name) for name in model.keys.texts("ggufkit.feedback")} == {None, 0, 1, 2}


# The command line, in a process that ends without tidying up once it has finished a layer.
DYING = """
import os
from ggufkit.calibrate.activations import LayerPass
from ggufkit.cli.main import main
checkpoint = LayerPass.checkpoint
LayerPass.checkpoint = lambda *arguments: (checkpoint(*arguments), os._exit(9))
main()
"""


def test_a_killed_process_resumes_unless_the_source_has_changed(small):
    model = Path(shutil.copy(small, "model.gguf"))
    words = ["quantize", model, "Q4_0", *WELL, "-o", "o.gguf", "--force"]
    assert subprocess.run([sys.executable, "-c", DYING, *map(str, words)]).returncode == 9
    (folder,) = Path().glob(".*-rounding")
    shutil.copytree(folder, "saved")
    assert "resuming an interrupted calibration" in run(*words).stderr
    run("verify", model, "o.gguf", "--tokens", 256)
    shutil.copytree("saved", folder)
    flip(model, open_model(model).tensors["blk.0.ffn_up.weight"].offset, 1)
    assert "resuming" not in run(*words).stderr and not folder.exists()
    shutil.copytree("saved", folder)
    run("quantize", model, "Q8_0", "-o", "o.gguf", "--force")
    assert not folder.exists()


def test_experts_that_no_token_reached_are_rounded_and_checked():
    metadata, tensors = parts_of(FIXTURE)
    name = "blk.1.ffn_up_exps.weight"
    tensors["blk.1.ffn_gate_inp.weight"] = floats(np.zeros((8, 512)))  # only 0 and 1 are picked
    source = open_model(write_gguf("m.gguf", metadata, tensors))
    old, new = (
        Runner(m).weights.rows(name) for m in (source, quantized("m.gguf", "Q4_K", *BRIEFLY))
    )
    assert np.square(new - old)[64:].sum() < 0.1**2 * np.square(old)[64:].sum()
    old[-1, -1] = np.nan
    write_gguf("m.gguf", metadata, tensors | {name: floats(old.reshape(8, 32, 512))})
    assert "NaN or Inf" in refusal("quantize", "m.gguf", "Q4_K", *BRIEFLY, "-o", "bad.gguf")


def test_fused_tensors_that_are_cut_for_a_target_are_rounded_as_well():
    whole = quantized(FIXTURE, "Q4_K", "--pure", *BRIEFLY, output="whole.gguf")
    put("t.toml", "fused = false")
    cut = quantized(FIXTURE, "Q4_K", "--pure", *BRIEFLY, "--target", "t.toml")
    assert "blk.0.attn_gate.weight" in cut.keys.texts("ggufkit.feedback")
    old, new = Runner(whole).weights, Runner(cut).weights
    assert "blk.0.attn_gate.weight" in cut.tensors and old.tensors.keys() == new.tensors.keys()
    assert all(np.array_equal(old.rows(name), new.rows(name)) for name in old.tensors)


def test_rows_wider_than_a_span_are_rounded_in_each_span():
    width, name = 4352, "blk.0.ffn_down.weight"
    recipe = random_models.gemma3({"feed_forward_length": width}, layers=1)
    recipe.shapes[name] = width, 64
    recipe.shapes.update({f"blk.0.ffn_{each}.weight": (64, width) for each in ("gate", "up")})
    source = open_model(random_models.write(recipe, Path("m.gguf")))
    plain = quantized(source.path, "Q4_0", "--pure", output="plain.gguf")
    own = quantized(source.path, "Q4_0", "--pure", *BRIEFLY)
    old, rival, new = (Runner(each).weights.rows(name) for each in (source, plain, own))
    assert len(spans_of(width)) == 2
    for span in spans_of(width):
        plain_error, error = (np.square(each - old)[:, span].sum() for each in (rival, new))
        assert error != plain_error and error < 1.3 * plain_error


def test_sensitivities_follow_what_a_tensor_does_to_the_logits(small):
    metadata, tensors = parts_of(small)
    tensors["blk.1.ffn_down_shexp.weight"] = floats(np.zeros((64, 64)))
    run("profile", write_gguf("m.gguf", metadata, tensors), *BRIEFLY, "-o", "p")
    sensitivities = read_profile(Path("p")).measured.sensitivities
    muted, usual = (sensitivities[f"blk.{block}.ffn_up_shexp.weight"] for block in (1, 2))
    assert muted == 0 < usual


def test_a_profile_keeps_its_calibration_when_merged_and_serves_only_its_model(profile):
    run("profile", FIXTURE, "--merge", profile, "--corpus", HELD_OUT, "-o", "both")
    both, stored = read_profile(Path("both")), read_profile(profile)
    assert both.measured.to_json() == stored.measured.to_json() and both.ngrams and both.experts
    run("repack", FIXTURE, "--cluster-ngrams", "--profile", "both", "-o", "paged.gguf")
    assert "cannot be added" in refusal("profile", FIXTURE, "--merge", "both", *BRIEFLY, "-o", "p")
    assert "another model" in refusal("quantize", moe_model(), "--bpw", 4, "--profile", profile)
    flip("both", Path("both").stat().st_size // 3)
    assert "damaged" in refusal("quantize", FIXTURE, "--bpw", 4, "--profile", "both")


def test_the_exported_imatrix_counts_every_token(profile):
    run("export", FIXTURE, "--profile", profile, "--format", "imatrix", "-o", "i.gguf")
    counts = read_imatrix(Path("i.gguf"), open_model(FIXTURE)).counts
    assert counts["blk.0.attn_qkv_gate.weight"] == 64
    assert counts["blk.2.ffn_down_exps.weight"].sum() == 2 * 64
    assert "--calibrate" in refusal("export", FIXTURE, "--format", "imatrix", "-o", "j.gguf")


def test_a_chat_model_is_told_of_added_chats_and_its_own_chats_go_through_the_template(small):
    metadata, tensors = parts_of(small)
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    write_gguf("chat.gguf", metadata | {"tokenizer.chat_template": text(template)}, tensors)
    put(
        "chats.jsonl",
        (json.dumps({"messages": [{"role": "user", "content": "Hello"}]}) + "\n") * 99,
    )
    words = ("quantize", "chat.gguf", "Q4_0", "--dry-run", "--calibrate")
    assert "no chat was among" in run(*words, CALIBRATION).stderr
    assert "no chat" not in run(*words, "chats.jsonl").stderr
    metadata.pop("tokenizer.chat_template", None)
    write_gguf("chat.gguf", metadata, tensors)
    assert "no chat" not in run(*words, CALIBRATION).stderr


def test_it_says_how_long_it_will_take_and_a_dry_run_leaves_nothing(small):
    result = run("quantize", small, "--bpw", 6, *BRIEFLY, "--dry-run")
    assert "64 tokens will take" in result.stderr and "measured sensitivities" in result.stdout
    assert not listing()


def test_what_cannot_work_is_refused_before_the_model_is_run(monkeypatch):
    monkeypatch.setattr(LayerPass, "run", None)
    put("short.txt", "Too short.")
    assert "too few" in refusal("quantize", FIXTURE, "Q4_K", "--calibrate", "short.txt")
    assert "least that works" in refusal("quantize", FIXTURE, "--bpw", 5, "--bpw", 1, *BRIEFLY)
    assert "without --calibrate" in refusal("quantize", FIXTURE, "Q4_K", "--calibrate-tokens", 99)
    assert "below 8 bits" in refusal("quantize", FIXTURE, "Q8_0", *BRIEFLY)
    assert "without a type" in refusal("repack", FIXTURE, *BRIEFLY)
    assert "lacks the architecture" in refusal("quantize", moe_model(), "--bpw", 4, *BRIEFLY)
