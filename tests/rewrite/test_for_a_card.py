"""`quantize --vram-gib` alone. tests/interop/test_from_the_hub.py checks it against llama.cpp."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.container.metadata import text, u32
from ggufkit.container.model import open_model
from ggufkit.llamacpp.context import context_bytes
from ggufkit.plan.machine import GPU_RESERVE
from ggufkit.units import GIB, KIB
from scripts import qwen_shapes
from tests.helpers import (
    dense_parts,
    floats,
    moe_model,
    refusal,
    run,
    run_json,
    types_of,
    with_changes,
    write_gguf,
)

TOKENS = "token_embd.weight"


def card(kib):
    return "--vram-gib", (GPU_RESERVE + kib * KIB) / GIB


def on_card(path, context):
    """The bytes that llama.cpp puts on a GPU: the context, and all but untied embeddings."""
    model = open_model(Path(path))
    weights = sum(tensor.nbytes for tensor in model.tensors.values())
    apart = model.tensors[TOKENS].nbytes if "output.weight" in model.tensors else 0
    return weights - apart + sum(context_bytes(model, context))


@pytest.fixture
def dense():
    metadata, tensors = dense_parts(blocks=8)
    parts = metadata, tensors | {"output.weight": tensors[TOKENS]}
    return with_changes(parts, {"general.name": text("Dense")}, path="dense.gguf")


@pytest.mark.parametrize(("kib", "context"), [(430, 256), (700, 512)])
def test_the_model_and_its_context_fill_the_card(dense, kib, context):
    result = run("quantize", dense, *card(kib), "--ctx", context, "-o", "out.gguf")
    assert 0.93 * kib * KIB < on_card("out.gguf", context) <= kib * KIB
    assert f"llama-server -m out.gguf -c {context}\n" in result.stdout


def test_embeddings_that_stay_in_ram_are_not_squeezed(dense):
    least = re.search(r"--vram-gib ([\d.]+)\.", refusal("quantize", dense, *card(1), "--ctx", 256))
    run("quantize", dense, "--vram-gib", least[1], "--ctx", 256)
    run("quantize", dense, *card(365), "--ctx", 256, "-o", "out.gguf")
    types = types_of("out.gguf")
    assert types[TOKENS] == "Q8_0" and types["blk.3.ffn_up.weight"] != "Q8_0"


def test_every_expert_lies_on_the_card_and_several_cards_add_up():
    model = moe_model()
    run("quantize", model, *card(600), "--ctx", 1, "-o", "one.gguf")
    plan = run_json("plan", "one.gguf", *card(600), "--ctx", 1, "--ram-gib", 8)
    assert plan["bytes"]["experts"]["ram"] == 0 and plan["bytes"]["experts"]["gpu"] > 500 * KIB
    two = f"{card(600)[1]},{card(600)[1]}"
    run("quantize", model, "--vram-gib", two, "--ctx", 1, "-o", "sizes/")
    (larger,) = Path("sizes").glob("moe-4*GiB-VRAM.gguf")
    assert larger.stat().st_size > 1.5 * Path("one.gguf").stat().st_size


def test_a_model_that_fits_is_left_as_it_is(dense):
    output = run_json("quantize", dense, "--vram-gib", "12GB", "--calibrate", "auto")["outputs"][0]
    assert output["exact"] and Path(output["model"]).read_bytes() == dense.read_bytes()


@pytest.mark.parametrize("flag", ["--vram-gib", "--ram-gib"])
def test_a_projector_takes_its_weights_and_room_to_work(dense, flag):
    def least():
        return float(re.search(rf"{flag} ([\d.]+)\.", refusal("quantize", dense, flag, 1))[1])

    alone = least()
    keys = {"general.architecture": text("clip"), "clip.vision.projection_dim": u32(32)}
    write_gguf("mmproj-dense.gguf", keys, {"v.weight": floats(np.zeros((2048, 4096)))})
    assert 0.52 <= least() - alone <= 0.58
    assert "--mmproj mmproj-dense.gguf" in run("quantize", dense, flag, least()).stdout


def test_a_model_with_recurrent_state_runs_with_the_one_slot_that_was_counted(model):
    plan = ggufkit.plan_repack(model, "out.gguf", ggufkit.Options(vram_gib="3GB", fit=True))
    assert shlex.join(plan.launch).endswith("-c 8192 --parallel 1")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("Q8_0", "--vram-gib", 12), "does not go with a TYPE"),
        (("--bpw", 4, "--vram-gib", 12), "does not go with a TYPE"),
        (("--vram-gib", 0), "no memory to fit"),
        (("--vram-gib", 12, "--unified"), "--unified needs --ram-gib"),
        (("--vram-gib", 12, "--reserve-gib", 1), "--reserve-gib needs --ram-gib"),
    ],
)
def test_options_that_do_not_go_with_a_card_are_refused(dense, words, cause):
    assert cause in refusal("quantize", dense, *words)


def test_plan_offers_it_only_where_the_loss_is_bearable():
    qwen_shapes.write("qwen.gguf")

    def offers(vram):
        remedies = run_json("plan", "qwen.gguf", "--ram-gib", 128, "--vram-gib", vram)["remedies"]
        return [each["commands"] for each in remedies if each["id"] == "quantize-for-gpu"]

    assert offers(64) == [[["ggufkit", "quantize", "qwen.gguf", "--vram-gib", "64"]]]
    assert offers(12) == offers(96) == []
