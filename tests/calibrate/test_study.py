import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.calibrate import activations, hessian
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import block_of
from ggufkit.quant.imatrix import read_imatrix
from ggufkit.runner.model import Runner
from ggufkit.table.profile import read_profile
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
    run_json,
    tensor_bytes,
    types_of,
    write_gguf,
)  # fmt: skip

BRIEFLY = ("--calibrate", CALIBRATION, "--calibrate-tokens", 128)
WELL = ("--calibrate", CALIBRATION, "--calibrate-tokens", 2048)


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    path = tmp_path_factory.mktemp("measured") / "p.profile"
    run("profile", FIXTURE, *WELL, "-o", path)
    return path


def divergence(path):
    report = run_json("verify", FIXTURE, path, "--text", HELD_OUT)
    return report["models"][0]["checks"][2]["measures"]["mean_kld"]


def test_each_kind_of_evidence_gives_a_better_model_of_one_size(profile):
    run("export", FIXTURE, "--profile", profile, "--format", "imatrix", "-o", "i.gguf")
    losses = []
    for evidence in (
        ("--imatrix", "i.gguf"),
        ("--profile", profile),
        ("--profile", profile, *WELL),
    ):
        said = run("quantize", FIXTURE, "--bpw", 4, *evidence, "-o", "o.gguf", "--force").stdout
        losses.append(divergence("o.gguf"))
    assert losses == sorted(losses, reverse=True) and losses[2] < 0.7 * losses[0]
    predicted = float(re.search(r"\d\.\d\d +(0\.\d+), ", said)[1])
    assert 0.5 < predicted / losses[2] < 2


def test_a_mix_that_needs_an_imatrix_takes_a_calibration_and_gains_by_it(profile):
    rival = quantized(FIXTURE, "IQ2_M", "--profile", profile, output="rival.gguf")
    own = quantized(FIXTURE, "IQ2_M", *WELL)
    assert types_of(own.path) == types_of(rival.path) and "ggufkit.feedback" not in rival.keys
    assert divergence(own.path) < 0.8 * divergence(rival.path)
    errors = json.loads(Path("out.manifest.json").read_text())["errors"]["tensors"]
    assert all(0 < each["error"] < 0.6 for each in errors.values())


def test_the_bytes_depend_on_neither_threads_nor_memory_nor_other_rungs(monkeypatch):
    text = ("--calibrate", CALIBRATION, "--calibrate-tokens", 1024)
    monkeypatch.setattr(activations, "_MOST_IN_A_BATCH", 512)
    message = refusal("profile", FIXTURE, *text, "-o", "p", "--max-memory", "330MiB")
    least = ("--threads", 1, *message.partition("works is")[2].split())
    run("profile", FIXTURE, *text, "-o", "p", *least)  # which sends the inputs to a file
    run("profile", FIXTURE, *text, "-o", "q", "--threads", 3)
    assert Path("p").read_bytes() == Path("q").read_bytes()
    common = ("quantize", FIXTURE, *text, "--profile", "p", "--bpw", 4)
    run(*common, "-o", "a.gguf", *least)
    run(*common, "--bpw", 5, "-o", "r", "--threads", 3)
    assert Path("a.gguf").read_bytes() == Path("r/tiny-qwen4exp-4bpw.gguf").read_bytes()
    assert not [name for name in (*listing(), *listing("r")) if name.startswith(".")]


