"""The data level of `verify`, in this tree and in another commit, from a warm cache.

python -m benchmarks.data_level COMMIT
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.against import ggufkit
from benchmarks.common import WORK, remove, verdict
from oracles import models
from scripts.same_bytes import ROOT, unpack

RUNS = 3


def main(commit):
    WORK.mkdir(parents=True, exist_ok=True)
    table, output, granite = WORK / "table.gguf", WORK / "level.gguf", models.gguf("granite")
    ggufkit(ROOT, "synth", "-o", table, "--rows-per-head", 500_000, "--force")
    jobs = {
        "Granite at Q8_0": ("quantize", granite, "Q8_0"),
        "Granite at Q4_K_M": ("quantize", granite, "Q4_K_M"),
        "Granite at iq3": ("quantize", granite, "iq3"),
        "a paged table at iq3": ("repack", table, "--cluster-ngrams", "--table-type", "iq3"),
    }
    with tempfile.TemporaryDirectory() as folder:
        trees = unpack(commit, Path(folder, "tree")), ROOT
        for name, job in jobs.items():
            ggufkit(ROOT, *job, "-o", output)
            words = "verify", job[1], output, "--skip", "behaviour"
            runs = [[ggufkit(tree, *words).seconds for tree in trees] for _ in range(RUNS)]
            old, new = map(min, zip(*runs, strict=True))
            verdict(f"{name}, {old:.2f} s then and {new:.2f} s now", new / old, at_most=2)
            remove("level")
    remove("table")


if __name__ == "__main__":
    main(*sys.argv[1:])
