"""Timing whole processes, and the large inputs that several benchmarks share."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from ggufkit import system
from ggufkit.container.files import File
from ggufkit.container.header import encode_header
from ggufkit.rewrite.synth import plan_synth
from ggufkit.units import format_size
from oracles import CACHE, corpus, llama_cpp

WORK = Path(os.environ.get("GGUFKIT_BENCH", CACHE / "bench"))
GGUFKIT = (sys.executable, "-m", "ggufkit")
CORES = len(os.sched_getaffinity(0))  # Under `taskset`, both sides of a comparison get fewer.


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_memory: int
    output: str

    def __str__(self):
        return f"{self.seconds:.2f} s, peak {format_size(self.peak_memory)}"


def timed(*command, env=None):
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        log.seek(0)
        output = log.read().decode(errors="replace")
    if status:
        raise RuntimeError(f"{command} failed:\n{output[-3000:]}")
    return Timing(seconds, usage.ru_maxrss * 1024, output)


def best_of(times, *command):
    return min((timed(*command) for _ in range(times)), key=lambda timing: timing.seconds)


def verdict(label, value, *, at_least=None, at_most=None, unit="x"):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"{label}: {value:.2f}{unit} ({target}: {'met' if met else 'MISSED'})", flush=True)


def drop_cache(*paths):
    for path in paths:
        with File(path) as file:
            file.sync()
            system.advise(file.fd, "DONTNEED")


def remove(stem):
    for path in WORK.glob(f"{stem}[.-]*"):
        path.unlink()


def hollow_model():
    """The real geometry and Qwen's tokenizer in a sparse file, for work that reads no rows."""
    path = WORK / "hollow.gguf"
    WORK.mkdir(parents=True, exist_ok=True)
    task = plan_synth(path, rows_per_head=None, vocabulary=llama_cpp.vocabulary("qwen35")).tasks[0]
    path.write_bytes(encode_header(task.metadata, task.tensors))
    os.truncate(path, task.work)
    return path


def full_model():
    """26.8 GiB of random rows. It stays in WORK for the next benchmark; delete it when done."""
    path = WORK / "full.gguf"
    WORK.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        vocabulary = llama_cpp.vocabulary("qwen35")
        timed(*GGUFKIT, "synth", "-o", path, "--rows-per-head", "real", "--vocab", vocabulary)
    return path


def corpus_options():
    texts = [word for domain in corpus.DOMAINS for word in ("--corpus", corpus.split(domain)[0])]
    return [*texts, "--public-corpus"]


def full_profile():
    path = WORK / "corpus.profile"
    if not path.exists():
        timed(*GGUFKIT, "profile", hollow_model(), *corpus_options(), "-o", path)
    return path


def held_out_texts():
    return {domain: corpus.split(domain)[1] for domain in corpus.DOMAINS}
