"""Commands say only what is true of the kind of file that they have."""

from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.metadata import text, u32
from tests.helpers import (
    contents,
    floats,
    native,
    patch,
    refusal,
    run,
    run_json,
    types_of,
    write_gguf,
)

MATRIX = floats(np.random.default_rng(0).standard_normal((64, 64)))
MACHINE = ("--ram-gib", 8, "--vram-gib", 0, "--layout", "nvme")
TRUNK = ["token_embd.weight", "blk.0.attn_q.weight"]
LONG_NAME = "model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn2.to_out.0.weight"
BESIDE = "llama-server -m MODEL.gguf"
# For each kind: an architecture, keys, tensors, and the command that uses out.gguf.
FILES = {
    "model": ("llama", {".block_count": 1}, TRUNK, "llama-server -m out.gguf"),
    "reranker": (
        "bert", {".block_count": 1}, [*TRUNK, "cls.output.weight"],
        "llama-server -m out.gguf --reranking",
    ),
    "embedder": (
        "qwen3", {".block_count": 1, ".pooling_type": 3}, TRUNK,
        "llama-server -m out.gguf --embedding",
    ),
    "adapter": (
        "llama", {"general.type": "adapter", "adapter.type": "lora"},
        ["blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"], f"{BESIDE} --lora out.gguf",
    ),
    "projector": ("clip", {}, ["mm.0.weight", "mm.2.weight"], f"{BESIDE} --mmproj out.gguf"),
    "draft": (
        "glm4moe", {".block_count": 3, ".nextn_predict_layers": 1}, ["blk.2.nextn.eh_proj.weight"],
        f"{BESIDE} -md out.gguf --spec-type draft-mtp",
    ),
    "imatrix": (
        None, {"general.type": "imatrix"}, ["blk.0.attn_q.weight.in_sum2"],
        "ggufkit quantize MODEL.gguf Q4_K_M --imatrix out.gguf",
    ),
    "diffusion": ("hyvid", {}, ["blocks.0.proj.weight", "cond_type_embedding.weight"], None),
    "other": ("whisper", {}, ["encoder.0.weight"], None),
}  # fmt: skip
SERVED = ["model", "reranker", "embedder"]


def written(architecture, keys, tensors, path="m.gguf"):
    keys = ({"general.architecture": architecture} if architecture else {}) | keys
    metadata = {
        f"{architecture}{key}" if key[0] == "." else key: (text if type(v) is str else u32)(v)
        for key, v in keys.items()
    }
    parts = tensors if isinstance(tensors, dict) else dict.fromkeys(tensors, MATRIX)
    return write_gguf(path, metadata, parts)


def a(kind):
    return written(*FILES[kind][:3])


def command_in(printed):
    lines = [line for line in printed.splitlines() if line.startswith(("Run it", "Use it"))]
    return lines[0].partition(":")[2].strip() if lines else None


@pytest.mark.parametrize("kind", FILES)
def test_writing_and_inspecting_name_the_command_that_uses_the_file(kind):
    printed, command = run("merge", a(kind), "-o", "out.gguf").stdout, FILES[kind][3]
    assert command_in(printed) == command
    assert ("a standard model" in printed) == (kind == "model")
    facts, shown = run_json("inspect", "out.gguf"), run("inspect", "out.gguf").stdout
    assert (facts["file_kind"], facts["kind"], facts["fork_types"]) == (kind, "standard", [])
    assert ("a standard" in shown) == (kind == "model")
    assert command_in(shown) == (None if kind == "model" else command)
    restored = run("restore", "out.gguf", "-o", "back").stdout
    assert command_in(restored) == (command and command.replace("out.gguf", native("back/m.gguf")))


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "command"),
    [
        ("eagle3", {".block_count": 1}, TRUNK, f"{BESIDE} -md out.gguf --spec-type draft-eagle3"),
        ("llada", {".block_count": 1}, TRUNK, "llama-diffusion-cli -m out.gguf"),
        ("controlvector", {}, ["direction.1"], f"{BESIDE} --control-vector out.gguf"),
        ("kokoro", {".block_count": 1}, TRUNK, None),
    ],
)
def test_some_architectures_have_a_command_of_their_own(architecture, keys, tensors, command):
    printed = run("merge", written(architecture, keys, tensors), "-o", "out.gguf").stdout
    assert command_in(printed) == command and "a standard model" not in printed


