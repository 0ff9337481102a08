"""This tree against another commit, on the same jobs in turn.

    python -m benchmarks.against COMMIT

Each job starts from a cold cache, and writing includes syncing. It needs 20 GB of disk.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import WORK, corpus_options, drop_cache, remove, timed, verdict
from oracles import llama_cpp, models
from scripts.same_bytes import ROOT, unpack

RUNS = 3
ROWS_PER_HEAD = 20_000_000 // 4  # of the real table's


def ggufkit(tree, *words):
    environment = os.environ | {"PYTHONPATH": str(tree)}
    return timed(sys.executable, "-P", "-m", "ggufkit", *words, env=environment)


def seconds(tree, command, source=None, *options):
    if not source:
        return ggufkit(tree, command).seconds
    remove("against")
    timed("sync")
    drop_cache(source)
    return ggufkit(tree, command, source, *options, "-o", WORK / "against.gguf").seconds


def main(commit):
    WORK.mkdir(parents=True, exist_ok=True)
    table, granite, corpus = WORK / "quarter.gguf", models.gguf("granite"), corpus_options()
    size = ("--rows-per-head", ROWS_PER_HEAD, "--vocab", llama_cpp.vocabulary("qwen35"))
    ggufkit(ROOT, "synth", "-o", table, *size, "--force")
    ggufkit(ROOT, "profile", table, *corpus, "-o", profile := WORK / "quarter.profile", "--force")
    jobs = {
        "--help": ("--help",),
        "clustering by a profile": ("repack", table, "--cluster-ngrams", "--profile", profile),
        "clustering by the corpus": ("repack", table, "--cluster-ngrams", *corpus),
        "split --max-size": ("split", granite, "--max-size", "1G"),
        "split --ram-gib": ("split", granite, "--ram-gib", 4),
        "quantize int4": ("quantize", granite, "int4"),
        "quantize iq3": ("quantize", granite, "iq3"),
    }
    with tempfile.TemporaryDirectory() as folder:
        trees = unpack(commit, Path(folder, "tree")), ROOT
        for name, job in jobs.items():
            _, *runs = (
                [seconds(tree, *job) for tree in trees] for _ in range(RUNS + 1)
            )  # compiles
            old, new = map(statistics.median, zip(*runs, strict=True))
            verdict(f"{name}, {old:.2f} s then and {new:.2f} s now", new / old, at_most=1)
    remove("against")
    remove("quarter")


if __name__ == "__main__":
    main(*sys.argv[1:])
