from pathlib import Path

import numpy as np

from ggufkit.container.model import open_model
from tests.helpers import (
    cluster,
    dense_parts,
    floats,
    imatrix_for,
    moe_model,
    quantized,
    refusal,
    run,
    types_of,
    with_changes,
)


def test_a_mix_is_copied_whole_with_its_table_and_its_file_type(model):
    theirs = quantized(model, "Q4_K_M", output="theirs.gguf")
    run("quantize", model, "--types-from", "theirs.gguf", "-o", "ours.gguf")
    assert Path("ours.gguf").read_bytes() == theirs.path.read_bytes()
    assert "theirs" not in Path("ours.manifest.json").read_text()


def test_rules_outrank_it_and_an_imatrix_serves_its_types():
    source, name = moe_model(), "blk.1.ffn_up_exps.weight"
    imatrix = "--imatrix", imatrix_for(source)
    run("quantize", source, "--bpw", 2.5, *imatrix, "-o", "theirs.gguf")
    words = "quantize", source, "--types-from", "theirs.gguf", "--tensor-type", f"{name}=Q8_0"
    assert "an importance matrix" in refusal(*words)
    run(*words, *imatrix, "-o", "ours.gguf")
    assert types_of("ours.gguf") == types_of("theirs.gguf") | {name: "Q8_0"}
    assert "general.file_type" not in open_model(Path("ours.gguf")).metadata


def test_a_tensor_that_the_other_file_lacks_is_kept_and_named():
    quantized(with_changes(dense_parts(), path="tied.gguf"), "Q8_0", output="theirs.gguf")
    output = dense_parts()[1]["token_embd.weight"]
    source = with_changes(dense_parts(), {}, {"output.weight": output}, "untied.gguf")
    result = run("quantize", source, "--types-from", "theirs.gguf", "-o", "ours.gguf")
    assert "lacks output.weight" in result.stderr
    assert types_of("ours.gguf") == types_of("theirs.gguf") | {"output.weight": "F32"}


def test_a_paged_table_says_nothing_of_a_stock_one(model):
    cluster(quantized(model, "Q8_0").path, "paged.gguf")
    result = run("quantize", model, "--types-from", "paged.gguf", "-o", "ours.gguf")
    assert "lacks per_layer_token_embd.weight" in result.stderr


def test_another_model_a_second_goal_or_writing_over_it_is_refused():
    source = with_changes(dense_parts(), path="source.gguf")
    wider = {"blk.0.ffn_up.weight": floats(np.ones((96, 32)))}
    for other in (with_changes(dense_parts(), {}, wider), moe_model()):
        assert "is another model" in refusal("quantize", source, "--types-from", other)
    words = "quantize", source, "--types-from", quantized(source, "Q8_0").path
    assert "cannot both choose" in refusal(*words, "Q4_0")
    assert "cannot both choose" in refusal(*words, "--bpw", 4)
    assert "is an input" in refusal(*words, "-o", "out.gguf", "--force")
