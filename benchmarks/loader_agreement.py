"""Whether `validate --target llama.cpp` and llama.cpp agree on which changed models load.

    python -m benchmarks.loader_agreement [SEED [CASES]]

The cases go in turn through a tiny model of each architecture whose tensors' shapes are known. A
model loads if llama-completion gets as far as its first token, so an abort in the first graph is a
refusal too.
"""

import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import ggufkit
from benchmarks.mutations import Mutant, mutate
from ggufkit.llamacpp.architectures import ARCHITECTURES
from oracles import llama_cpp, models
from tests.helpers import parts_of, write_gguf

_ONE_TOKEN = ("-p", "It is", "-n", 1, "-c", 256, "-t", 1, "--temp", 0, "-no-cnv", "--fit", "off")
_CAUSE = re.compile(r".*(error|ASSERT|what\(\)|fatal|unsupported).*", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    architecture: str
    change: str
    refusal: str  # llama.cpp's; empty if it loaded
    complaint: str  # validate's; empty if it passed

    @property
    def agrees(self):
        return bool(self.refusal) == bool(self.complaint)

    def __str__(self):
        theirs, ours = self.refusal or "loads", self.complaint or "passes"
        return f"{self.architecture}: {self.change}\n  llama.cpp: {theirs}\n  validate: {ours}"


def refusal_of(path, *options):
    command = [llama_cpp.tool("completion"), "-m", path, *_ONE_TOKEN, *options]
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True,
        errors="replace", env=os.environ | {"GGML_NO_BACKTRACE": "1"}, timeout=120,
    )  # fmt: skip
    if not done.returncode:
        return ""
    cause = _CAUSE.search(done.stderr)
    return cause[0][-200:] if cause else f"exit status {done.returncode}"


def complaint_of(path):
    (verdict,) = ggufkit.validate(path, target="llama.cpp", job=ggufkit.Job(threads=1)).verdicts
    errors = (f for f in verdict.findings if f.severity == "error")
    return next((f"[{f.id}] {f.message.replace(str(path), 'it')}" for f in errors), "")


def originals():
    names = sorted(name for name, row in ARCHITECTURES.items() if row.block_tensors)
    return {name: models.tiny() / f"{name}.gguf" for name in names}


def unchanged():
    for name, path in originals().items():
        yield Case(name, "unchanged", refusal_of(path), complaint_of(path))


def changed(seed, count):
    sound = {name: parts_of(path) for name, path in originals().items()}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            name = list(sound)[number % len(sound)]
            chance = random.Random(f"{seed} {number}")
            mutant = Mutant(*map(dict, sound[name]), list(sound.values()), chance)
            change = mutate(mutant)
            path = write_gguf(Path(folder, "mutant.gguf"), mutant.keys, mutant.tensors)
            yield Case(name, change, refusal_of(path), complaint_of(path))


def main(seed=0, count=1000):
    sound = list(unchanged())
    for case in sound:
        if case.refusal or case.complaint:
            print(case)
    passed = sum(not case.refusal and not case.complaint for case in sound)
    print(f"{passed} of {len(sound)} originals load and pass", flush=True)
    tally = Counter()
    for case in changed(seed, count):
        tally[not case.refusal, case.agrees] += 1
        if not case.agrees:
            print(case, flush=True)
    agreed, loaded = tally[True, True] + tally[False, True], tally[True, True] + tally[True, False]
    print(f"seed {seed}: agreement on {agreed} of {count} ({agreed / count:.1%}); {loaded} loaded")
    strict, lax = tally[True, False], tally[False, False]
    print(f"validate failed {strict} that load, and passed {lax} that do not")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