@pytest.mark.parametrize("stops_at", [2, 6])  # while it measures, and while it rounds
@pytest.mark.parametrize("damage", [None, "state-*", "*.*Q*"])
def test_an_interrupted_run_resumes_and_gives_the_same_bytes(monkeypatch, stops_at, damage):
    def write(stop=None):
        def counted(self, stage, results):
            if len(stages) == stop:
                raise KeyboardInterrupt
            stages.append(finish(self, stage, results))

        stages = []
        monkeypatch.setattr(activations.LayerPass, "finish", counted)
        options = ggufkit.Options(bpw=4, calibrate=CALIBRATION, calibrate_tokens=64)
        ggufkit.write(ggufkit.plan_repack(FIXTURE, "o.gguf", options))
        return len(stages)

    finish = activations.LayerPass.finish
    assert write() == 8
    whole = contents()
    for name in whole:
        Path(name).unlink()
    with pytest.raises(KeyboardInterrupt):
        write(stops_at)
    damaged = list(Path().glob(f".*/{damage}")) if damage else []
    for path in damaged:
        flip(path, path.stat().st_size // 2)
    assert write() == 8 - stops_at + 2 * bool(damaged) and contents() == whole


def test_a_refusal_after_the_measuring_does_not_lose_it():
    words = ("quantize", FIXTURE, "--size", "8M", *BRIEFLY, "-o", "new/")
    assert "measuring on" in run(*words, "--bpw", 1, code=2).stderr
    assert "measuring on" not in run(*words).stderr and list(listing()) == ["new"]


def test_an_mtp_block_is_not_run_and_is_rounded_plainly():
    metadata, tensors = parts_of(FIXTURE)
    tensors |= {n.replace("blk.2.", "blk.3."): t for n, t in tensors.items() if "blk.2." in n}
    metadata |= {"qwen4exp.block_count": u32(4), "qwen4exp.nextn_predict_layers": u32(1)}
    metadata |= {"qwen4exp.attention.compress_ratios": Value.array(Kind.U32, [0, 0, 4, 4])}
    run("quantize", write_gguf("m.gguf", metadata, tensors), "--bpw", 4, *BRIEFLY, "-o", "o.gguf")
    model = open_model(Path("o.gguf"))
    assert model.tensors["blk.3.ffn_up_exps.weight"].type.quantized
    assert {block_of(name) for name in model.keys.texts("ggufkit.feedback")} == {None, 0, 1, 2}


# The command line, in a process that ends without tidying up once it has finished a layer.
DYING = """
import os
from ggufkit.calibration.walk import Walk
from ggufkit.cli.main import main
finish = Walk.finish
Walk.finish = lambda *arguments: (finish(*arguments), os._exit(9))
main()
"""


def test_a_killed_process_resumes_unless_the_source_has_changed(model):
    words = ["quantize", model, "Q4_K", *WELL, "-o", "o.gguf", "--force"]
    assert subprocess.run([sys.executable, "-c", DYING, *map(str, words)]).returncode == 9
    (desk,) = Path().glob(".*-rounding")
    shutil.copytree(desk, "saved")
    assert "resuming an interrupted calibration" in run(*words).stderr
    run("verify", model, "o.gguf")
    shutil.copytree("saved", desk)
    flip(model, open_model(model).tensors["blk.0.ple_key.weight"].offset, 1)
    assert "resuming" not in run(*words).stderr and not desk.exists()
    shutil.copytree("saved", desk)
    run("quantize", model, "Q8_0", "-o", "o.gguf", "--force")
    assert not desk.exists()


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


def test_rows_wider_than_a_span_and_fused_tensors_cut_for_a_target(monkeypatch):
    whole = quantized(FIXTURE, "Q4_K", *BRIEFLY, output="whole.gguf")
    put("t.toml", "fused = false")
    monkeypatch.setattr(hessian, "_WIDEST", 256)
    cut = quantized(FIXTURE, "Q4_K", *BRIEFLY, "--target", "t.toml")
    assert "blk.0.attn_gate.weight" in cut.tensors
    assert len({tensor_bytes(m.tensors["blk.0.ple_key.weight"]) for m in (whole, cut)}) == 2
    assert divergence(cut.path) < 1.3 * divergence(whole.path)


def test_sensitivities_follow_what_a_tensor_does_to_the_logits(profile):
    metadata, tensors = parts_of(FIXTURE)
    tensors["blk.1.ffn_down_shexp.weight"] = floats(np.zeros((512, 64)))
    run("profile", write_gguf("m.gguf", metadata, tensors), *BRIEFLY, "-o", "p")
    muted, usual = (read_profile(Path(p)).measured.sensitivities for p in ("p", profile))
    assert muted["blk.1.ffn_up_shexp.weight"] == 0 < usual["blk.1.ffn_up_shexp.weight"]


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
    assert counts["blk.0.attn_qkv_gate.weight"] == 2048
    assert counts["blk.2.ffn_down_exps.weight"].sum() == 2 * 2048
    assert "--calibrate" in refusal("export", FIXTURE, "--format", "imatrix", "-o", "j.gguf")


def test_a_chat_model_is_warned_of_plain_text_and_its_chats_go_through_the_template():
    metadata, tensors = parts_of(FIXTURE)
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    write_gguf("chat.gguf", metadata | {"tokenizer.chat_template": text(template)}, tensors)
    put(
        "chats.jsonl",
        (json.dumps({"messages": [{"role": "user", "content": "Hello"}]}) + "\n") * 99,
    )
    words = ("quantize", "chat.gguf", "Q4_K", "--dry-run", "--calibrate")
    assert "no chat was among" in run(*words, CALIBRATION).stderr
    assert "no chat" not in run(*words, "chats.jsonl").stderr
    del metadata["tokenizer.chat_template"]
    write_gguf("chat.gguf", metadata, tensors)
    assert "no chat" not in run(*words, CALIBRATION).stderr


def test_it_says_how_long_it_will_take_and_a_dry_run_leaves_nothing():
    result = run("quantize", FIXTURE, "--bpw", 4, *BRIEFLY, "--dry-run")
    assert "128 tokens will take" in result.stderr and "runner measured" in result.stdout
    assert not listing()


def test_what_cannot_work_is_refused_before_the_model_is_run(monkeypatch):
    monkeypatch.setattr(Runner, "begin", None)
    put("short.txt", "Too short.")
    assert "too few" in refusal("quantize", FIXTURE, "Q4_K", "--calibrate", "short.txt")
    assert "least that works" in refusal("quantize", FIXTURE, "--bpw", 5, "--bpw", 1, *BRIEFLY)
    assert "without --calibrate" in refusal("quantize", FIXTURE, "Q4_K", "--calibrate-tokens", 99)
    assert "below 8 bits" in refusal("quantize", FIXTURE, "Q8_0", *BRIEFLY)
    assert "without a type" in refusal("repack", FIXTURE, *BRIEFLY)
    assert "lacks the architecture" in refusal("quantize", moe_model(), "--bpw", 4, *BRIEFLY)
