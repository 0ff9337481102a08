"""What llama.cpp's loader would refuse. tests/interop/test_loader.py asks llama.cpp itself."""

import numpy as np
import pytest

from ggufkit.container.metadata import Kind, Value, text, u32
from tests.helpers import dense_parts, floats, parts_of, refusal, run, run_json, with_changes

GEMMA_NORMS = ("attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "ffn_norm")
TOKENS, TYPES, MERGES = (f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "merges"))


def found(path):
    """Each warning and error by its id, as words that start with the severity."""
    verdict = run_json("validate", path, "--target", "llama.cpp", "--fail-on", "note", code=1)
    every = (finding for check in verdict["models"][0]["checks"] for finding in check["findings"])
    kept = reversed([finding for finding in every if finding["severity"] != "note"])
    return {finding["id"]: f"{finding['severity']}: {finding['message']}" for finding in kept}


def only(findings, rule, severity, *words):
    assert list(findings) == [rule]
    assert findings[rule].startswith(severity) and "out.gguf" in findings[rule]
    assert [word for word in words if word not in findings[rule]] == []


@pytest.mark.parametrize(
    ("key", "value", "rule", "words"),
    [
        ("llama.context_length", None, "key.missing", "llama.context_length"),
        ("llama.attention.layer_norm_rms_epsilon", None, "key.missing", "rms_epsilon"),
        ("llama.context_length", Value.of(Kind.U64, 256), "key.type", "is u64, and must be u32"),
        ("llama.feed_forward_length", Value.array(Kind.U32, [64] * 2), "key.length", "2 items"),
        ("llama.rope.scaling.type", text("dynamic"), "key.value", "'dynamic'"),
        ("llama.pooling_type", u32(9), "key.value", "pooling_type is 9"),
        ("llama.feed_forward_length", u32(96), "model.shapes", "32 x 64, where the keys call for"),
        ("llama.attention.head_count_kv", u32(1), "model.shapes", "blk.0.attn_k.weight"),
        ("llama.attention.head_count", u32(0), "model.shapes", "head_count must be"),
        ("llama.rope.dimension_count", u32(8), "model.shapes", "dimension_count must equal"),
        ("llama.expert_used_count", u32(2), "model.shapes", "expert_used_count must be"),
        ("llama.block_count", u32(2**32 - 1), "model.shapes", "from 1 to 512"),
        ("llama.block_count", u32(2), "tensor.missing", "blk.1."),
        ("tokenizer.ggml.model", None, "key.missing", "tokenizer.ggml.model"),
        (TOKENS, None, "key.missing", TOKENS),
        (MERGES, None, "key.missing", MERGES),
        (TYPES, Value.array(Kind.I32, [1]), "vocabulary.size", "token_type is for 1 tokens"),
        ("tokenizer.ggml.model", text("llama"), "vocabulary.tokens", "lacks byte tokens"),
        ("tokenizer.ggml.model", text("bpe"), "target.tokenizer", "the tokenizer bpe"),
        ("tokenizer.ggml.pre", text("qwen9"), "target.tokenizer", "the pre-tokenizer qwen9"),
        ("general.name", text("My Phi-3"), "vocabulary.tokens", "general.name"),
        ("tokenizer.chat_template", text("a\n{% if b %}"), "template.syntax", "line 2"),
    ],
)
def test_a_key_that_llama_cpp_refuses_is_an_error(key, value, rule, words):
    only(found(with_changes(dense_parts(), {key: value})), rule, "error", words)


@pytest.mark.parametrize(
    ("key", "value", "rule", "words"),
    [
        ("tokenizer.ggml.pre", None, "vocabulary.pre-tokenizer", "tokenizer.ggml.pre"),
        (MERGES, Value.array(Kind.STRING, []), "vocabulary.merges", "is empty"),
        (MERGES, Value.array(Kind.STRING, ["th", "zq qz"]), "vocabulary.merges", "2 of"),
        ("tokenizer.chat_templat", text("a"), "key.misspelt", "Was tokenizer.chat_template meant"),
        ("tokenizer.chat_template.tool_use", text("{{"), "template.syntax", "tool_use"),
        ("llama.ssm.state_size", text("4"), "key.type", "ssm.state_size"),
    ],
)
def test_a_key_that_llama_cpp_gets_past_is_a_warning(key, value, rule, words):
    only(found(with_changes(dense_parts(), {key: value})), rule, "warning", words)


