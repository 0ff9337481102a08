"""What more calibration tokens buy for an expert.

    python -m benchmarks.expert_tokens

A model with hundreds of experts gives each a small part of the sample. So some experts of Granite's
blocks 2 and 5 are given a random part of their tokens here, and rounded to Q3_K. Their error is
measured on the tokens of other documents that they get, relative to plain rounding's.
"""

import numpy as np

from benchmarks.perplexity import windows_of
from ggufkit.calibrate import gptq
from ggufkit.calibrate.activations import LayerInputs, router_of
from ggufkit.calibrate.sample import sample_of
from ggufkit.container.model import open_model
from ggufkit.container.types import TYPES
from ggufkit.job import Job
from ggufkit.quant import codec
from ggufkit.quant.gptq import Hessian, round_rows
from ggufkit.runner.model import Runner
from ggufkit.text.corpus import Corpus
from oracles import models, samples

BLOCKS, EXPERTS, TOKENS, KIND = (2, 5), 4, (20, 80, 320, 640, 1280, 2560, 4096), TYPES["Q3_K"]


def inputs_of(runner, tokens):
    """Return the inputs of the matrices in BLOCKS, and those tensors."""
    names = [n for n in runner.model.tensors if any(f"blk.{b}.ffn" in n for b in BLOCKS)]
    inputs, state = LayerInputs(runner.model, lambda x: lambda: x, names), {}
    step = inputs.step(runner.weights, tokens, 0)
    for stage in range(max(BLOCKS) + 1):
        step.passed.clear()
        state = runner.forward(stage, step, state)
    return inputs


def errors(runner, tensor, block, sample, held_out):
    """Return the relative error for each of TOKENS, over the first experts that have enough."""
    router, found = router_of(runner.model, block), []
    layer = gptq.moments_of(sample.read(router), router.width)
    for expert in range(tensor.shape[2]):
        (x, weights), *_ = [*sample.read(tensor, expert), ((), ())]
        if len(x) < max(TOKENS) or len(found) == EXPERTS:
            continue
        values = runner.weights.rows(tensor.name, expert * tensor.shape[1])[: tensor.shape[1]]
        truth = gptq.moments_of(held_out.read(tensor, expert), tensor.width).covariances[0]
        rounded = [codec.encode(KIND, values)]
        for count in TOKENS:
            some = np.sort(np.random.default_rng(0).permutation(len(x))[:count])
            moments = gptq.moments_of([(x[some], weights[some])], tensor.width)
            (hessian,) = gptq.regularized(moments, layer if "down" not in tensor.name else None)
            rounded.append(round_rows(KIND, values, Hessian.of(hessian)))
        changes = [codec.decode(KIND, each).reshape(values.shape) - values for each in rounded]
        plain, *costs = (np.vdot(each @ truth, each) for each in changes)
        found.append(np.array(costs) / plain)
    return np.mean(found, axis=0)


if __name__ == "__main__":
    runner = Runner(model := open_model(models.gguf("granite")))
    sample = inputs_of(
        runner, sample_of(model, Corpus((samples.calibration(),)), None, Job()).windows
    )
    others = np.concatenate([windows_of(model, kind, "tuning", 3) for kind in samples.KINDS])
    held_out = inputs_of(runner, others)
    print("tokens for an expert:", *TOKENS)
    for name in ("up", "down"):
        tensors = {block: model.tensors[f"blk.{block}.ffn_{name}_exps.weight"] for block in BLOCKS}
        each = [errors(runner, t, block, sample, held_out) for block, t in tensors.items()]
        print(f"ffn_{name}_exps:", *np.mean(each, axis=0).round(2), flush=True)
