"""Streamed experts against stock llama.cpp, the last release and the resident model.

    python -m benchmarks.streaming [--tuning] [--only REGEX] [PART...]

The parts are decode, prompts, steps, sata, draft, others, start, fits and forecast.

Every contender has the same memory: the dense weights, the context, 192 MiB, and a share of the
experts. Tokens are forced, from held-out prose; --tuning takes other prose. The profile, which
`pin`, the fill order and the forecast need, is recorded on a third text. It needs 22 GiB of RAM.

A second process holds the rest of the RAM. Stock has `--load-mode mmap --no-repack`, and every
contender has its threads bound to cores, which helps stock most. `pin` has a profile, and the cache
has none. PHASES has the tokens that are timed, and those before them. The cache and the release
take turns, and they and the resident model are medians. The rest, and all on the SATA drive, are
single runs, and a model that fits is the best of 9. The profile is of 3,072 tokens, and the
forecast of reads is held to four passages of 128 tokens each.

The limit assumes that reading and arithmetic overlap fully, and counts no wasted read. Stock's
speed depends on the disk's readahead; the published figures are for ext4 on virtio with 512 KiB.
The SATA drive is a FUSE mount, whose server shares the two cores.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ggufkit
from benchmarks.big_experts import big_model
from benchmarks.common import GGUFKIT, WORK, drop_cache, timed, verdict
from benchmarks.crowding import crowded
from benchmarks.drives import bandwidth, throttled
from ggufkit import hardware
from ggufkit.container.model import open_model
from ggufkit.plan.forecast import STREAMING_OVERLAP, overlapped
from ggufkit.text.corpus import Corpus, first_tokens
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import GIB, MIB
from oracles import corpus, llama_cpp, models
from scripts.same_bytes import unpack
from tests.interop.programs import server
from tests.interop.streaming import statistics_in

MARGIN, ROUNDS, PROMPT, IDLE = 192 * MIB, 3, 32, 5
RELEASE = "7eca817"
SATA = {"latency_us": 100, "depth": 32, "mb_s": 550}


class Phase(NamedTuple):
    step: int  # tokens
    skipped: int  # tokens that reach the steady state
    count: int  # tokens that are timed
    rounds: int = ROUNDS
    slots: int = 1  # sequences that share a step


DECODE = Phase(1, 128, 96, rounds=7)
PHASES = {
    "decode": [DECODE],
    "prompts": [Phase(128, 128, 256, rounds=7), Phase(512, 512, 512, rounds=7)],
    "steps": [Phase(4, 128, 192), Phase(4, 128, 192, slots=4)],
    "sata": [DECODE._replace(rounds=1), Phase(128, 128, 128, rounds=1)],
}
PARTS = (*PHASES, "draft", "others", "start", "fits", "forecast")
BARE = {"vram_gib": 0, "reserve_gib": 0, "ctx": 1}


@functools.cache
def prose(held_out):
    text = Corpus((corpus.split("prose")[held_out],))
    return first_tokens(text, Tokenizer(open_model(models.gguf("granite"))), 3_000_000)


@functools.cache
def released_ggufkit():
    """The command of the last release, which compiles its own bridge."""
    if not (tree := WORK / f"release-{RELEASE}").exists():
        unpack(RELEASE, tree)
    return "env", f"PYTHONPATH={tree}", sys.executable, "-P", "-m", "ggufkit"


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

    def launcher(self, *options, command=GGUFKIT):
        return *command, "exec", self.model, *options, "--"

    @property
    def streamed(self):
        return self.launcher("--cache-gib", self.cache / GIB, "--stats")

    @property
    def released(self):
        return self.launcher("--cache-gib", self.cache / GIB, command=released_ggufkit())

    def run(self, phase, launcher=(), *options):
        step, skipped, count, _, slots = phase
        options = ("-q", "-n", "-l", "mmap", "-b", step, "-k", skipped, "-s", slots, *options)
        options += ("-v",) * (step < PROMPT)
        passages = [self.tokens[i * 30_000 :][: (skipped + count) // slots] for i in range(slots)]
        began, tokens = time.perf_counter(), np.stack(passages, axis=1).ravel()
        output = llama_cpp.run_probe([self.model], tokens, *options, launcher=launcher).output
        figures = json.loads(re.search(r"\{.*\}", output)[0])
        figures["stats"] = statistics_in(output)  # These cover the tokens that are not timed too.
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


def in_memory(case, phase):
    """The speed with no reads. The cache has huge pages, which a mapped file may lack, so decoding
    is also timed with the model loaded into such pages."""
    ways = [((), "-l", "mmap")]
    if phase.step == 1:
        ways.append((("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"), "-l", "none"))
    runs = [median_of(case.run(phase, *way) for _ in range(ROUNDS)) for way in ways]
    return max(runs, key=lambda run: run["rate"]) | {"private": runs[0]["private"]}


def contest(case, phase, resident, leave, counted=None):
    """`counted` is the same case on the real disk, for a drive whose reads are not counted."""
    room = case.room(resident["private"])
    drop_cache(*case.files)
    leave(room)
    runs = {"resident": resident, "stock": case.run_cold(phase)}
    turns = [
        [case.run_cold(phase, each) for each in (case.released, case.streamed)]
        for _ in range(phase.rounds)
    ]
    runs["release"], runs["cache"] = map(median_of, zip(*turns, strict=True))
    reads = 64 if counted else 1024
    disk = statistics.median(bandwidth(case.files[-1], reads) for _ in range(ROUNDS))
    both = [runs["release"], runs["cache"]]
    if counted:
        both = [counted.run_cold(phase, each) for each in (counted.released, counted.streamed)]
    needed = max(min(run["read"] for run in both), 1)
    limit = min(resident["rate"], disk / needed)

    print(f"{case.name}, {case.share:.0%}, steps of {phase.step} in {phase.slots} slots: ", end="")
    print(f"{room / GIB:.2f} GiB free, disk {disk / 1e6:.0f} MB/s, {needed / MIB:.1f} MiB ", end="")
    print(f"a token, limit {limit:.1f} tokens per second")
    for name, run in runs.items():
        spread = " ({:.2f} to {:.2f})".format(*run["range"]) if "range" in run else ""
        print(f"  {name}: {run['rate']:.2f}{spread}, {run['rate'] / limit:.0%} of the limit")
    cache = runs["cache"]
    print(f"  {describe_guesses(cache)}; {cache['rate'] / runs['stock']['rate']:.2f}x stock")
    gain = statistics.median(ours["rate"] / theirs["rate"] for theirs, ours in turns)
    verdict("  against the release, turn by turn", gain, at_least=0.97)
    if phase.step == 1:
        verdict("  of the limit", cache["rate"] / limit, at_least=0.85)
        expected = 1 / overlapped(1 / resident["rate"], needed / disk, STREAMING_OVERLAP)
        print(f"  `plan`'s rule for overlap gives {expected:.2f}", flush=True)


def describe_guesses(run):
    hits, foreseen, wasted, read = map(run["stats"].get, ("hit rate", "foreseen", "wasted", "read"))
    return f"{hits}% hits, {foreseen}% of the misses foreseen, {wasted} of {read} MiB wasted"


def on_sata(cases, resident, leave):
    with throttled(**SATA) as mount:
        for case, phase in itertools.product(cases, PHASES["sata"]):
            slow = replace(case, model=mount / case.model.relative_to(WORK))
            contest(slow, phase, resident[case.name, phase], leave, counted=case)


def others(case, resident, leave):
    """The ways that have no cache of ours."""
    room = case.room(resident["private"])
    leave(room + GIB)  # for `pin` to start in. Its own process is not charged to it
    with pinned(case) as locked:
        leave(room - locked)
        runs = {"pin": case.run(DECODE)}
    drop_cache(*case.files)
    leave(room)
    runs["stock"] = case.run_cold(DECODE)
    runs["hints"] = case.run_cold(DECODE, case.launcher("--stream", "hints"))
    speeds = (f"{name} {run['rate'] / runs['stock']['rate']:.2f}x" for name, run in runs.items())
    print(f"{case.name}, {case.share:.0%}: {', '.join(speeds)}")
    check_forecast(case, runs)


def drafting(case):
    """llama-server writes on from two passages, alone and with a draft model that is in RAM."""
    draft = ("-md", models.quantized("granite", "Q4_K_M"), "--spec-type", "draft-simple")
    plain = case.launcher("--cache-gib", case.cache / GIB)  # --stats would slow the draft
    launchers = {
        "resident": case.launcher("--stream", "off"),
        "release": case.released,
        "cache": plain,
    }
    ways = itertools.product(launchers, ("alone", "drafted"))
    rates = {way: [] for way in ways}
    for _, (name, way) in itertools.product(range(ROUNDS), rates):
        launcher = launchers[name]
        more = draft if way == "drafted" else ()
        with contextlib.chdir(WORK), server(*launcher, llama_cpp.tool("server"), *more) as running:
            request = {"n_predict": 96, "ignore_eos": True}
            prompts = (case.tokens[i * 30_000 :][:32].tolist() for i in range(2))
            _, timed = (running.post("completion", prompt=p, **request)["timings"] for p in prompts)
        rates[name, way].append(timed["predicted_per_second"])
    print(f"{case.name}, {case.share:.0%}, llama-server: ", end="")
    print(f"{timed['draft_n_accepted']} of {timed['draft_n']} drafted tokens accepted")
    for (name, way), each in rates.items():
        print(f"  {name}, {way}: {statistics.median(each):.1f}", flush=True)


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
    run = replace(case, tokens=tokens).run(Phase(1, 128, 512), case.streamed)
    print(f"{case.name}, {case.share:.0%}: {run['read'] / MIB:.1f} MiB a token over four passages")
    check_forecast(case, {"cache": run})


def start(case, leave):
    """A prompt from a cold cache: at once, and after the wait that a server usually has."""
    ordered, phase = case.ordered, Phase(PROMPT, 0, PROMPT)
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
        [case.run(Phase(1, 8, 64), each)["rate"] for each in ((), case.launcher())]
        for _ in range(9)
    ]
    stock, through = np.max(pairs, axis=0)
    verdict(f"{case.name}, resident: the best of 9, against stock", through / stock, at_least=0.98)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--only", default="", metavar="REGEX", help='such as "granite 55%%"')
    asked = parser.parse_args()
    os.environ["OMP_PROC_BIND"] = "true"  # stock gains most by it, since its threads often sleep
    parts, tokens, big = asked.parts, prose(not asked.tuning)[20_000:], big_model()
    if not (granite := WORK / "granite.gguf").exists():  # where the slow drive can serve it
        granite.hardlink_to(models.quantized("granite", "BF16"))
    cases = [Case("granite", granite, share, tokens) for share in (0.55, 0.3)]
    cases.append(Case("qwen-shapes", big, 0.3, tokens))
    print(f"The disk has {hardware.readahead(granite) >> 10} KiB of readahead")
    cases = [case for case in cases if re.search(asked.only, f"{case.name} {case.share:.0%}")]
    models_once = {case.name: case for case in cases}.values()
    for case in models_once if {"others", "start"} & set(parts) else ():
        print("Made", case.ordered.model.name)  # and its profile, while there is memory
    phases = {part: PHASES[part] for part in PHASES if part in parts}
    resident = {
        (case.name, phase): in_memory(case, phase)
        for case in models_once
        for phase in {*itertools.chain(*phases.values()), *[DECODE] * ("others" in parts)}
    }
    with crowded() as leave:
        for part in (part for part in phases if part != "sata"):
            for case, phase in itertools.product(cases, phases[part]):
                contest(case, phase, resident[case.name, phase], leave)
        if "sata" in parts:
            on_sata(cases, resident, leave)
        for case in cases if "others" in parts else ():
            others(case, resident[case.name, DECODE], leave)
        if "start" in parts:
            start(cases[-1], leave)
    for case in cases if "draft" in parts else ():
        if case.name == "granite":
            drafting(case)
    if "fits" in parts:
        fits(cases[0])
    for case in cases if "forecast" in parts else ():
        longer_forecast(case)


if __name__ == "__main__":
    main()