@pytest.mark.parametrize("kind", SERVED)
def test_a_plans_launch_line_serves_the_model_in_its_own_way(kind):
    model, start = a(kind), FILES[kind][3].replace("out.gguf", "m.gguf")
    assert " ".join(run_json("plan", model, *MACHINE)["launch"]).startswith(f"{start} -c ")
    line = command_in(run("split", model, *MACHINE, "-o", "out.gguf").stdout)
    assert line.split(".gguf")[1].startswith(f"{start.split('.gguf')[1]} -c ")


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind not in SERVED])
def test_what_llama_server_does_not_run_gets_no_plan(kind):
    file, command = a(kind), FILES[kind][3]
    message = refusal("plan", file, *MACHINE)
    assert "m.gguf is a" in message and "plans are only for" in message
    assert (command or "").replace("out.gguf", "m.gguf") in message
    assert "plans are only for" in refusal("pin", file, "--ram-gib", 8, "--warm")
    assert "--max-size" in refusal("split", file, "--ram-gib", 8)
    assert "--bpw" in refusal("quantize", file, "--ram-gib", 8)


def test_a_report_on_a_projector_has_no_placement():
    run("report", a("projector"), *MACHINE, "-o", "page.html")
    page = Path("page.html").read_text()
    assert "A multimodal projector" in page and "tokens per second" not in page


def test_a_projector_in_shards_must_be_joined_before_use():
    printed = run("split", a("projector"), "--max-size", 20_000, "-o", "out.gguf").stdout
    assert "ggufkit merge out-00001-of-00002.gguf" in printed and "--mmproj" not in printed


def test_a_forks_type_is_not_promised_to_stock_llama_cpp():
    model, name = a("model"), TRUNK[1].encode()
    type_at = model.read_bytes().index(name) + len(name) + 4 + 2 * 8
    patch(model, type_at, bytes([107]))
    once = run("quantize", model, "Q8_0", "-o", "out.gguf").stdout
    ladder = run("quantize", model, "Q8_0", "Q4_0", "-o", "ladder").stdout
    for printed in (once, ladder, run("inspect", model).stdout):
        assert "type 107, which stock llama.cpp cannot load" in printed
        assert "standard" not in printed
    assert "Run it with the fork" in once
    assert run_json("inspect", model)["fork_types"] == ["type 107"]
    assert "need the fork" in run("plan", model, *MACHINE).stderr


def test_quantizing_an_adapter_changes_both_of_its_halves():
    run("quantize", a("adapter"), "Q8_0", "-o", "out.gguf")
    assert list(types_of("out.gguf").values()) == ["Q8_0", "Q8_0"]


def test_a_diffusion_models_lookup_table_stays_in_float_and_the_guess_is_owned_up_to():
    warned = run("quantize", a("diffusion"), "Q8_0", "-o", "out.gguf").stderr
    assert list(types_of("out.gguf").values()) == ["Q8_0", "F32"]
    assert "only their names say" in warned


BEYOND_LIMITS = {
    "tensor.shape": {"patch_embedding.weight": floats(np.ones((8, 4, 1, 2, 2)))},
    "tensor.name": {LONG_NAME: MATRIX},
}


@pytest.mark.parametrize("architecture", ["wan", None])
def test_a_diffusion_model_may_exceed_llama_cpps_limits(architecture):
    tensors = {"a.weight": MATRIX, **BEYOND_LIMITS["tensor.shape"], **BEYOND_LIMITS["tensor.name"]}
    model = written(architecture, {}, tensors)
    assert "a diffusion model" in run("inspect", model).stdout
    run("quantize", model, "Q8_0", "-o", "small.gguf")
    assert list(types_of("small.gguf").values()) == ["Q8_0", "F32", "Q8_0"]
    run("split", model, "--max-size", 20_000, "-o", "cut.gguf")
    run("restore", "cut-00002-of-00002.gguf", "-o", "back")
    assert contents("back") == {"m.gguf": model.read_bytes()}


@pytest.mark.parametrize("rule", BEYOND_LIMITS)
def test_a_language_model_may_not(rule):
    model = written("llama", {".block_count": 1}, BEYOND_LIMITS[rule])
    assert "llama.cpp cannot read that" in refusal("inspect", model)
    assert rule in run("validate", model, code=1).stdout
