"""Streamed experts against stock llama.cpp, `pin` and the resident model, with RAM made short.

    python -m benchmarks.streaming [--tuning] [decode] [prompts] [start] [fits] [forecast]

Every contender has the same memory: the dense weights, the context, 192 MiB, and a share of the
experts. Tokens are forced, from held-out prose; --tuning takes other prose. The profile, which
`pin`, the fill order and the forecast need, is recorded on a third text. It needs 22 GiB of RAM.

A second process holds the rest of the RAM. Stock has `--load-mode mmap --no-repack`, and every
contender has its threads bound to cores, which helps stock most. `pin` has a profile, and the cache
has none. Decoding is timed over 96 tokens after 128, and prompts over 256 or 512 after as many.
Resident and cache are medians of 3 runs, the rest single runs, and a model that fits the best of 9.
The profile is of 3,072 tokens, and the forecast is held to four passages of 128 tokens each.
The limit assumes that reading and arithmetic overlap fully. Stock's speed depends on the disk's
readahead; the published figures are for ext4 on virtio with 512 KiB.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import json
import mmap
import os
import re
import statistics
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import ggufkit
from benchmarks.big_experts import big_model
from benchmarks.common import GGUFKIT, WORK, drop_cache, timed, verdict
from benchmarks.crowding import crowded
from ggufkit import hardware
from ggufkit.container.model import open_model
from ggufkit.text.corpus import Corpus, first_tokens
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import GIB, MIB
from oracles import corpus, llama_cpp, models

MARGIN, ROUNDS, PROMPT, IDLE = 192 * MIB, 3, 32, 5
# Tokens in a step, tokens that reach the steady state, and tokens that are timed.
DECODE, PROMPTS = (1, 128, 96), ((128, 256, 256), (512, 512, 512))
PARTS = ("decode", "prompts", "start", "fits", "forecast")
BARE = {"vram_gib": 0, "reserve_gib": 0, "ctx": 1}


@functools.cache
def prose(held_out):
    text = Corpus((corpus.split("prose")[held_out],))
    return first_tokens(text, Tokenizer(open_model(models.gguf("granite"))), 3_000_000)


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    share: float
    tokens: np.ndarray

    @property
    def files(self):
        return [shard.path for shard in open_model(self.model).shards]

    @functools.cached_property
    def ram(self):
        return ggufkit.advise(self.model, ram_gib=999, layout="nvme", **BARE).placement.ram

    @property
    def cache(self):
        return int(self.share * self.ram["experts"])

    @property
    def machine(self):
        return {"ram_gib": (self.ram["dense"] + self.ram["context"] + self.cache) / GIB, **BARE}

    @property
    def profile(self):
        path, recording = WORK / f"{self.name}.profile", WORK / f"{self.name}.recording"
        if not path.exists():
            recording.unlink(missing_ok=True)
            sample = np.concatenate([prose(False)[i * 400_000 :][:512] for i in range(1, 7)])
            launcher = self.launcher("--cache-gib", 8, "--record", recording)
            llama_cpp.run_probe([self.model], sample, "-n", launcher=launcher)
            ggufkit.make_profile(self.model, path, merge=[recording])
        return path

    @property
    def ordered(self):
        """The same, with the profile's fill order embedded."""
        output = WORK / f"{self.name}-ordered.gguf"
        if not any(WORK.glob(f"{output.stem}*.gguf")):
            timed(*GGUFKIT, "repack", self.model, "--profile", self.profile, "-o", output)
        return Case(self.name, min(WORK.glob(f"{output.stem}*.gguf")), self.share, self.tokens)

    def launcher(self, *options):
        return *GGUFKIT, "exec", self.model, *options, "--"

    @property
    def streamed(self):
        return self.launcher("--cache-gib", self.cache / GIB)

    def run(self, phase, launcher=(), *options):
        step, skipped, count = phase
        options = ("-q", "-n", "-l", "mmap", "-b", step, "-k", skipped, *options)
        began, tokens = time.perf_counter(), self.tokens[: skipped + count]
        output = llama_cpp.run_probe([self.model], tokens, *options, launcher=launcher).output
        figures = json.loads(re.search(r"\{.*\}", output)[0])
        figures["whole"] = time.perf_counter() - began
        return figures | {"rate": count / figures["seconds"], "read": figures["bytes_read"] / count}

    def run_cold(self, phase, launcher=(), *options):
        drop_cache(*self.files)
        return self.run(phase, launcher, *options)

    def room(self, private):
        dense = self.ram["dense"]
        if "output.weight" in (tensors := open_model(self.model).tensors):
            dense -= tensors["token_embd.weight"].nbytes  # a token reads one row of them
        return dense + private + MARGIN + self.cache


