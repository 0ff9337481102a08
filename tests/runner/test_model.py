from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.runner.model import Runner
from tests.helpers import (
    FIXTURE,
    FIXTURES,
    cluster,
    floats,
    moe_model,
    parts_of,
    refusal,
    run,
    write_gguf,
)

GOLDEN = np.load(FIXTURES / "golden-logits.npz")


def logits(path, tokens=GOLDEN["tokens"]):
    runner = Runner(open_model(Path(path)))
    return runner.logits(runner.hidden(np.atleast_2d(tokens)))


def test_the_fixtures_logits_are_llama_cpps():
    assert np.abs(logits(FIXTURE)[0, GOLDEN["positions"]] - GOLDEN["logits"]).max() < 1e-3


def test_a_paged_model_gives_the_very_same_logits():
    assert np.array_equal(logits(cluster(FIXTURE, "out.gguf", "--hot-gib", 0.002)), logits(FIXTURE))


def test_sequences_of_one_batch_do_not_affect_each_other():
    batch = GOLDEN["tokens"].reshape(2, -1)
    assert np.abs(logits(FIXTURE, batch)[1] - logits(FIXTURE, batch[1])[0]).max() < 1e-3


def test_only_the_picked_experts_and_rows_are_read(monkeypatch):
    runner, read = Runner(open_model(FIXTURE)), []
    file = runner.weights.opener(FIXTURE)
    monkeypatch.setattr(
        file,
        "read_into",
        lambda into, at, real=file.read_into: (read.append((at, into.nbytes)), real(into, at)),
    )
    runner.hidden(np.array([[77]]))
    for name, share in ((TABLE, 16 / 161_280), ("blk.1.ffn_up_exps.weight", 2 / 8)):
        tensor = runner.model.tensors[name]
        assert sum(size for at, size in read if tensor.offset <= at < tensor.end) == pytest.approx(
            share * tensor.nbytes
        )


def test_generate_prints_recognisable_text():
    words = run("generate", FIXTURE, "-p", "Captain Wentworth", "-n", 8).stdout
    assert words == "Captain Wentworth, who had been in the same way\n"


def test_what_the_runner_lacks_is_refused_by_name():
    assert "lacks the architecture toy" in refusal("generate", moe_model(), "-p", "a")
    metadata, tensors = parts_of(FIXTURE)
    write_gguf("extra.gguf", metadata, tensors | {"blk.0.novelty.weight": floats(np.ones(4))})
    assert "blk.0.novelty.weight" in refusal("generate", "extra.gguf", "-p", "a")
    write_gguf("odd.gguf", metadata, tensors | {"blk.0.ssm_a": floats(np.ones(5))})
    assert "do not fit" in refusal("generate", "odd.gguf", "-p", "a")
