"""KL divergence against table size on the trained fixture, on held-out text. A small-model result.

It also sets least-squares scales against scales that keep each block's norm.
"""

import numpy as np

import ggufkit
from benchmarks.common import WORK, remove
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.quant import codec
from ggufkit.quant.formats import parse_table_type
from ggufkit.units import MIB
from tests.helpers import CALIBRATION, FIXTURE, HELD_OUT, floats, parts_of, write_gguf

CLUSTERED = {"cluster_ngrams": True, "corpus": (CALIBRATION,)}
TYPE_NAMES = ("Q8_0", "IQ4_NL", "IQ3_S", "IQ3_XXS", "trellis3", "trellis2", "Q2_0")
TABLES = {
    **{name: {"table_type": name} for name in TYPE_NAMES},
    "IQ3_S, hot Q8_0": {"table_type": "IQ3_S", "hot_type": "Q8_0", "hot_gib": 0.002, **CLUSTERED},
    "dropped": {"table_type": "drop", "max_profiled_rows": 60_000, **CLUSTERED},
}


def repacked(name, options):
    path = WORK / f"quality-{name}.gguf"
    ggufkit.write(ggufkit.plan_repack(FIXTURE, path, ggufkit.Options(**options)))
    return path


def rescaled(name, rule):
    """Scaling a decoded block is the same as scaling its d."""
    metadata, tensors = parts_of(FIXTURE)
    stored, shape, data = tensors[TABLE]
    kind = parse_table_type(name, shape[0])
    values = codec.decode(TYPES[stored], np.frombuffer(data, np.uint8))
    x = np.pad(values, (0, -len(values) % kind.block)).reshape(-1, kind.block)
    y = codec.decode(kind, codec.encode(kind, x)).reshape(x.shape)
    xx, xy, yy = (each.sum(axis=1, keepdims=True) + 1e-30 for each in (x * x, x * y, y * y))
    rows = (y * (xy / yy if rule == "least squares" else np.sqrt(xx / yy))).ravel()[: len(values)]
    table = floats(rows.reshape(shape[::-1]))
    return write_gguf(WORK / f"quality-{name}-{rule}.gguf", metadata, tensors | {TABLE: table})


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    remove("quality")
    outputs = {name: repacked(name, options) for name, options in TABLES.items()}
    kept = {
        f"{name}, {rule}": rescaled(name, rule)
        for name in ("IQ4_NL", "IQ3_S", "IQ3_XXS", "trellis2")
        for rule in ("least squares", "norms kept")
    }
    paths = [FIXTURE, *outputs.values(), *kept.values()]
    report = ggufkit.verify(
        FIXTURE, paths, text=HELD_OUT, tokens=1 << 16, context=256, skip=["structure", "data"]
    )
    for name, path, result in zip(
        ["original", *outputs, *kept], paths, report.verdicts, strict=True
    ):
        m, size = result.checks[2].measures, ggufkit.inspect(path)["groups"]["table"]["size"]
        print(
            f"{name}: {'' if name in kept else f'{size / MIB:.2f} MiB, '}KLD {m['mean_kld']:.5f}, "
            f"perplexity {m['perplexity']:.2f}, on {m['tokens']:,} tokens"
        )
    remove("quality")


if __name__ == "__main__":
    main()
