"""Each kind of file is told by the marks that its converter leaves."""

from pathlib import Path

import pytest

from ggufkit.container.metadata import text, u32
from ggufkit.container.model import PlannedModel, open_model
from ggufkit.container.tensors import TABLE
from ggufkit.llamacpp.kinds import kind_of
from tests.helpers import FIXTURE, FIXTURES

TRUNK = ["token_embd.weight", "blk.0.attn_q.weight", "blk.1.attn_q.weight"]
MTP = ["token_embd.weight", "blk.2.nextn.eh_proj.weight"]
WITH_MTP = {".block_count": 3, ".nextn_predict_layers": 1}


@pytest.mark.parametrize(
    ("kind", "architecture", "keys", "tensors"),
    [
        ("model", "llama", {".block_count": 2}, TRUNK),
        ("model", "llama", {}, TRUNK),
        ("model", "llama", {".block_count": "two", ".pooling_type": "mean"}, TRUNK),
        ("model", "llama", {".block_count": 2, "general.type": 7}, TRUNK),
        ("model", "llama", {".block_count": 2, ".pooling_type": 0}, TRUNK),
        ("model", "llada", {".block_count": 2}, TRUNK),
        ("table", "qwen4exp", {}, [TABLE]),
        ("model", "glm4moe", WITH_MTP, TRUNK + MTP),
        ("model", "glm4moe", WITH_MTP, TRUNK[2:] + MTP),
        ("draft", "glm4moe", WITH_MTP, MTP),
        ("draft", "eagle3", {".block_count": 2}, TRUNK),
        ("adapter", "llama", {"general.type": "adapter"}, ["blk.0.attn_q.weight.lora_a"]),
        ("projector", "clip", {"general.type": "mmproj"}, ["mm.0.weight"]),
        ("projector", "clip", {}, ["mm.0.weight"]),
        ("imatrix", None, {"general.type": "imatrix"}, ["blk.0.attn_q.weight.counts"]),
        ("reranker", "qwen3", {".block_count": 2, ".pooling_type": 4}, TRUNK),
        ("model", "qwen3", {".pooling_type": 2**32 - 1}, [*TRUNK, "cls.output.weight"]),
        ("embedder", "bert", {".pooling_type": 2**32 - 1}, TRUNK),
        ("reranker", "bert", {".block_count": 2}, [*TRUNK, "cls.output.weight"]),
        ("embedder", "qwen3", {".block_count": 2, ".pooling_type": 3}, TRUNK),
        ("embedder", "nomic-bert", {".block_count": 2}, TRUNK),
        ("diffusion", "wan", {}, ["patch_embedding.weight"]),
        ("diffusion", None, {}, ["model.diffusion_model.out.0.weight"]),
        ("other", "controlvector", {}, ["direction.1"]),
        ("other", "llama", {".block_count": 2, "tokenizer.ggml.model": "llama"}, []),
    ],
)
def test_a_header_tells_the_kind(kind, architecture, keys, tensors):
    keys = keys | ({"general.architecture": architecture} if architecture else {})
    metadata = {
        f"{architecture}{key}" if key[0] == "." else key: (text if type(v) is str else u32)(v)
        for key, v in keys.items()
    }
    assert kind_of(PlannedModel(Path("m.gguf"), metadata, dict.fromkeys(tensors))) == kind


@pytest.mark.parametrize("path", [FIXTURE, FIXTURES / "v1" / "paged-00002-of-00002.gguf"])
def test_standard_paged_and_sharded_models_are_models(path):
    assert kind_of(open_model(path)) == "model"
