from pathlib import Path

import gguf
import numpy as np
import pytest

import ggufkit
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.errors import UsageError
from tests.helpers import FIXTURE, contents, refusal, run, tensor_bytes


def test_the_real_geometry_is_qwens():
    task = ggufkit.plan_synth("real.gguf", rows_per_head=None).tasks[0]
    sizes = task.metadata["qwen4exp.ple.head_vocab_sizes"].decode()
    assert (sizes[0], sizes[-1], sum(sizes)) == (20_000_003, 20_000_171, 320_001_446)
    assert (task.tensors[-1].shape, round(task.tensors[-1].nbytes / 2**30, 1)) == (
        (160, 320_001_536),
        26.8,
    )


def test_qwen4_35b_has_its_published_size_of_table_and_the_inferred_shapes():
    plan = ggufkit.plan_synth(
        "m.gguf", geometry="qwen4-35b", rows_per_head="real", table_type="BF16"
    )
    tensors = {tensor.name: tensor for tensor in plan.tasks[0].tensors}
    assert (tensors[TABLE].shape[0], round(tensors[TABLE].nbytes / 2**30, 2)) == (128, 38.15)
    assert tensors["blk.0.ffn_up_exps.weight"].shape[:2] == (2048, 512)


def test_a_geometry_that_is_unknown_or_of_another_architecture_is_refused():
    options = ("--arch", "deepseek41", "--geometry", "qwen4-35b")
    assert "Leave out --arch" in refusal("synth", "-o", "m.gguf", *options)
    with pytest.raises(UsageError, match="or qwen4-35b"):
        ggufkit.plan_synth("m.gguf", geometry="qwen5")


def test_a_seed_gives_one_model_at_any_thread_count():
    for folder, options in {
        "a": ("--threads", 1),
        "b": ("--threads", 3),
        "c": ("--seed", 1),
    }.items():
        Path(folder).mkdir()
        run(
            "synth", "-o", f"{folder}/m.gguf", "--rows-per-head", 5000, "--vocab", FIXTURE, *options
        )
    assert contents("a") == contents("b") != contents("c")


@pytest.mark.parametrize(
    "kind", ["Q4_0", "Q4_1", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "BF16"]
)
def test_rows_are_about_as_large_as_real_ones(kind):
    run("synth", "-o", "m.gguf", "--arch", "deepseek41", "--rows-per-head", 2, "--table-type", kind)
    data = np.frombuffer(tensor_bytes(open_model(Path("m.gguf")).tensors[TABLE]), np.uint8)
    rows = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    assert 0.007 < rows.std() < 0.014 and abs(rows.mean()) < 0.001


def test_a_type_that_the_rows_do_not_fit_is_refused():
    assert "IQ4_NL" in refusal("synth", "-o", "m.gguf", "--table-type", "iq3_s")
