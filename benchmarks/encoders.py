"""`quantize` against llama-quantize on Granite: whole-process time, weighted error, and KLD.

    python -m benchmarks.encoders [TYPE...] [--speed]

Both sides use --pure with Q8_0 embeddings, all cores and a warm source, and end with a sync.
Quality is judged on the last four blocks, and --speed leaves it out. All types take about an hour
on two cores.
"""

import functools
import os
import sys

import numpy as np

from benchmarks.common import CORES, GGUFKIT, WORK, remove, timed, verdict
from benchmarks.quality import Judge
from ggufkit.container.header import encode_header
from ggufkit.container.model import open_model
from ggufkit.container.tensors import block_of
from ggufkit.quant.formats import ENCODABLE, NEED_IMATRIX
from ggufkit.quant.imatrix import read_imatrix
from oracles import llama_cpp, models

TYPES = [kind.name for kind in ENCODABLE if kind.quantized]
MIXES = {"IQ2_S": "IQ2_M", "MXFP4": "MXFP4_MOE"}  # that are based on a type of another name
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2"}
ALSO_WITH_AVX2 = ("IQ3_S", "IQ4_NL")
FIRST = 20  # of the blocks that are judged
# Where llama-quantize is slowest, both sides start at this block. By type, and with an imatrix.
SHORTENED = {
    **{(name, True): FIRST for name in ("Q2_K", "IQ3_XXS", "Q4_K", "Q4_1", "Q5_K", "Q5_1")},
    **dict.fromkeys((("IQ2_XS", True), ("IQ3_S", True), ("IQ3_S", False)), 12),
}


def target(name):
    if name.startswith(("IQ1", "IQ2")):
        return 20
    return 5 if name.endswith("_K") else {"IQ3_S": 25, "IQ4_NL": 3}.get(name, 1)


def peer(*arguments, output):
    command = (llama_cpp.tool("quantize"), *arguments[:-1], output, arguments[-1], CORES)
    return timed("sh", "-c", '"$@" && sync "$0"', output, *command)


def own(*arguments, processor=None):
    """The better of two runs. The first may have had kernels to compile."""
    environment = os.environ | (processor or {})
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = (*GGUFKIT, "quantize", *arguments, "--force")
    return min((timed(*command, env=environment) for _ in range(2)), key=lambda t: t.seconds)


@functools.cache
def from_block(first, source):
    if not first:
        return source
    model, path = open_model(source), WORK / f"granite-{first}-{source.name}"
    tensors = [t for t in model.tensors.values() if (block_of(t.name) or 0) >= first]
    with path.open("wb") as file:
        file.write(encode_header(model.metadata, tensors))
        for tensor in tensors:
            file.write(bytes(-file.tell() % 32))
            file.write(np.fromfile(source, np.uint8, tensor.nbytes, offset=tensor.offset))
        file.write(bytes(-file.tell() % 32))
    return path


def compare(name, source, imatrix, judge):
    ours, theirs = WORK / "granite-ours.gguf", WORK / "granite-theirs.gguf"
    options = (
        "--pure",
        "--token-embedding-type",
        "q8_0",
        *(("--imatrix", imatrix) if imatrix else ()),
        source,
    )
    slow = peer(*options, MIXES.get(name, name), output=theirs)
    fast = own(*options, MIXES.get(name, name), "-o", ours)
    times = f"llama-quantize {slow.seconds:.1f} s; ours {fast.seconds:.2f} s"
    print(f"{name} with{'' if imatrix else 'out'} an imatrix: {times}")
    verdict("  speed", slow.seconds / fast.seconds, at_least=target(name))
    if name in ALSO_WITH_AVX2:
        narrow = own(*options, name, "-o", ours, processor=AVX2)
        verdict("  with AVX2 alone", slow.seconds / narrow.seconds, at_least=target(name))
    if judge:
        weights = read_imatrix(imatrix, open_model(source)) if imatrix else None
        judge.compare(open_model(theirs), open_model(ours), weights)


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    whole, imatrix = models.gguf("granite"), models.imatrix("granite")
    judge = None if "--speed" in sys.argv else Judge(open_model(whole), FIRST)
    for name in [word for word in sys.argv[1:] if word in TYPES] or TYPES:
        if name not in NEED_IMATRIX:
            compare(name, from_block(SHORTENED.get((name, False), 0), whole), None, judge)
        if name not in ("Q2_0", "MXFP4", "Q8_0"):  # for which ggml uses none
            first = SHORTENED.get((name, True), 0)
            compare(name, from_block(first, whole), from_block(first, imatrix), judge)
    remove("granite")


if __name__ == "__main__":
    main()
