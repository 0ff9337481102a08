"""`quantize` against llama-quantize on Granite: whole-process time, weighted error, and KLD.

Both sides use --pure with Q8_0 embeddings, all cores and a warm source, and end with a sync.
Arguments name the types to run, and --imatrix leaves out the runs without one. All of them take
about 40 minutes on two cores.
"""

import os
import re
import sys

import numpy as np

from benchmarks.common import GGUFKIT, WORK, remove, timed, verdict
from ggufkit.container.header import encode_header
from ggufkit.container.model import open_model
from ggufkit.container.roles import needs_float
from ggufkit.quant import codec
from ggufkit.quant.imatrix import read_imatrix
from oracles import REPOSITORY, llama_cpp, models

SPEEDUPS = {"IQ3_S": 25, "IQ3_XXS": 25, "IQ4_NL": 3, "IQ4_XS": 3, "Q4_K": 3}
TYPES = (*SPEEDUPS, "Q4_0", "Q5_0", "Q6_K", "Q8_0")
TEXT = ("-f", REPOSITORY / "fixtures" / "held-out.txt", "-c", 256, "--chunks", 4)
BASE = WORK / "granite-logits.bin"


def all_ones(imatrix):
    """llama-quantize refuses IQ3_XXS without an importance matrix."""
    header, path = open_model(imatrix).shards[0], WORK / "granite-ones.gguf"
    data = bytearray(imatrix.read_bytes())
    assert data.startswith(encode_header(header.metadata, header.tensors))
    for tensor in header.tensors:
        data[tensor.offset : tensor.end] = np.ones(tensor.nbytes // 4, np.float32).tobytes()
    path.write_bytes(data)
    return path


def weighted_rmse(source, output, imatrix):
    """Over every eighth row of each matrix but the embeddings."""
    noise = signal = 0.0
    for name, old in source.tensors.items():
        if needs_float(old) or not name.startswith("blk."):
            continue
        x, y = (
            codec.decode(
                t.type, np.memmap(t.path, np.uint8, "r", t.offset, (t.rows, t.row_bytes))[::8]
            )
            for t in (old, output.tensors[name])
        )
        sums = imatrix.for_tensor(old) if imatrix else np.ones((1, old.width), np.float32)
        weights = sums / np.maximum(sums.mean(axis=1, keepdims=True), 1e-30)
        by_expert = (len(sums), -1, old.width)
        noise += float((np.square(x - y).reshape(by_expert).sum(axis=1) * weights).sum())
        signal += float((np.square(x).reshape(by_expert).sum(axis=1) * weights).sum())
    return (noise / signal) ** 0.5


def divergence(model):
    options = ("--kl-divergence-base", BASE, "--kl-divergence")
    output = timed(llama_cpp.tool("perplexity"), "-m", model, *TEXT, *options).output
    return map(float, re.search(r"Mean +KLD: +([-\d.]+) ± +([\d.]+)", output).groups())


def compare(source, name, imatrix):
    ours, theirs = WORK / "granite-ours.gguf", WORK / "granite-theirs.gguf"
    given = ("--imatrix", imatrix) if imatrix else ()
    needed = given or (
        ("--imatrix", all_ones(models.imatrix("granite"))) if name == "IQ3_XXS" else ()
    )
    peer = timed(
        "sh", "-c", '"$@" && sync "$0"', theirs, llama_cpp.tool("quantize"), "--pure", *needed,
        "--token-embedding-type", "q8_0", source.path, theirs, name, os.cpu_count(),
    )  # fmt: skip
    command = (*GGUFKIT, "quantize", source.path, name, "--pure", *given, "-o", ours, "--force",
               "--tensor-type", "token_embd=Q8_0")  # fmt: skip
    own = min((timed(*command) for _ in range(2)), key=lambda each: each.seconds)  # one compiles
    print(f"{name} with{'' if imatrix else 'out'} an imatrix: llama-quantize {peer}; ours {own}")
    verdict("  speed", peer.seconds / own.seconds, at_least=SPEEDUPS.get(name, round(1 / 1.5, 3)))

    weights = read_imatrix(imatrix, source) if imatrix else None
    errors = [weighted_rmse(source, open_model(path), weights) for path in (theirs, ours)]
    verdict(f"  RMSE {errors[0]:.4f} and {errors[1]:.4f}", errors[1] / errors[0], at_most=1.01)
    (their_kld, their_error), (our_kld, our_error) = divergence(theirs), divergence(ours)
    excess = (our_kld - their_kld) / np.hypot(their_error, our_error)
    verdict(f"  KLD {their_kld:.4f} and {our_kld:.4f}", excess, at_most=3, unit=" standard errors")


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    source = open_model(models.gguf("granite"))
    timed(llama_cpp.tool("perplexity"), "-m", source.path, *TEXT, "--kl-divergence-base", BASE)
    for name in [word for word in sys.argv[1:] if word in TYPES] or TYPES:
        for imatrix in (None, models.imatrix("granite"))["--imatrix" in sys.argv :]:
            compare(source, name, imatrix)
    remove("granite")


if __name__ == "__main__":
    main()
