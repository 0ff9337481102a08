"""Running a model with its experts streamed, and reading the statistics that the bridge prints."""

import re
from pathlib import Path

import numpy as np

from ggufkit.container.model import open_model
from ggufkit.experts.shape import experts_of
from ggufkit.units import GIB
from oracles import llama_cpp
from tests.interop.programs import EXEC

MODES = ["cache", "hints"]


def figure(output, name):
    found = re.findall(rf"^  {name} +([\d.]+)", output, re.M)
    assert found, output
    return float(found[-1])


def assert_streamed(output, mode):
    assert {"cache": ", in a cache of", "hints": ", with hints"}[mode] in output, output
    if mode == "cache":  # and every byte that is used has gone through it
        assert figure(output, "hit rate") < 100 and figure(output, "bandwidth") > 0, output


def expert_bytes(model):
    experts = experts_of(open_model(Path(model)))
    return sum(tensor.nbytes for block in experts.tensors.values() for tensor in block)


def launcher(model, mode, share=0.3, *more):
    size = ("--cache-gib", share * expert_bytes(model) / GIB) if mode == "cache" else ()
    return *EXEC, "--stream", mode, *size, "--stats", *more, "--"


def assert_identical(model, tokens, *options, modes=MODES, share=0.3, original=None, **probe):
    """Returns the last mode's output."""
    expected = llama_cpp.run_probe([original or model], tokens, "-n", *options, **probe).files
    assert np.isfinite(np.frombuffer(expected["0.logits"], np.float32)).all()
    for mode in modes:
        streaming = launcher(model, mode, share)
        done = llama_cpp.run_probe([model], tokens, "-n", *options, launcher=streaming, **probe)
        assert_streamed(done.output, mode)
        assert bool(done.files == expected), mode
    return done.output
