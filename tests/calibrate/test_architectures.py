import functools
from pathlib import Path

import numpy as np
import pytest

from ggufkit.calibrate.activations import LayerPass, Workers
from ggufkit.calibrate.calibration import Calibration
from ggufkit.calibrate.work_folder import WorkFolder
from ggufkit.container.model import open_model
from ggufkit.experts.shape import experts_of
from ggufkit.job import Job
from ggufkit.runner.model import RUNNABLE, Runner
from ggufkit.table.profile import read_profile
from ggufkit.text.corpus import Corpus
from oracles import random_models
from oracles.random_models import RECIPES, deepseek2, deepseek41, gemma3
from tests.helpers import CALIBRATION, HELD_OUT, quantized, run

NAMES = [name for name in RECIPES if name in RUNNABLE]
QUICK = ("deepseek2", "phi3")
BRIEFLY = ("--calibrate", CALIBRATION, "--calibrate-tokens", 128)


def model_of(recipe):
    return open_model(random_models.write(recipe, Path("m.gguf")))


def measured(model):
    run("profile", model.path, *BRIEFLY, "-o", "p", "--force")
    return read_profile(Path("p")).measured


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in NAMES],
)
def test_every_matrix_is_measured_and_rounded_by_its_own_inputs(name):
    model = model_of(RECIPES[name]())
    found = measured(model)
    run("quantize", model.path, "--bpw", 7, "--profile", "p", "--dry-run")
    output = quantized(model.path, "Q4_0", *BRIEFLY)
    rounded = output.keys.texts("ggufkit.feedback")
    coarse = {each for each in found.matrices if output.tensors[each].type.name == "Q4_0"}
    assert len(coarse) > len(found.matrices) / 2 and coarse - {*rounded} <= {"token_embd.weight"}
    for tensor, matrix in found.matrices.items():
        if tensor != "token_embd.weight":
            sums, shape = found.inputs[matrix.input], matrix.shape
            assert sums.shape == (np.prod(shape[2:]), 1 + shape[0]) and sums[:, 0].sum() >= 64
            assert matrix.sensitivity > 0, tensor
    old, new = Runner(model).weights, Runner(output).weights
    for tensor in rounded:
        values = old.rows(tensor)
        assert np.linalg.norm(new.rows(tensor) - values) < 0.2 * np.linalg.norm(values)


@pytest.mark.parametrize("name", [name for name in NAMES if "expert_count" in RECIPES[name]().keys])
def test_experts_are_counted_in_the_layers_that_route(name):
    model = model_of(RECIPES[name]())
    words = ("--corpus", HELD_OUT, "--experts", "--expert-tokens", 256)
    run("profile", model.path, *words, "-o", "p")
    experts, counts = experts_of(model), read_profile(Path("p")).experts.counts
    expected = [256 * experts.used[b] * (b in experts.routed) for b in range(experts.layers)]
    assert counts.sum(axis=1).tolist() == expected and any(expected)


def test_every_token_meets_each_head_of_latent_attention_but_not_each_expert():
    model = model_of(deepseek2())
    calibration = Calibration(model, Corpus((CALIBRATION,)), 128, Path("p"), Job())
    found = calibration.measure()
    for name, share, tokens in (("attn_k_b", 1, 4 * 128), ("ffn_up_exps", 3 / 12, 3 * 128)):
        tensor = model.tensors[f"blk.1.{name}.weight"]
        sums = found.inputs[found.matrices[tensor.name].input]
        assert calibration.cost.active_share(tensor) == share and sums[:, 0].sum() == tokens
        assert not np.allclose(sums[0, 1:], sums[1, 1:])


def test_a_pass_carries_what_blocks_pass_on_beside_their_output():
    model, tokens = model_of(deepseek41()), np.arange(200).reshape(2, -1)
    runner = Runner(model)
    seen = []

    def keep_the_heads_inputs(stage, earlier):
        with layers.recording("all", 0, ["output.weight"]) as inputs:
            layers.advance(stage, "all", functools.partial(inputs.step, runner.weights))
            seen.extend(x for x, _ in inputs.read(model.tensors["output.weight"]))

    with WorkFolder(Path("work"), "") as folder:
        layers = LayerPass(runner, Workers(2, 100, 0), folder, [tokens])
        layers.run("running", keep_the_heads_inputs, type(None))
    assert np.allclose(np.concatenate(seen), runner.hidden(tokens).reshape(200, -1), atol=1e-5)


def test_an_indexer_that_had_no_choice_to_make_is_not_taken_for_useless():
    roomy = {"attention.indexer.top_k": 512, "attention.indexer.candidate_source_layer": None}
    found = measured(model_of(deepseek41(roomy))).sensitivities
    others = [each for name, each in found.items() if name.startswith("blk.1.attn")]
    assert min(others) < found["blk.1.indexer.attn_q_b.weight"] < max(others)


def test_sensitivities_are_of_the_capped_logits():
    free, capped = (
        measured(model_of(gemma3({"final_logit_softcapping": cap}, layers=1))).sensitivities
        for cap in (0.0, 0.1)
    )
    assert all(capped[name] < 0.2 * free[name] for name in free)
