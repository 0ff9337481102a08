"""Each kind of file is held to its own rules, and a folder to those of all its files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.rewrite.synth import BUILT_IN_VOCABULARY
from tests.helpers import (
    dense_parts,
    floats,
    imatrix_for,
    native,
    parts_of,
    patch,
    refusal,
    run,
    run_json,
    with_changes,
)

QWEN_NORMS = ("attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm")
QUERY = "blk.0.attn_q.weight"


def ones(shapes):
    return {name: floats(np.ones(shape[::-1])) for name, shape in shapes.items()}


def adapter():
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    keys = {key: text(word) for key, word in keys.items()}
    shapes = {f"{QUERY}.lora_a": (32, 4), f"{QUERY}.lora_b": (4, 32), "output_norm.weight": (32,)}
    shapes |= {"token_embd.weight.lora_a": (4, 2048), "token_embd.weight.lora_b": (4, 32)}
    return keys | {"adapter.lora.alpha": Value.of(Kind.F32, 8)}, ones(shapes)


def projector():
    sizes = ("embedding_length", "feed_forward_length", "projection_dim", "attention.head_count")
    own = dict.fromkeys((*sizes, "image_size", "patch_size"), u32(8)) | {"block_count": u32(2)}
    own |= dict.fromkeys(("image_mean", "image_std"), Value.array(Kind.F32, [0.5] * 3))
    own["attention.layer_norm_epsilon"] = Value.of(Kind.F32, 1e-6)
    keys = {"general.architecture": text("clip"), "clip.projector_type": text("mlp")}
    keys["clip.has_vision_encoder"] = Value.of(Kind.BOOL, True)
    keys |= {f"clip.vision.{key}": value for key, value in own.items()}
    return keys, ones({f"v.blk.{block}.attn_out.weight": (8, 8) for block in range(2)})


def imatrix():
    return parts_of(imatrix_for(with_changes(dense_parts())))


def reranker():
    keys, tensors = dense_parts("qwen3", norms=QWEN_NORMS, pooling_type=4)
    keys["qwen3.classifier.output_labels"] = Value.array(Kind.STRING, ["yes", "no"])
    return keys, tensors | ones({"cls.output.weight": (32, 2)})


def embedder():
    return dense_parts("qwen3", norms=QWEN_NORMS, pooling_type=3)


def draft():
    """The last of three blocks, which predicts a further token."""
    own = {"expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 8}
    own |= {"expert_shared_count": 0, "leading_dense_block_count": 3, "nextn_predict_layers": 1}
    norms = ("attn_norm", "post_attention_norm", "nextn.enorm", "nextn.hnorm")
    keys, tensors = dense_parts("glm4moe", 3, norms, **own)
    tensors = {n: each for n, each in tensors.items() if not n.startswith(("blk.0.", "blk.1."))}
    return keys, tensors | ones({"blk.2.nextn.eh_proj.weight": (64, 32)})


def diffusion():
    quantized = {"double_blocks.0.norm.weight": ("Q8_0", (32, 2), b"\x01" * 68)}
    return {"general.architecture": text("flux")}, ones({"img_in.weight": (8, 8)}) | quantized


def verdict(path, *options, code=0):
    return run_json("validate", path, *options, code=code)["models"][0]


def statuses(path, *options, code=0):
    return {
        check["name"]: check["status"] for check in verdict(path, *options, code=code)["checks"]
    }


@pytest.mark.parametrize("kind", [adapter, projector, imatrix, reranker, embedder, draft])
def test_a_sound_file_of_any_kind_that_llama_cpp_loads_passes(kind):
    path = with_changes(kind())
    assert verdict(path, "--target", "llama.cpp", "--fail-on", "warning")["kind"] == kind.__name__


def test_a_diffusion_model_is_sound_but_not_for_llama_cpp():
    assert verdict(with_changes(diffusion()), "--fail-on", "warning")["kind"] == "diffusion"
    assert statuses("out.gguf")["shapes"] == "skipped"
    assert statuses("out.gguf", "--target", "llama.cpp", code=1)["target"] == "failed"
    run("validate", with_changes(diffusion(), {"general.architecture": None}))
    broken = {"img_in.weight": floats([[1, np.nan]])}
    assert statuses(with_changes(diffusion(), tensors=broken), code=1)["values"] == "failed"


@pytest.mark.parametrize(
    ("kind", "keys", "tensors", "rule", "words"),
    [
        (adapter, {}, {f"{QUERY}.lora_b": None}, "tensor.missing", f"{QUERY}.lora_b"),
        (adapter, {}, {f"{QUERY}.lora_a": (4, 32)}, "model.shapes", "the ranks 32 and 4"),
        (adapter, {}, {QUERY: (32, 32)}, "tensor.unused", QUERY),
        (adapter, {"adapter.type": None}, {}, "key.missing", "adapter.type"),
        (adapter, {"adapter.lora.alpha": u32(8)}, {}, "key.type", "alpha"),
        (projector, {"clip.vision.patch_size": None}, {}, "key.missing", "patch_size"),
        (projector, {"clip.projector_type": None}, {}, "key.missing", "projector_type"),
        (projector, {"clip.has_vision_encoder": None}, {}, "key.missing", "has_audio_encoder"),
        (projector, {"clip.vision.block_count": u32(3)}, {}, "tensor.missing", "v.blk.2."),
        (imatrix, {}, {f"{QUERY}.counts": None}, "tensor.missing", f"{QUERY}.counts"),
        (imatrix, {}, {f"{QUERY}.counts": (1, 5)}, "model.shapes", "5 counts"),
        (reranker, {}, {"cls.output.weight": (32, 3)}, "model.shapes", "cls.output.weight"),
        (embedder, {}, {QUERY: None}, "tensor.missing", QUERY),
        (draft, {}, {"blk.2.nextn.hnorm.weight": None}, "tensor.missing", "nextn.hnorm"),
        (draft, {}, {QUERY: (32, 32)}, "tensor.missing", "blk.0.attn_norm"),
    ],
)
def test_each_kind_has_rules_that_can_fail(kind, keys, tensors, rule, words):
    first = verdict(with_changes(kind(), keys, tensors), code=1)["checks"][0]["findings"][0]
    assert first["id"] == rule and words in first["message"] and "out.gguf" in first["message"]


def test_an_imatrix_may_hold_nan_only_in_the_summary_that_llama_imatrix_adds():
    parts = imatrix()
    run("validate", with_changes(parts, tensors={f"{QUERY}.stats": floats([1, np.nan])}))
    broken = with_changes(parts, tensors={f"{QUERY}.in_sum2": floats([[np.nan] * 32])})
    assert statuses(broken, code=1)["values"] == "failed"


def test_a_check_that_did_not_run_says_skipped():
    sound = statuses(path := with_changes(dense_parts()))
    assert sound == {
        "structure": "passed",
        "values": "passed",
        "digests": "skipped",
        "privacy": "passed",
    }
    assert statuses(BUILT_IN_VOCABULARY)["values"] == "skipped"
    # A matrix's type follows its name, the number of its dimensions and their two sizes.
    patch(path, path.read_bytes().index(QUERY.encode()) + len(QUERY) + 20, bytes([144]))
    assert statuses(path)["values"] == "skipped"


def validated(folder, code=0):
    models = run_json("validate", folder, code=code)["models"]
    return [(each["model"], each["kind"], each["passed"]) for each in models]


def test_a_folder_stands_for_all_its_models_and_then_what_serves_them():
    with_changes(dense_parts(), path="m-f32.gguf")
    run("quantize", "m-f32.gguf", "Q8_0", "-o", "m-q8.gguf")
    run("split", "m-f32.gguf", "--max-size", "300K", "-o", "set.gguf")
    with_changes(projector(), path="a-mmproj.gguf")
    Path("cut.gguf").write_bytes(Path("m-q8.gguf").read_bytes()[:-100])
    Path(".hidden.gguf").write_text("no model")
    assert validated(".", code=1) == [
        ("cut.gguf", None, False),
        ("m-f32.gguf", "model", True),
        ("m-q8.gguf", "model", True),
        ("set-00001-of-00003.gguf", "model", True),
        ("a-mmproj.gguf", "projector", True),
    ]


def test_a_folder_of_folders_stands_for_what_they_hold():
    for name in ("Q4", "Q8"):
        Path("release", name).mkdir(parents=True)
    assert "no model" in refusal("validate", "release")
    shutil.copy(with_changes(dense_parts(), path="release/Q4/m.gguf"), "release/Q8")
    assert [name for name, *_ in validated("release")] == [
        native(f"release/Q{n}/m.gguf") for n in (4, 8)
    ]
