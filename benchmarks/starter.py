"""What the starter profile gains, by language, on sources that it never saw.

As in page_reads, totals are over evenly spaced windows of 4,096 tokens, each from a cold cache: 32
of them, or as many as the text holds. With --tuning, the texts are those that chose the weights.
"""

import sys

import numpy as np

from benchmarks.common import hollow_model
from benchmarks.page_reads import RESIDENT_GIB, clustered_pages
from ggufkit.container.model import open_model
from ggufkit.table import reads
from ggufkit.table.counting import starter_profile
from ggufkit.table.geometry import binding_of, read_geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.table.reader import open_table
from ggufkit.text.corpus import BREAK
from ggufkit.text.tokenizer import Tokenizer
from oracles.texts import unseen

WINDOWS = 32


def sample(name, files, tokenizer, geometry):
    documents = tokenizer.encode_all(list(files.documents()))
    hashes = Hasher(geometry)(np.concatenate([np.insert(ids, 0, BREAK) for ids in documents]))
    count = min(WINDOWS, len(hashes) // reads.WINDOW)
    starts = np.arange(count) * (len(hashes) // count)
    return reads.ReadSample(name, [rows_of(geometry, hashes[s : s + reads.WINDOW]) for s in starts])


def main():
    model = open_model(hollow_model())
    geometry, tokenizer = read_geometry(model), Tokenizer(model)
    table = open_table(model, geometry)
    profile = starter_profile(geometry, binding_of(model, geometry), tokenizer)
    print(f"{profile.tokens:,} tokens, {profile.ngrams:,} n-grams")
    stock = reads.stock_pages(table.row_bytes, table.tensor.offset)
    clustered = [clustered_pages(geometry, table, profile, gib) for gib in RESIDENT_GIB]
    print(f"{'':22}windows  stock", *(f"{gib:>10} GiB" for gib in RESIDENT_GIB))
    for name, files in (unseen.TUNING if "--tuning" in sys.argv else unseen.REPORTED).items():
        text = sample(", ".join(name), files, tokenizer, geometry)
        before = text.reads_per_token(stock)
        cells = (f"{n:6.2f} ({before / n:.2f}x)" for n in map(text.reads_per_token, clustered))
        print(f"{text.origin:22}{len(text.windows):7} {before:6.2f}", *cells, flush=True)


if __name__ == "__main__":
    main()
