from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.table.counting import WINDOW, NgramCounter
from ggufkit.table.geometry import Geometry, binding_of, read_geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.table.order import build_index
from ggufkit.table.profile import ENTRY, Profile

SIZES = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)
GEOMETRY = Geometry(
    "qwen4exp", 32, 1, 2, 8, (1, 1), SIZES, tuple(np.cumsum((0, *SIZES[:-1]))), 0, None
)
ROWS = sum(SIZES) + 5


def index_of(count, seed, windows=2, **options):
    entries = np.zeros(count, ENTRY)
    entries["hash"] = np.random.default_rng(seed).integers(1 << 64, size=count, dtype=np.uint64)
    entries["windows"] = windows
    profile = Profile("", None, 1, count, count, lambda: iter(np.array_split(entries, 3)))
    index = build_index(GEOMETRY, ROWS, profile, job=Job(), **options)
    return index, rows_of(GEOMETRY, entries["hash"][:, None])


@given(st.integers(0, 9000), st.integers(0, 99), st.integers(1, 70), st.integers(1, 9000))
def test_positions_are_a_permutation(count, seed, rows_per_page, limit):
    index, _ = index_of(count, seed, rows_per_page=rows_per_page, resident_rows=50, limit=limit)
    assert index.in_range() and len(index.slots) <= limit
    assert sorted(index.positions(np.arange(ROWS), len(index.slots))) == list(range(ROWS))


def test_each_ngrams_unplaced_rows_lie_side_by_side_in_profile_order():
    index, rows = index_of(300, 0, rows_per_page=45, resident_rows=ROWS)
    first_uses = list(dict.fromkeys(rows.ravel().tolist()))
    assert index.positions(np.array(first_uses), ROWS).tolist() == list(range(len(first_uses)))


def test_a_recurring_ngram_does_not_straddle_cold_pages():
    def straddlers(**options):
        index, rows = index_of(20, 3, rows_per_page=45, **options)
        fresh = [row for i, row in enumerate(rows) if not np.isin(row, rows[:i]).any()]
        return sum(len(set(index.positions(row, ROWS) // 45)) > 1 for row in fresh)

    assert straddlers(resident_rows=0) == 0
    assert straddlers(resident_rows=ROWS) > 0


def test_a_trigram_lies_next_to_the_rarer_bigram_inside_it(synthetic):
    model = open_model(synthetic["qwen"])
    geometry = read_geometry(model)
    # The bigram (2, 3) recurs in every window; (1, 2) in two; the trigram (4, 1, 2) in one.
    tokens = np.tile(np.resize(np.array([2, 3, 9, 8], np.int32), WINDOW), 8)
    tokens[100:103], tokens[-103:-100] = (5, 1, 2), (4, 1, 2)
    tokens[3000:3004] = (7, 4, 1, 7)
    tokens[9000:9004] = (7, 4, 1, 7)
    tokens[12000:12004] = (7, 4, 1, 7)
    hashes = Hasher(geometry)(tokens)
    counter = NgramCounter(binding_of(model, geometry), geometry, Path(), Job())
    counter.add_hashes([hashes])
    rows = geometry.rows_in_use
    index = build_index(
        geometry, rows, counter.finish(""), rows_per_page=45, resident_rows=rows, job=Job()
    )
    slots = index.positions(rows_of(geometry, hashes[-101:-100])[0], rows)
    assert 8 <= slots[8] - slots[0] <= 24
