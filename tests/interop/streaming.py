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


def statistics_in(output):
    """What --stats printed, by name. If several models report, a figure is the last one's."""
    found = re.findall(r"^  (\w[\w ]*?) +(\d+\.?\d*)", output, re.M)
    return {name: float(number) for name, number in found}


def figure(output, name):
    found = statistics_in(output)
    assert name in found, output
    return found[name]


def assert_streamed(output, mode):
    assert {"cache": ", in a cache of", "hints": ", with hints"}[mode] in output, output
    if mode == "cache":  # and every byte that is used has gone through it
        assert figure(output, "hit rate") < 100 and figure(output, "bandwidth") > 0, output


def expert_bytes(model):
    return experts_of(open_model(Path(model))).nbytes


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
