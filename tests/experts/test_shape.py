from pathlib import Path

import numpy as np

from ggufkit.container.model import open_model
from ggufkit.experts.shape import experts_of
from tests.helpers import floats, moe_model, parts_of, run, run_json, with_changes


def with_more(name, *shape):
    """The model of 8 experts, with one more tensor in its first block."""
    tensor = {f"blk.0.{name}.weight": floats(np.ones(shape))}
    return with_changes(parts_of(moe_model()), tensors=tensor)


def sizes(path):
    groups = run_json("inspect", path)["groups"]
    return np.array([groups[name]["size"] for name in ("dense", "experts")])


def test_experts_share_the_slabs_of_their_chunk():
    path = with_more("ffn_up_chexps", 4, 16, 32)
    before, after = (experts_of(open_model(Path(each))) for each in ("moe.gguf", path))
    assert after.slabs(0) == [*before.slabs(0), 16 * 32 * 4 // 2]
    assert after.binding == before.binding
    assert list(sizes(path) - sizes("moe.gguf")) == [0, 4 * 16 * 32 * 4]


def test_a_plan_counts_chunks_among_the_experts():
    machine = ("--ram-gib", 8, "--vram-gib", 0, "--layout", "nvme")
    path = with_more("ffn_up_chexps", 4, 256, 256)
    before, after = (run_json("plan", each, *machine)["ram"] for each in ("moe.gguf", path))
    assert after["dense"] == before["dense"]
    assert after["experts"] >= before["experts"] + 2**20


def test_value_experts_are_experts_but_not_ranked_by_the_other_routers_counts():
    path = with_more("attn_v_exps", 8, 16, 32)
    assert list(sizes(path) - sizes("moe.gguf")) == [0, 8 * 16 * 32 * 4]
    assert experts_of(open_model(path)).slabs(0) == experts_of(open_model(moe_model())).slabs(0)


def test_a_value_expert_of_zeros_is_named():
    values = np.ones((4, 16, 32))
    values[2] = 0
    path = with_changes(parts_of(moe_model()), tensors={"blk.0.attn_v_exps.weight": floats(values)})
    printed = run("validate", path, code=1).output  # the toy model has no tokenizer
    assert "attn_v_exps.weight, expert 2" in printed


def test_the_norm_before_the_experts_is_dense():
    assert list(sizes(with_more("ffn_norm_exps", 32)) - sizes("moe.gguf")) == [128, 0]
