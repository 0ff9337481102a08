"""What trellis rows and page checksums cost a running model. It needs 10 GB of disk.

The table has a tenth of Qwen3.8's rows, so that IQ4_NL's fits in RAM too. Page reads are counted on
the whole geometry.

Rows are picked at random, and figures are medians of 5 runs.
"""

import statistics
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import ggufkit
from benchmarks.bridge import PHASES, probe
from benchmarks.common import GGUFKIT, WORK, drop_cache, hollow_model, remove, timed, verdict
from benchmarks.page_reads import sample
from ggufkit.bridge.compiling import SOURCES
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.quant.formats import parse_table_type
from ggufkit.table import format, reads
from ggufkit.table.counting import starter_profile
from ggufkit.table.geometry import binding_of, read_geometry
from ggufkit.table.model import open_table_files
from ggufkit.table.order import build_index
from ggufkit.table.reader import open_table
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import GIB, PAGE_SIZE
from oracles import corpus, run

STOCK, ROUNDS = WORK / "reader.gguf", 5


def paged(name, **options):
    path, options = WORK / f"reader-{name}.gguf", ggufkit.Options(cluster_ngrams=True, **options)
    ggufkit.write(ggufkit.plan_repack(STOCK, path, options))
    return path


def in_version_1():
    """New tables are laid out in the version that `Paging` takes by default."""
    return mock.patch.object(format.Paging.__init__, "__defaults__", (1,))


def callbacks():
    names = ("IQ4_NL", "trellis2", "trellis3")
    models = {name: paged(name, table_type=name, hot_gib=4) for name in names}
    ids = np.random.default_rng(0).integers(256, size=1024, dtype=np.int32)
    for phase, shape in PHASES.items():
        runs = [[probe(models[n], ids, *shape)["callback"] for n in names] for _ in range(ROUNDS)]
        plain, *others = map(statistics.median, zip(*runs, strict=True))
        for name, spent in zip(names[1:], others, strict=True):
            label = f"callback, {phase}: {name} {spent} us a token, IQ4_NL {plain}"
            verdict(label, spent / plain, at_most=2)
    for name in names:
        remove(f"reader-{name}")


def cold_reads():
    with in_version_1():
        old = paged("old", hot_gib=0)
    tables = [open_table_files(open_model(path)) for path in (old, paged("new", hot_gib=0))]
    assert [each.paging.version for each in tables] == [1, 2]
    parts = ("table/paged_table.c", "table/format.c", "linux/system.c")
    sources = [Path(__file__).with_name("cold_reads.c"), *(SOURCES / part for part in parts)]
    program = WORK / "reader-cold"
    run("cc", "-std=c11", "-O2", "-pthread", f"-I{SOURCES}", *sources, "-o", program)
    files = [word for each in tables for word in (*each.paths, each.id)]
    for phase, at_once in (("decode", 16), ("prompt", 4096)):
        runs = []
        for _ in range(ROUNDS):
            drop_cache(*(each.paths[1] for each in tables))
            runs.append(timed(program, at_once, 32_768 // at_once, *files).output.split())
        cold_1, cold_2, cached_1, cached_2 = np.median(np.array(runs, float), axis=0)
        label = f"a cold page, {phase}: {cold_1:.2f} us, checked {cold_2:.2f}"
        verdict(label, 100 * (cold_2 / cold_1 - 1), at_most=10, unit="% more")
        print(f"  from the page cache: {cached_1:.2f} us, checked {cached_2:.2f}")


def page_reads():
    model = open_model(hollow_model())
    geometry, tokenizer = read_geometry(model), Tokenizer(model)
    text, rows = sample(corpus.unseen(), tokenizer, geometry), open_table(model, geometry).rows
    profile = starter_profile(geometry, binding_of(model, geometry), tokenizer)
    for name in ("IQ4_NL", "trellis2"):
        kind = parse_table_type(name, geometry.width)
        per_page = format.rows_per_page(kind, geometry.width, PAGE_SIZE)
        sizes = {"rows_per_page": per_page, "resident_rows": GIB // PAGE_SIZE * per_page}
        index = build_index(geometry, rows, profile, **sizes, job=Job())
        new = format.lay_out(
            width=geometry.width, page_size=PAGE_SIZE, hot_type=kind, cold_type=kind, rows=rows,
            profiled_rows=index.profiled_rows, hot_budget=GIB,
        )  # fmt: skip
        spared = (GIB - replace(new, version=1).hot_size(new.hot_rows)) // PAGE_SIZE * per_page
        none, hot, old = (
            text.reads_per_token(reads.paged_pages(index, new, resident))
            for resident in (0, new.hot_rows, new.hot_rows + spared)
        )
        print(f"{name}: {none:.3f} reads a token; 1 GiB hot {hot:.3f}, with no checksums {old:.3f}")


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    remove("reader")
    timed(*GGUFKIT, "synth", "-o", STOCK, "--rows-per-head", 2_000_000)
    callbacks()
    cold_reads()
    remove("reader")
    page_reads()


if __name__ == "__main__":
    main()
