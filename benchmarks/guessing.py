"""How many of a layer's experts its router picks from the input of the layer before.

    python -m benchmarks.guessing

The reference runner reads 1,024 tokens of the fixtures' held-out text, so no drive is involved.
The trained fixture has hyper-connections, and Granite has a plain residual stream.
"""

import numpy as np

from ggufkit.container.model import open_model
from ggufkit.runner.layer import Step
from ggufkit.runner.model import Runner
from ggufkit.text.corpus import Corpus, first_tokens
from ggufkit.text.tokenizer import Tokenizer
from oracles import models
from tests.helpers import FIXTURE, HELD_OUT

ROUTER = "blk.{}.ffn_gate_inp"


def compare(path):
    runner, inputs, picks = Runner(model := open_model(path)), {}, {}
    tokens = first_tokens(Corpus((HELD_OUT,)), Tokenizer(model), 1024).reshape(4, -1)
    step = Step(
        runner.weights, tokens, on_routing=picks.__setitem__,
        on_input=lambda name, x, routed: inputs.__setitem__(name, x),
    )  # fmt: skip
    x, found = runner.begin(step), []
    for block in range(runner.layers):
        x = runner.block(step, block, x)
        if block:
            earlier = inputs[f"{ROUTER.format(block - 1)}.weight"]
            ranks = (-runner.weights.linear(ROUTER.format(block), earlier)).argsort().argsort()
            found.append(np.take_along_axis(ranks, picks[block], 1) < picks[block].shape[1])
    chance = picks[block].shape[1] / ranks.shape[1]
    print(f"{path.name}: {np.mean(found):.0%} of the picks, where chance gives {chance:.0%}")


if __name__ == "__main__":
    compare(FIXTURE)
    compare(models.gguf("granite"))
