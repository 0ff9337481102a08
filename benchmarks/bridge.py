"""llama.cpp through the bridge against stock llama.cpp, on the full-size model with 4 GiB hot.

Reads at start-up are left out. The slow drive is a FUSE mount at 1 ms a read, and so
needs libfuse3-dev and the right to mount.
"""

import functools
import json
import re

import numpy as np

import ggufkit
from benchmarks.clustering import paged_model
from benchmarks.common import GGUFKIT, WORK, drop_cache, full_model, held_out_texts, timed, verdict
from benchmarks.drives import throttled
from ggufkit.container.model import open_model
from ggufkit.table.geometry import read_geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.table.model import files_of
from ggufkit.table.reader import open_table
from ggufkit.text.corpus import Corpus, first_tokens
from ggufkit.text.tokenizer import Tokenizer
from oracles import llama_cpp

PHASES = {"prompt": (1024, 512), "decode": (128, 1)}  # tokens, and tokens in a step


@functools.cache
def tokens_of(text):
    return first_tokens(Corpus((text,)), Tokenizer(open_model(full_model())), 60_000)


def hot_only(model, ids):
    """The tokens, less those that would need a row from the cold file."""
    model = open_model(model)
    geometry, kept = read_geometry(model), []
    table = open_table(model, geometry)
    for position, token in enumerate(ids):
        rows = rows_of(geometry, Hasher(geometry)(np.array([*kept[-2:], token], np.int32))[-1:])
        if table.index.positions(rows, table.paging.tail_start).max() < table.paging.hot_rows:
            kept.append(token)
        elif kept and position % 64 == 0:
            kept.pop()  # in case it is a dead end
    return np.array(kept, np.int32)


def probe(model, ids, tokens, batch, cold=None):
    """Figures per token after loading. On one thread, waiting is wall time less CPU time."""
    assert len(ids) >= tokens
    ids[:tokens].tofile(WORK / "tokens")
    if cold:
        drop_cache(cold)
    command = (llama_cpp.probe(), "-i", WORK / "tokens", "-q", "-w", "-t", 1, "-b", batch)
    stats = () if model.name == full_model().name else ("--stats",)
    output = timed(*GGUFKIT, "exec", model, *stats, "--", *command).output
    figures = json.loads(re.search(r"\{.*\}", output)[0])
    figures = {name: total / tokens for name, total in figures.items()}
    callback = re.search(r"in the bridge +([\d.]+)", output)
    waiting = figures["seconds"] - figures["busy"]
    return figures | {"waiting": waiting, "callback": callback and float(callback[1])}


def storage_reads(models):
    totals = dict.fromkeys(models, 0.0)
    for domain, text in held_out_texts().items():
        for name, (model, table) in models.items():
            real = probe(model, tokens_of(text), 4096, 512, cold=table)["bytes_read"] / 4096
            replay = ggufkit.bench(model, text).prefill
            reported = replay.reads_per_token * replay.mean_request_bytes / 4096
            label = f"{domain}, {name}: {real:.2f} reads per token, bench {reported:.2f}, apart"
            verdict(label, 100 * abs(real / reported - 1), at_most=15, unit="%")
            totals[name] += real
    verdict("fewer storage reads", totals["stock"] / totals["paged"], at_least=3)


def with_cold_file_in(mount, paged):
    """The paged model in a folder of symlinks, so that only its cold file is slow."""
    folder = WORK / "slow"
    folder.mkdir(exist_ok=True)
    for path in files_of(open_model(paged)):
        (folder / path.name).unlink(missing_ok=True)
        (folder / path.name).symlink_to(mount / path.name if ".cold." in path.name else path)
    return folder / paged.name


def speeds(label, models, text):
    """Prints speed and waiting, and returns the waiting by model and phase."""
    waits = {}
    for name, (model, table) in models.items():
        for phase, shape in PHASES.items():
            figures = probe(model, text, *shape, cold=table)
            waits[name, phase] = figures["waiting"]
            print(f"{label}, {name}, {phase}: {1 / figures['seconds']:,.1f} tokens/s, "
                  f"waiting {1e3 * figures['waiting']:.2f} ms a token", flush=True)  # fmt: skip
    return waits


def main():
    stock, paged = full_model(), paged_model()
    cold = files_of(open_model(paged))[-1]
    models, text = (
        {"stock": (stock, stock), "paged": (paged, cold)},
        tokens_of(held_out_texts()["prose"]),
    )
    storage_reads(models)
    speeds("this disk", models, text)
    probe(paged, text, *PHASES["prompt"])
    for label, ids in (("the hot file", hot_only(paged, text)), ("the page cache", text)):
        for phase, shape in PHASES.items():
            spent = probe(paged, ids, *shape)["callback"]
            verdict(f"callback, {phase}, rows in {label}", spent, at_most=20, unit=" us per token")
    for depth in (1, 16):
        with throttled(1000, depth) as mount:
            slow = {
                "stock": (mount / stock.name, mount / stock.name),
                "paged": (with_cold_file_in(mount, paged), mount / cold.name),
            }
            waits = speeds(f"1 ms at depth {depth}", slow, text)
        for phase in PHASES if depth == 1 else ():
            verdict(
                f"less waiting in {phase}",
                waits["stock", phase] / waits["paged", phase],
                at_least=2.5,
            )


if __name__ == "__main__":
    main()
