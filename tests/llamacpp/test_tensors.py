"""Which tensors stay in float when their model is quantized."""

import numpy as np
import pytest

from ggufkit.container.metadata import text, u32
from tests.helpers import floats, refusal, run, types_of, write_gguf

MATRIX, KERNEL = np.ones((4, 64)), np.ones((64, 3))
TOKENIZER = {"tokenizer.ggml.model": text("gpt2")}
ADAPTER = {"general.type": text("adapter")}


def blocks(architecture):
    return {f"{architecture}.block_count": u32(1)}


@pytest.mark.parametrize(
    ("architecture", "keys", "name", "values", "kind"),
    [
        ("lfm2", blocks("lfm2"), "blk.0.shortconv.conv.weight", KERNEL, "F32"),
        ("lfm2", blocks("lfm2"), "blk.0.shortconv.in_proj.weight", MATRIX, "Q8_0"),
        ("llama", blocks("llama"), "blk.0.attn_gate.weight", MATRIX, "Q8_0"),
        ("limite", blocks("limite"), "blk.0.attn_gate.weight", MATRIX, "F32"),
        ("zaya1", blocks("zaya1"), "blk.0.cca_conv_grp.weight", MATRIX, "F32"),
        ("clip", {}, "v.position_embd.weight", MATRIX, "F32"),
        ("clip", {}, "a.conv2d.0.weight", MATRIX, "F32"),
        ("clip", {}, "mm.input_projection.weight", MATRIX, "F32"),
        ("clip", {}, "mm.a.input_projection.weight", MATRIX, "Q8_0"),
        ("clip", {}, "v.sam.blk.0.attn.pos_h.weight", MATRIX, "F32"),
        ("clip", {}, "v.resample_query_768.weight", MATRIX, "F32"),
        ("clip", {}, "a.gen.code.out_embd.weight", MATRIX, "F32"),
        ("clip", {}, "a.gen.hift.ups.0.weight", np.ones((2, 4, 32)), "F32"),
        ("clip", {}, "v.blk.0.ffn_up_exps.weight", np.ones((2, 4, 32)), "Q8_0"),
        ("clip", {}, "v.blk.0.ffn_up.weight", MATRIX, "Q8_0"),
        ("llama", ADAPTER, "blk.0.attn_q.weight.lora_a", MATRIX, "Q8_0"),
        ("llama", ADAPTER, "blk.0.ffn_gate_inp.weight.lora_a", MATRIX, "F32"),
        ("hyvid", {}, "cond_type_embedding.weight", MATRIX, "F32"),
        ("hyvid", {}, "blocks.0.proj.weight", MATRIX, "Q8_0"),
        ("qwen3asr", TOKENIZER, "audio.conv_out.weight", MATRIX, "F32"),
    ],
)
def test_what_stays_in_float_goes_by_architecture_and_kind(architecture, keys, name, values, kind):
    metadata = {"general.architecture": text(architecture), **keys}
    write_gguf("m.gguf", metadata, {name: floats(values), "other.weight": floats(MATRIX)})
    said = run("quantize", "m.gguf", "Q8_0", "-o", "out.gguf").stderr
    assert types_of("out.gguf") == {name: kind, "other.weight": "Q8_0"}
    assert ("is no llama.cpp model" in said) == (architecture in ("hyvid", "qwen3asr"))


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("qwen4exp", "blk.0.ple_conv1d.weight"), ("minimax-m3", "blk.0.indexer.attn_k.weight")],
)
def test_a_plain_type_also_keeps_what_the_converter_writes_in_float(architecture, name):
    metadata = {"general.architecture": text(architecture), **blocks(architecture)}
    write_gguf("m.gguf", metadata, {name: floats(MATRIX)})
    assert "nothing would change" in refusal("quantize", "m.gguf", "int4")