@pytest.mark.parametrize(
    ("name", "tensor", "rule", "words"),
    [
        ("blk.0.ffn_up.weight", None, "tensor.missing", "blk.0.ffn_up.weight"),
        ("blk.0.attn_q_norm.weight", (16,), "tensor.unused", "no use for blk.0.attn_q_norm"),
        ("blk.0.attn_qkv.weight", (32, 96), "tensor.unused", "blk.0.attn_q.weight"),
        ("blk.1.attn_norm.weight", (32,), "tensor.unused", "beyond the 1 blocks"),
        ("blk.0.ffn_down.weight", (32, 64), "model.shapes", "call for 64 x 32"),
        ("blk.0.attn_q.bias", (31,), "model.shapes", "attn_q.bias is 31"),
        ("output_norm.weight", ("F16", (32,), bytes(64)), "tensor.needs-float", "must be F32"),
        ("blk.0.attn_q.weight", ("I8", (32, 32), bytes(1024)), "tensor.needs-float", "is I8"),
    ],
)
def test_a_tensor_that_llama_cpp_refuses_is_an_error(name, tensor, rule, words):
    only(found(with_changes(dense_parts(), tensors={name: tensor})), rule, "error", words)


def test_what_llama_cpp_takes_in_another_form_passes():
    keys = {"llama.feed_forward_length": Value.array(Kind.I32, [64]), "llama.novelty": u32(1)}
    tensors = {f"blk.0.attn_{part}.weight": None for part in "qkv"}
    tensors |= {"blk.0.attn_qkv.weight": (32, 96, 1), "blk.0.attn_qkv.scale": (1,)}
    assert found(with_changes(dense_parts(), keys, tensors)) == {}


def test_each_architecture_needs_its_own_tensors():
    qwen3 = dense_parts("qwen3", norms=("attn_norm", "attn_k_norm", "ffn_norm"))
    only(found(with_changes(qwen3)), "tensor.missing", "error", "blk.0.attn_q_norm.weight")
    assert found(with_changes(qwen3, tensors={"blk.0.attn_q_norm.weight": (16,)})) == {}


def test_a_bias_that_one_block_has_lost_is_a_warning():
    path = with_changes(dense_parts(blocks=2), tensors={"blk.0.attn_q.bias": (32,)})
    only(found(path), "tensor.missing", "warning", "blk.1.attn_q.bias")


@pytest.mark.parametrize("architecture", ["gemma3", "gemma2", "flint"])
def test_a_projectors_tensors_do_not_belong_in_the_model(architecture):
    norms = GEMMA_NORMS if architecture == "gemma3" else ("attn_norm", "ffn_norm")
    parts = dense_parts(architecture, norms=(*norms, "post_ffw_norm"))
    assert found(with_changes(parts)) == {}
    path = with_changes(parts, tensors={"v.blk.0.attn_q.weight": (8, 8), "mm.0.weight": (8, 8)})
    only(found(path), "tensor.unused", "error", "v.blk.0.attn_q.weight", "--mmproj")


def test_a_repeated_token_is_an_error_but_empty_ones_are_not():
    parts = dense_parts()
    tokens = parts[0][TOKENS].decode()

    def with_special(*first):
        return with_changes(parts, {TOKENS: Value.array(Kind.STRING, [*first, *tokens[2:]])})

    assert found(with_special("", "")) == {}
    only(found(with_special("<a>", "<a>")), "vocabulary.tokens", "error", "'<a>' 2 times")


