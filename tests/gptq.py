"""Another tool's calibrated file: GPTQ as its paper has it, to Q4_0, with no key of ggufkit's."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from ggufkit.container.metadata import u32
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.runner.layer import Step
from ggufkit.runner.model import Runner
from ggufkit.text.corpus import Corpus, first_tokens
from ggufkit.text.tokenizer import Tokenizer
from tests.defects import values_of
from tests.helpers import CALIBRATION, parts_of, write_gguf

_BLOCK, _DAMPING, _WINDOW = 32, 0.01, 256


def gptq_file(source, path, tokens=2048):
    """Every F16 matrix of the blocks is rounded on the inputs that it has in `source`."""
    model, (metadata, tensors) = open_model(Path(source)), parts_of(source)
    ids = first_tokens(Corpus((CALIBRATION,)), Tokenizer(model), tokens, Job())
    runner, inputs = Runner(model), defaultdict(list)

    def note(name, x, routed):
        x = runner.weights.rotation.apply(name, x)
        inputs[name, routed.expert if routed else 0].append(x.reshape(-1, x.shape[-1]))

    step = Step(runner.weights, ids.reshape(-1, _WINDOW), on_input=note)
    x = runner.begin(step)
    for number in range(runner.layers):
        x = runner.block(step, number, x)
        for name in {name for name, _ in inputs} & tensors.keys():
            kind, shape, _ = tensors[name]
            if kind == "F16" and shape[0] % _BLOCK == 0:
                slabs = enumerate(values_of(tensors[name]))
                data = b"".join(_rounded(w, inputs[name, expert]) for expert, w in slabs)
                tensors[name] = "Q4_0", shape, data
        inputs.clear()
    return write_gguf(path, metadata | {"general.file_type": u32(2)}, tensors)


def _rounded(weights, batches):
    """Each column's error is passed to the later ones by the inverse Hessian's Cholesky factor."""
    rows, width = weights.shape
    hessian = sum((x.T @ x for x in batches), np.zeros((width, width)))
    hessian += (_DAMPING * hessian.diagonal().mean() or 1.0) * np.eye(width)
    factor = np.linalg.cholesky(np.linalg.inv(hessian)).T.astype(np.float32)
    columns, blocks = weights.T.copy(), []
    for start in range(0, width, _BLOCK):
        end = start + _BLOCK
        block, errors = columns[start:end], np.empty((_BLOCK, rows), np.float32)
        scale = (block[np.abs(block).argmax(axis=0), np.arange(rows)] / -8).astype(np.float16)
        step, codes = np.where(scale, scale, 1).astype(np.float32), np.empty(errors.shape, np.uint8)
        for i, column in enumerate(range(start, end)):
            level = np.clip(np.round(block[i] / step), -8, 7)
            codes[i], errors[i] = level + 8, (block[i] - level * scale) / factor[column, column]
            block[i + 1 :] -= np.outer(factor[column, column + 1 : end], errors[i])
        columns[end:] -= factor[start:end, end:].T @ errors
        blocks.append(np.hstack([scale[:, None].view(np.uint8), (codes[:16] | codes[16:] << 4).T]))
    return np.hstack(blocks).tobytes()
