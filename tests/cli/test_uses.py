"""What a writing command says of the llama.cpp that its output needs."""

import pytest

from ggufkit.container.metadata import text
from tests.helpers import dense_parts, run, with_changes

EDIT = ("--set", "general.name=Mine", "--dry-run")
WIDE = (32, 64)


def first_line(*words):
    return run(*words).stdout.splitlines()[0]


def test_a_model_with_nothing_new_in_it_needs_no_new_llama_cpp():
    source = with_changes(dense_parts(), {"tokenizer.ggml.pre": text("qwen2")}, path="m.gguf")
    assert "needs nothing newer than llama.cpp b9222" in first_line("repack", source, *EDIT)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "need"),
    [
        ("kimi-k3", {}, {}, "newer than b9222 for the architecture kimi-k3"),
        ("llama", {"tokenizer.ggml.pre": text("glm5")}, {}, "b9222 for the pre-tokenizer glm5"),
        ("qwen35", {}, {"blk.0.attn_qkv_gate.weight": WIDE}, "newer than b9222 for fused tensors"),
        ("homemade", {}, {}, "an engine that can run the architecture homemade"),
    ],
)
def test_what_an_older_llama_cpp_lacks_is_named(architecture, keys, tensors, need):
    source = with_changes(dense_parts(architecture), keys, tensors, "m.gguf")
    assert need in first_line("repack", source, *EDIT)


def test_a_new_type_is_named_alone_and_in_a_ladder():
    source = with_changes(dense_parts(), path="m.gguf")
    assert "newer than b9222 for Q2_0" in first_line("quantize", source, "Q2_0", "--dry-run")
    said = run("quantize", source, "Q2_0", "Q8_0", "--dry-run").stdout
    assert "m-Q2_0.gguf is a standard model, which needs a llama.cpp newer" in said
    assert "m-Q8_0.gguf is" not in said