def test_a_matrix_or_an_expert_of_zeros_is_a_warning(model):
    zeros = {"blk.0.ffn_up.weight": floats(np.zeros((64, 32)))}
    zeros["blk.0.attn_q.bias"] = floats(np.zeros(32))
    only(found(with_changes(dense_parts(), tensors=zeros)), "tensor.zero", "warning", "ffn_up")
    parts, name = parts_of(model), "blk.1.ffn_down_exps.weight"
    slabs = np.ones(parts[1][name][1][::-1])
    slabs[3] = slabs[5] = slabs[6, :-1] = 0
    path = with_changes(parts, tensors={name: floats(slabs)})
    only(found(path), "tensor.zero", "warning", f"{name}, expert 3 and 1 more,")


def test_zeros_are_told_apart_by_expert_across_the_pieces_of_a_large_tensor():
    slabs = np.zeros((3, 1500, 512))
    slabs[0, 0, 0] = slabs[2, -1, -1] = 1
    path = with_changes(dense_parts("flint"), tensors={"blk.0.ffn_up_exps.weight": floats(slabs)})
    only(found(path), "tensor.zero", "warning", "expert 1, in")


def test_an_architecture_without_a_table_is_held_to_the_names_that_it_may_have():
    parts = dense_parts("internlm2", blocks=3)
    checks = run_json("validate", with_changes(parts))["models"][0]["checks"]
    assert (checks[-1]["name"], checks[-1]["status"]) == ("shapes", "skipped")
    assert checks[-1]["findings"][0]["id"] == "model.unchecked"
    for change, rule, severity, words in [
        ({"blk.0.ssm_out.weight": (8, 8)}, "tensor.unused", "error", "blk.0.ssm_out.weight"),
        ({"token_embd.weight": None}, "tensor.missing", "error", "token_embd.weight"),
        ({n: None for n in parts[1] if "blk.2." in n}, "tensor.missing", "error", "block 2"),
        ({"blk.1.ffn_up.weight": None}, "tensor.missing", "warning", "blk.1.ffn_up.weight"),
    ]:
        only(found(with_changes(parts, tensors=change)), rule, severity, words)
    for key, value, rule in [
        ("internlm2.context_length", None, "key.missing"),
        ("internlm2.embedding_length", u32(48), "model.shapes"),
    ]:
        only(found(with_changes(parts, {key: value})), rule, "error")


def test_an_architecture_newer_than_the_gguf_package_may_have_any_tensor():
    assert found(with_changes(dense_parts("flint"), tensors={"blk.0.new.weight": (8, 8)})) == {}


def test_only_a_target_can_say_that_an_architecture_is_unknown():
    run("validate", path := with_changes(dense_parts("qwen9")), "--fail-on", "warning")
    only(found(path), "target.architecture", "error", "lacks the architecture qwen9")


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({}, {"v.blk.0.attn_q.weight": (32, 32)}, "no use for v.blk.0.attn_q.weight"),
        ({"llama.context_length": None}, {}, "lacks the key llama.context_length"),
        ({"tokenizer.ggml.pre": text("qwen9")}, {}, "lacks the pre-tokenizer qwen9"),
    ],
)
def test_repack_refuses_a_target_that_no_conversion_can_meet(keys, tensors, words):
    path = with_changes(dense_parts(), keys, tensors, "m.gguf")
    assert words in refusal("repack", path, "--target", "llama.cpp", "-o", "out.gguf")


def test_repack_judges_the_keys_as_edited():
    path = with_changes(dense_parts(), {"tokenizer.ggml.pre": text("qwen9")}, path="m.gguf")
    options = ("--target", "llama.cpp", "-o", "out.gguf", "--set")
    assert "ffn_gate" in refusal(
        "repack", path, *options, "tokenizer.ggml.pre=qwen2", "--set", "llama.feed_forward_length=8"
    )
    run("repack", path, *options, "tokenizer.ggml.pre=qwen2")
    run("validate", "out.gguf", "--target", "llama.cpp")
