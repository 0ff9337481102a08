"""`exec` with models that llama.cpp finds itself, in its router mode or by -hf."""

import os
import shutil
from pathlib import Path

import psutil

import oracles
from ggufkit.units import GIB
from oracles import llama_cpp
from tests.helpers import FIXTURE
from tests.hub import COMMIT
from tests.interop import expert_models
from tests.interop.programs import EXEC, PROMPTS, server
from tests.interop.streaming import assert_streamed, figure


def put_too_large_a_model(path):
    path.parent.mkdir(parents=True)
    expert_models.larger_than(path, psutil.virtual_memory().total)


def test_a_router_streams_the_model_that_does_not_fit_and_no_other():
    put_too_large_a_model(Path("models/large/large.gguf"))
    shutil.copy(FIXTURE, "models/small.gguf")
    with server(*EXEC, "--stats", "--", llama_cpp.tool("server"), "--models-dir", "models") as it:
        for name in ("large", "small"):
            reply = it.post(
                "completion", prompt=PROMPTS[0], n_predict=4, ignore_eos=True, model=name
            )
            assert reply["tokens_predicted"] == 4
        children = psutil.Process(it.process.pid).children()
        assert max(each.memory_info().rss for each in children) < 4 * GIB
    log = Path("server.log").read_text()
    assert "of-00002.gguf does not fit, so its experts stream" in log
    assert "the experts of large" in log and "the experts of small" not in log


def test_a_model_that_hf_names_streams_if_it_does_not_fit(monkeypatch):
    repository = Path("home/models--org--repo")
    put_too_large_a_model(repository / "snapshots" / COMMIT / "m-F32.gguf")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setenv("LLAMA_CACHE", os.path.abspath("home"))
    command = (llama_cpp.tool("completion"), "-hf", "org/repo:F32", "--offline", "-c", 64)
    output = oracles.run(*EXEC, "--stats", "--", *command, "-p", "It", "-n", 2, "-no-cnv")
    assert_streamed(output, "cache")
    assert figure(output, "tokens") >= 2
