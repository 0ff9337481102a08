"""Distinct pages read per token, stock against clustered, on the real geometry.

Totals are over 32 evenly spaced held-out windows of 4,096 tokens, each from a cold cache. With
--tuning, the windows lie halfway between those that are reported.
"""

import sys

import numpy as np

from benchmarks.common import full_profile, held_out_texts, hollow_model, verdict
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.table import reads
from ggufkit.table.format import lay_out, rows_per_page
from ggufkit.table.geometry import read_geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.table.order import build_index
from ggufkit.table.profile import read_profile
from ggufkit.table.reader import open_table
from ggufkit.text.corpus import Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import GIB, PAGE_SIZE
from oracles import corpus

RESIDENT_GIB = (0, 1, 4)
TARGETS = {0: 2.4, 4: 3.5}


def sample(path, tokenizer, geometry):
    hashes = np.concatenate(
        list(map(Hasher(geometry), read_tokens(Corpus((path,)), tokenizer, Job())))
    )
    step = len(hashes) // 32
    starts = range(step // 2 if "--tuning" in sys.argv else 0, 32 * step, step)
    return reads.ReadSample(path.name, [rows_of(geometry, hashes[s : s + 4096]) for s in starts])


def clustered_pages(geometry, table, profile, gib):
    """The pages that rows are read from, in the profile's order and with `gib` resident."""
    per_page = rows_per_page(table.row_type, table.width, PAGE_SIZE)
    resident = gib * GIB // PAGE_SIZE * per_page
    index = build_index(
        geometry, table.rows, profile, rows_per_page=per_page, resident_rows=resident, job=Job()
    )
    paging = lay_out(
        width=table.width, page_size=PAGE_SIZE, hot_type=table.row_type, hot_budget=0,
        cold_type=table.row_type, rows=table.rows, profiled_rows=len(index.slots),
    )  # fmt: skip
    return reads.paged_pages(index, paging, resident)


def main():
    model = open_model(hollow_model())
    geometry, tokenizer = read_geometry(model), Tokenizer(model)
    table = open_table(model, geometry)
    texts = {**held_out_texts(), "unseen source": corpus.unseen()}
    samples = {name: sample(path, tokenizer, geometry) for name, path in texts.items()}
    stock = reads.stock_pages(table.row_bytes, table.tensor.offset)
    before = {name: each.reads_per_token(stock) for name, each in samples.items()}
    profile = read_profile(full_profile())
    print(f"{profile.tokens:,} tokens, {profile.ngrams:,} n-grams")
    for gib in RESIDENT_GIB:
        clustered = clustered_pages(geometry, table, profile, gib)
        for name, each in samples.items():
            after = each.reads_per_token(clustered)
            line = f"  {name}, {gib} GiB of rows resident, {before[name]:.2f} to {after:.2f}"
            if name in corpus.DOMAINS and gib in TARGETS:
                verdict(line, before[name] / after, at_least=TARGETS[gib])
            else:
                print(f"{line}: {before[name] / after:.2f}x")


if __name__ == "__main__":
    main()