def median_of(runs, key="rate"):
    runs = sorted(runs, key=lambda run: run[key])
    return runs[len(runs) // 2] | {"range": (runs[0][key], runs[-1][key])}


def bandwidth(path):
    """Bytes a second: 1,024 direct reads of 4 MiB from all over the file, two at a time."""

    def read(seed):
        places = np.random.default_rng(seed).integers(path.stat().st_size // size, size=512)
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            return sum(os.preadv(fd, [buffer], place * size) for place in places)

    size, fd, began = 4 * MIB, os.open(path, os.O_RDONLY | os.O_DIRECT), time.perf_counter()
    total = sum(concurrent.futures.ThreadPoolExecutor(2).map(read, range(2)))
    os.close(fd)
    return total / (time.perf_counter() - began)


@contextlib.contextmanager
def pinned(case):
    """The way without the bridge. Gives the bytes that are locked."""
    flags = [word for k, v in case.machine.items() for word in (f"--{k.replace('_', '-')}", str(v))]
    command = [*GGUFKIT, "pin", case.model, *flags, "--profile", case.profile]
    drop_cache(*case.files)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            assert any(line.startswith("Pinned") for line in process.stdout)
            yield ggufkit.hot_set(case.model, profile=case.profile, **case.machine).size
        finally:
            process.terminate()


def contest(case, phase, resident, leave):
    runs = {"resident": resident}
    room = case.room(runs["resident"]["private"])
    leave(room + GIB)  # for `pin` to start in. Its own process is not charged to it
    with pinned(case) as locked:
        leave(room - locked)
        runs["pin"] = case.run(phase)
    drop_cache(*case.files)
    leave(room)
    runs["stock"] = case.run_cold(phase)
    runs["hints"] = case.run_cold(phase, case.launcher("--stream", "hints"))
    runs["cache"] = median_of(case.run_cold(phase, case.streamed) for _ in range(ROUNDS))
    disk = statistics.median(bandwidth(case.files[-1]) for _ in range(ROUNDS))

    most, cache, stock = (runs[name]["rate"] for name in ("resident", "cache", "stock"))
    limit = min(most, disk / max(runs["cache"]["read"], 1))
    print(
        f"{case.name}, {case.share:.0%}, steps of {phase[0]}: {room / GIB:.2f} GiB free, ", end=""
    )
    print(f"disk {disk / 1e6:.0f} MB/s, limit {limit:.1f} tokens per second")
    for name, run in runs.items():
        spread = " ({:.1f} to {:.1f})".format(*run["range"]) if "range" in run else ""
        print(f"  {name}: {run['rate']:.1f}{spread}, {run['read'] / MIB:.1f} MiB a token, ", end="")
        print(f"{run['rate'] / limit:.0%} of the limit")
    wanted = 2.5 if phase[0] == 1 else 2
    if wanted * stock > 0.85 * most:
        verdict(f"  {cache / stock:.2f}x stock; of resident", cache / most, at_least=0.85)
    else:
        verdict("  against stock", cache / stock, at_least=wanted)
    if phase[0] == 1:
        verdict("  against pin", cache / runs["pin"]["rate"], at_least=1)
        check_forecast(case, runs)


def check_forecast(case, runs):
    for source, profile in (("a profile", case.profile), ("none", None)):
        advice = ggufkit.advise(case.model, profile=profile, **case.machine)
        placements = {"stock": advice.placement, "cache": advice.streaming}
        for name in (name for name in placements if name in runs):
            expected = placements[name].forecast.experts.bytes
            label = f"  forecast for {name} with {source}, {expected / MIB:.0f} MiB, off by"
            verdict(label, 100 * abs(expected / runs[name]["read"] - 1), at_most=25, unit="%")


def longer_forecast(case):
    """Bytes depend on the passage, and need no timing. These are four passages of 128 tokens."""
    tokens = np.concatenate([case.tokens[i * 30_000 :][:128] for i in range(5)])
    run = replace(case, tokens=tokens).run((1, 128, 512), case.streamed)
    print(f"{case.name}, {case.share:.0%}: {run['read'] / MIB:.1f} MiB a token over four passages")
    check_forecast(case, {"cache": run})


def start(case, leave):
    """A prompt from a cold cache: at once, and after the wait that a server usually has."""
    ordered, phase = case.ordered, (PROMPT, 0, PROMPT)
    drop_cache(*case.files)
    leave(case.room(MARGIN))
    ways = {"stock": (case, ()), "streamed": (case, case.streamed)}
    ways["with the fill order"] = ordered, ordered.streamed
    print(f"{case.name}, {case.share:.0%}: seconds to the first token after {PROMPT}")
    whole = {}
    for name, (own, launcher) in ways.items():
        whole[name] = statistics.median(
            own.run_cold(phase, launcher)["whole"] for _ in range(ROUNDS)
        )
        later = (own.run_cold(phase, launcher, "-p", IDLE)["seconds"] for _ in range(ROUNDS))
        print(f"  {name}: {whole[name]:.2f} from the start, ", end="")
        print(f"{statistics.median(later):.2f} from a request {IDLE} s after loading")
    verdict("  sooner than stock", whole["stock"] / whole["streamed"], at_least=3)


def fits(case):
    pairs = [
        [case.run((1, 8, 64), each)["rate"] for each in ((), case.launcher())] for _ in range(9)
    ]
    stock, through = np.max(pairs, axis=0)
    verdict(f"{case.name}, resident: the best of 9, against stock", through / stock, at_least=0.98)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--tuning", action="store_true")
    asked = parser.parse_args()
    os.environ["OMP_PROC_BIND"] = "true"  # stock gains most by it, since its threads often sleep
    tokens, granite = prose(not asked.tuning)[20_000:], models.quantized("granite", "BF16")
    cases = [Case("granite", granite, share, tokens) for share in (0.55, 0.3)]
    cases.append(Case("qwen-shapes", big_model(), 0.3, tokens))
    for case in cases[1:]:  # this also makes the profiles, while there is memory
        print(
            case.ordered.model.name, f"has {hardware.readahead(case.model) >> 10} KiB of readahead"
        )
    phases = [DECODE] * ("decode" in asked.parts) + [*PROMPTS] * ("prompts" in asked.parts)
    resident = {
        (case.name, phase): median_of(case.run(phase) for _ in range(ROUNDS))
        for case in cases[1:]
        for phase in phases
    }
    with crowded() as leave:
        for case, phase in itertools.product(cases, phases):
            contest(case, phase, resident[case.name, phase], leave)
        if "start" in asked.parts:
            start(cases[-1], leave)
    if "fits" in asked.parts:
        fits(cases[0])
    for case in cases if "forecast" in asked.parts else ():
        longer_forecast(case)


if __name__ == "__main__":
    main()
