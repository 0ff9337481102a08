import filecmp
from pathlib import Path

import gguf
import numpy as np
import pytest

import oracles
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from oracles import llama_cpp, models
from tests.helpers import cluster, flip, run
from tests.interop.programs import BRIDGE
from tests.rewrite.test_layout import mixed, shards_of


@pytest.mark.parametrize(("name", "cap"), [("smollm2", "100M"), ("granite", "1G")])
def test_real_models_split_load_and_merge_back(name, cap, tokens):
    source = models.gguf(name)
    run("split", source, "--max-size", cap, "-o", "cut.gguf")
    shards = sorted(Path().glob("cut-*.gguf"))
    assert len(shards) == 3
    assert np.array_equal(
        llama_cpp.logits(shards[0], tokens[:16]), llama_cpp.logits(source, tokens[:16])
    )
    run("merge", *shards, "-o", "whole.gguf")
    assert filecmp.cmp("whole.gguf", source, shallow=False)


def test_llama_cpps_own_shard_set_is_clustered_and_restored(synthetic):
    oracles.run(llama_cpp.tool("gguf-split"), "--split-max-tensors", 30, "--no-tensor-first-split",
                synthetic["qwen"], "set")  # fmt: skip
    shards = sorted(Path().glob("set-*.gguf"))
    assert not gguf.GGUFReader(shards[0]).tensors
    cluster(shards[0])
    run("restore", *Path().glob("out-*.gguf"), "-o", "back")
    assert all(filecmp.cmp(shard, "back" / shard, shallow=False) for shard in shards)


@pytest.mark.parametrize("name", ["qwen", "qwen-fp8", "deepseek"])
def test_stock_llama_cpp_runs_a_synthetic_model_and_its_table_matters(synthetic, tokens, name):
    logits = llama_cpp.logits(synthetic[name], tokens[:32])
    assert np.isfinite(logits).all()
    key = f"{'deepseek41' if name == 'deepseek' else 'qwen4exp'}.ple.layer_multipliers"
    other = list(range(3, 11 if name == "deepseek" else 6))
    run("repack", synthetic[name], "--set", f"{key}={other}", "-o", "other.gguf")
    assert np.abs(llama_cpp.logits("other.gguf", tokens[:32]) - logits).max() > 0.1


@pytest.mark.parametrize("name", ["fixture", "deepseek"])
def test_stock_llama_cpp_refuses_a_paged_trunk(synthetic, tokens, name):
    with pytest.raises(RuntimeError, match="too few for the"):
        llama_cpp.logits(cluster(synthetic[name]), tokens[:4])


def test_llama_cpps_tools_merge_and_cut_a_bound_set_and_ggufkit_opens_what_they_write(
    model, tokens
):
    run("split", model, "--max-size", "11M", "-o", "ours.gguf")
    oracles.run(llama_cpp.tool("gguf-split"), "--merge", shards_of("ours")[0], "whole.gguf")
    oracles.run(llama_cpp.tool("gguf-split"), "--split-max-tensors", 30, "whole.gguf", "theirs")
    oracles.run(llama_cpp.tool("quantize"), "--keep-split", shards_of("ours")[0], "small", "Q8_0")
    firsts = [shards_of(stem)[0] for stem in ("ours", "theirs", "small")]
    run("validate", "whole.gguf", *firsts)
    expected = llama_cpp.logits(model, tokens[:8])
    *same, quantized = llama_cpp.logits_of_each(firsts, tokens[:8], launcher=BRIDGE)
    assert all(np.array_equal(each, expected) for each in same) and np.isfinite(quantized).all()


def test_the_bridge_does_not_load_a_set_with_another_models_shard(model, tokens):
    run("split", model, "--max-size", "11M", "-o", "a.gguf")
    flip(model, open_model(model).tensors[TABLE].offset)
    run("split", model, "--max-size", "11M", "-o", "b.gguf")
    first = mixed(shards_of("a"), shards_of("b"))
    with pytest.raises(RuntimeError, match="were not written together"):
        llama_cpp.logits(first, tokens[:4], launcher=BRIDGE)
