"""Reading experts ahead on a guess, and sharing reads among the tokens of a step."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.metadata import u32
from ggufkit.container.model import open_model
from ggufkit.experts.shape import experts_of
from oracles import llama_cpp, models, random_models
from tests.helpers import FIXTURE, floats, parts_of, write_gguf
from tests.interop.programs import PROMPTS, server
from tests.interop.streaming import assert_identical, figure, launcher


def foreseen_and_wasted(model, tokens, *options, share=0.4):
    """Both are in MiB a token. How many guesses are read in time depends on the drive."""
    output = assert_identical(model, tokens, *options, modes=["cache"], share=share)
    wasted = figure(output, "wasted")
    return (figure(output, "read") - wasted) * figure(output, "foreseen") / 100, wasted


@pytest.mark.parametrize("options", [("-b", 1), ("-b", 2, "-s", 2)], ids=str)
def test_most_of_what_is_read_on_a_guess_is_picked(tokens, options):
    granite = models.quantized("granite", "Q4_K_M")
    foreseen, wasted = foreseen_and_wasted(granite, tokens[:24], *options)
    assert foreseen > 2 * wasted and foreseen > 0


def test_a_bias_that_steers_the_routers_choice_steers_the_guess_too(tokens):
    """DeepSeek-V3 adds it after a sigmoid. Here it rules out three experts, whose logits are always
    the largest by far, and a token picks three."""
    metadata, tensors = parts_of(models.tiny() / "deepseek2.gguf")
    metadata |= {f"deepseek2.expert_group_{key}": u32(1) for key in ("count", "used_count")}

    def values(name):
        _, shape, data = tensors[name]
        return np.frombuffer(data, np.float32).reshape(shape[::-1]).copy()

    embeddings = values("token_embd.weight")
    embeddings[:, 0] = 10 * embeddings.std()
    tensors["token_embd.weight"] = floats(embeddings)
    for block in (1, 2):
        rows = values(router := f"blk.{block}.ffn_gate_inp.weight")
        rows[:, 0] = 100 * (ruled_out := np.arange(len(rows)) < 3)
        tensors[router] = floats(rows)
        tensors[f"blk.{block}.exp_probs_b.bias"] = floats(-2.0 * ruled_out)
    model = write_gguf("steered.gguf", metadata, tensors)
    output = assert_identical(model, tokens[:200], "-b", 1, modes=["cache"], share=0.5)
    assert figure(output, "foreseen") > 0


def test_a_step_of_several_tokens_reads_an_expert_once(tokens):
    granite, ids = models.quantized("granite", "Q4_K_M"), tokens[:16]
    alone, together = (
        llama_cpp.run_probe([granite], ids, "-b", step, launcher=launcher(granite, "cache", 0.1))
        for step in (1, 4)
    )
    assert figure(together.output, "read") < 0.75 * figure(alone.output, "read")


@pytest.mark.parametrize("drafter", ["draft-mtp", "draft-simple"])
def test_llama_server_drafts_as_it_does_without_the_bridge(drafter):
    model, drafting = FIXTURE, ("--spec-type", drafter)
    if drafter == "draft-mtp":
        model = random_models.write(random_models.RECIPES["deepseek2-mtp"](), Path("mtp.gguf"))
    else:
        drafting += ("-md", shutil.copy(FIXTURE, "draft.gguf"))
    command, replies = (llama_cpp.tool("server"), "-m", model, "--no-repack", *drafting), []
    for start in ((), launcher(model, "cache", 0.5)):
        with server(*start, *command) as running:
            reply = running.post("completion", prompt=PROMPTS[0], n_predict=24, ignore_eos=True)
        replies.append(
            [reply["content"], *map(reply["timings"].get, ("draft_n", "draft_n_accepted"))]
        )
    assert replies[0] == replies[1] and replies[0][1] > 0
    assert ", in a cache of" in Path("server.log").read_text()


@pytest.mark.slow
def test_every_mixture_of_experts_in_llama_cpps_tests_gives_stocks_logits():
    """Most have two experts and use both, so each is also run with one, which leaves a guess."""
    saved = [path for path in llama_cpp.saved_models(Path("saved")) if experts_of(open_model(path))]
    saved.remove(Path("saved/refact-moe.gguf"))  # Its graph leaves its experts out.
    assert len(saved) > 50
    for model in saved:
        metadata, tensors = parts_of(model)
        fewer = {f"{open_model(model).architecture}.expert_used_count": u32(1)}
        assert_identical(model, range(1, 25), "-b", 3, share=0.001)
        changed = write_gguf("one.gguf", metadata | fewer, tensors)
        assert_identical(changed, range(1, 25), "-b", 1, modes=["cache"], share=0.6)
