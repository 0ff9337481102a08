"""What choosing types and calibrating cost, and how that grows with the model.

    python -m benchmarks.calibrating [--against COMMIT] [choosing] [whole] [growth] [estimate]

It takes about 40 minutes on two cores, once `benchmarks.peers` has been run. `--against` also
times that commit on the whole model.
"""

import argparse
import functools
import os
import re
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.against import ggufkit
from benchmarks.common import GGUFKIT, WORK, best_of, remove, timed, verdict
from benchmarks.encoders import peer
from ggufkit.calibrate.activations import matrices_of
from ggufkit.calibrate.cost import Cost
from ggufkit.calibrate.sample import Sample, default_tokens
from ggufkit.container.header import TensorSpec, encode_header
from ggufkit.container.metadata import u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import block_of
from ggufkit.container.types import TYPES
from ggufkit.job import Job
from ggufkit.runner.model import Runner
from oracles import models, samples
from scripts import qwen_shapes
from scripts.qwen_shapes import write_hollow
from scripts.same_bytes import unpack

MIX = "Q3_K_M"  # the one that llama-quantize makes soonest
OUTPUT = WORK / "timed.gguf"
COMMAND = ("quantize", "-o", OUTPUT, "--force")
QUANTIZE = (*GGUFKIT, *COMMAND)


def choosing():
    source, imatrix = models.gguf("granite"), ("--imatrix", peers.imatrix("granite")[0])
    for mix in peers.MIXES["granite"]:
        size = peers.figures("granite", mix)["size"]
        plain, own = (
            best_of(2, *QUANTIZE, source, *goal, *imatrix) for goal in ([mix], ["--size", size])
        )
        verdict(f"{mix}: {plain}; its size: {own}", own.seconds / plain.seconds, at_most=1.5)


def whole(commit):
    source, size = models.gguf("granite"), peers.figures("granite", MIX)["size"]
    (WORK / "granite-peer.seconds").unlink()
    imatrix, seconds = peers.imatrix("granite")
    seconds += peer("--imatrix", imatrix, source, MIX, output=WORK / "timed-peer.gguf").seconds
    words = source, "--size", size, "--calibrate", samples.calibration()
    own = timed(*QUANTIZE, *words)
    print(own.output)
    verdict(f"llama.cpp {seconds:.0f} s; ours {own}", own.seconds / seconds, at_most=3)
    if commit:
        with tempfile.TemporaryDirectory() as folder:
            tree = unpack(commit, Path(folder, "tree"))
            then = ggufkit(tree, *COMMAND, *words)
        verdict(f"{commit} {then}", own.seconds / then.seconds, at_most=2)


def growth():
    """Time the calibration of Granite's first 3, 6 and 12 blocks, on 2,048 tokens."""
    model, path = open_model(models.gguf("granite")), WORK / "timed-part.gguf"
    for blocks in (3, 6, 12):
        tensors = [t for t in model.tensors.values() if (block_of(t.name) or 0) < blocks]
        header = encode_header(model.metadata | {"granitemoe.block_count": u32(blocks)}, tensors)
        with path.open("wb") as out, model.path.open("rb") as source:
            out.write(header + bytes(-len(header) % 32))
            for tensor in tensors:
                out.write(os.pread(source.fileno(), tensor.nbytes, tensor.offset))
        text = ("--calibrate", samples.calibration(), "--calibrate-tokens", 2048)
        took = timed(*QUANTIZE, path, "--bpw", 4, *text)
        disk = re.findall(r"takes up to (.*) of disk", took.output)[-1]
        print(f"{blocks} blocks: {took}, {disk} of disk", flush=True)


def estimate():
    """Print ggufkit's estimates for Qwen3.8-Flash-Next's shapes, and for a 35B model that has 40
    layers of 256 experts of 2,048 by 512, with 8 in use."""
    keys = {"block_count": 40, "expert_count": 256, "expert_used_count": 8}
    metadata = open_model(models.gguf("granite")).metadata
    metadata = metadata | {f"granitemoe.{key}": u32(n) for key, n in keys.items()}
    layer = {"attn_q": (2048, 8192), "attn_k": (2048, 512), "attn_v": (2048, 512)}
    layer |= {"attn_output": (4096, 2048), "ffn_down_exps": (512, 2048, 256)}
    layer |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (2048, 512, 256))
    shapes = {f"blk.{n}.{name}": shape for n in range(40) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("token_embd", "output"), (2048, 248320))
    tensors = [TensorSpec(f"{name}.weight", shape, TYPES["BF16"]) for name, shape in shapes.items()]
    paths = {
        "a 35B mixture of experts": write_hollow(WORK / "timed-35B.gguf", metadata, tensors),
        "Qwen3.8": qwen_shapes.write(WORK / "timed-qwen.gguf"),
    }
    for name, path in paths.items():
        model = open_model(path)
        windows = np.zeros((default_tokens(model, has_auto=False) // 512, 512), np.int32)
        sample = Sample(windows, windows[:, :16].reshape(-1, 1), windows[:12, :128])
        matrices = matrices_of(model).values()
        cost = Cost(Runner(model), sample, matrices, Job())
        hours = cost.seconds_to_measure() / 3600, cost.seconds_to_round(matrices) / 3600
        label = f"{name}, on {windows.size:,} tokens and {cost.workers.threads} threads"
        print("{}: {:.1f} hours to measure, {:.1f} to round".format(label, *hours))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--against")
    parser.add_argument("parts", nargs="*", default=("choosing", "whole", "growth", "estimate"))
    arguments = parser.parse_args()
    parts = {"choosing": choosing, "growth": growth, "estimate": estimate}
    parts["whole"] = functools.partial(whole, arguments.against)
    for part in arguments.parts:
        parts[part]()
    remove("timed")
