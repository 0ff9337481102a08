"""Ordering a table's rows by an n-gram profile, so that a text reads few pages.

The rows of one n-gram are always read together, so n-grams are ranked, and each one's rows are
stored adjacently. Any prefix of the order is then the best set to keep in that much RAM. An n-gram
that is not in the profile still costs one read for each row.

Three refinements each save a few percent of reads over a plain sort by count:

1. Where n-grams collide on a row, the one more likely to recur *claims* it.
2. A long n-gram is always read with the two shorter ones inside it, so it is stored next to the
   rarer of them, its *parent*. Otherwise n-grams keep the profile's order.
3. An n-gram that straddles two pages costs two reads. So in the cold file a recurring one starts a
   new page instead, and rows that the profile never uses fill the *gap*.
"""

from typing import NamedTuple

import numpy as np

from ggufkit.job import Job, progress
from ggufkit.kernels import Array, kernel, popcount
from ggufkit.table.counting import tag_of
from ggufkit.table.format import index_bytes
from ggufkit.table.geometry import Geometry
from ggufkit.table.index import Index, bit_of, index_of_order, unclustered_index
from ggufkit.table.profile import Profile

MAX_PROFILED_ROWS = 1 << 27  # The index then takes half of the default hot budget.
_BYTES_PER_NGRAM = 48  # of peak memory
_PARENT_RATIO = 64  # An n-gram is not stored with a parent that is over this many times as common.
_COMMON = 256  # A parent with this count gives its children the smallest discount.
_GAP_DIVISOR = 6  # A gap takes at most a sixth of a page.
_NONE = -1  # no parent, an empty hash table slot, or a gap


class _Ngrams(NamedTuple):
    hashes: Array
    bands: Array
    windows: Array  # how many windows of text used each n-gram
    parents: Array  # the index of each n-gram's parent, which always precedes it, or _NONE


def build_index(
    geometry: Geometry,
    rows: int,
    profile: Profile,
    *,
    rows_per_page: int,
    resident_rows: int,
    limit: int = MAX_PROFILED_ROWS,
    job: Job,
) -> Index:
    """Order up to `limit` of a table's rows by a profile, and return the index of that order.

    The first `resident_rows` positions will be in RAM, so page boundaries do not matter there.
    """
    max_slots, profile, peak_bytes = _trim_to_limit(geometry, rows, profile, limit)
    job.spare_memory(peak_bytes, f"an index of {max_slots:,} profiled rows")
    sizes, offsets = (
        np.array(numbers, np.uint64).reshape(geometry.bands, geometry.heads)
        for numbers in (geometry.head_sizes, geometry.head_offsets)
    )
    ngrams, marks = _load_ngrams(profile), unclustered_index(rows).marks
    likeliest_first = np.argsort(_discounted_tiers(ngrams), kind="stable").astype(np.int32)
    claims, spare_slots = _claim_rows(ngrams, likeliest_first, sizes, offsets, marks, max_slots)
    del likeliest_first
    order = _assign_slots(
        ngrams, claims, sizes, offsets, max_slots, spare_slots, rows_per_page, resident_rows
    )
    del ngrams, claims
    _fill_gaps(marks, order, rows)
    return index_of_order(marks, order)


def memory_to_order(geometry: Geometry, rows: int, profile: Profile, limit: int) -> int:
    """Return the peak memory of `build_index`, in bytes."""
    return _trim_to_limit(geometry, rows, profile, limit)[2]


def _trim_to_limit(
    geometry: Geometry, rows: int, profile: Profile, limit: int
) -> tuple[int, Profile, int]:
    """Return the limit on profiled rows, the profile cut to what can fill it, and peak memory."""
    rows_with_gaps = profile.ngrams * geometry.heads * _GAP_DIVISOR // (_GAP_DIVISOR - 1)
    max_slots = min(limit, geometry.rows_in_use, rows_with_gaps)
    # Low-ranked n-grams find many of their rows already claimed, so keep half as many again.
    profile = profile.hottest(max_slots * 3 // (2 * geometry.heads) + 1)
    working_bytes = max(4 * max_slots, _BYTES_PER_NGRAM * profile.ngrams)
    peak_bytes = index_bytes(rows, 0) + 4 * max_slots + working_bytes
    return max_slots, profile, peak_bytes


def _load_ngrams(profile: Profile) -> _Ngrams:
    count = profile.ngrams
    dtypes = np.uint64, np.uint8, np.uint32, np.int32
    ngrams = _Ngrams(*(np.empty(count, dtype) for dtype in dtypes))
    by_tag, start = np.full(1 << (count + count // 2).bit_length(), _NONE, np.int32), 0
    with progress("ordering rows", count, " n-grams") as advance:
        for entries in profile.entries():
            _add_entries(ngrams, start, entries, by_tag, profile.bands - 1)
            start += len(entries)
            advance(len(entries))
    return ngrams


@kernel
def _add_entries(
    ngrams: _Ngrams, start: int, entries: Array, by_tag: Array, last_band: int
) -> None:
    """Copy a profile's entries into `ngrams` from index `start`, and link each to its parent.

    `by_tag` is an open-addressing hash table from an n-gram's tag to its index. A profile lists an
    n-gram after the shorter ones inside it, so those are already in the table.
    """
    hashes, bands, windows, parents = ngrams
    mask = len(by_tag) - 1
    for i in range(start, start + len(entries)):
        entry = entries[i - start]
        hashes[i], bands[i], windows[i] = entry["hash"], entry["band"], entry["windows"]
        parents[i] = _NONE
        for tag in (entry["suffix"], entry["prefix"]):
            cell = tag & mask
            while tag and by_tag[cell] != _NONE:
                other = by_tag[cell]
                if tag_of(hashes[other]) == tag and bands[other] + 1 == bands[i]:
                    if parents[i] == _NONE or windows[other] < windows[parents[i]]:
                        parents[i] = other
                    break
                cell = (cell + 1) & mask
        if bands[i] < last_band:
            cell = tag_of(hashes[i]) & mask
            while by_tag[cell] != _NONE:
                cell = (cell + 1) & mask
            by_tag[cell] = i


@kernel
def _discounted_tiers(ngrams: _Ngrams) -> Array:
    """Return minus log2 of each n-gram's discounted count, so that likelier ones sort first.

    A count overstates how often an n-gram will recur in new text: by 0.1 if its parent is common,
    and by up to 0.9 if its parent is rare.
    """
    _, _, windows, parents = ngrams
    tiers = np.empty(len(windows), np.int8)
    for i in range(len(windows)):
        support = 0.5
        if parents[i] != _NONE:
            support = min(np.log2(max(windows[parents[i]], 1)) / np.log2(_COMMON), 1.0)
        tiers[i] = -np.floor(np.log2(max(windows[i], 1) - 0.9 + 0.8 * support))
    return tiers


@kernel
def _claim_rows(
    ngrams: _Ngrams, ranking: Array, sizes: Array, offsets: Array, marks: Array, max_slots: int
) -> tuple[Array, int]:
    """Give each row to the first n-gram in `ranking` that uses it, until the slots are full.

    Return a bitmask for each n-gram of the heads whose rows it claimed, and the slots left over.
    """
    claims = np.zeros(len(ranking), np.uint64)
    for i in ranking:
        band, claim = ngrams.bands[i], np.uint64(0)
        for head in range(min(sizes.shape[1], max_slots)):
            row = int(np.int64(ngrams.hashes[i] % sizes[band, head] + offsets[band, head]))
            # This avoids a branch, which would stall on the cache miss in `marks`.
            free = 1 - popcount(marks[row >> 6] & bit_of(row))
            claim |= np.uint64(free) << np.uint64(head)
            marks[row >> 6] |= bit_of(row)
        claims[i] = claim
        max_slots -= popcount(claim)
    return claims, max_slots


@kernel
def _depth_first_order(ngrams: _Ngrams) -> Array:
    """Order the n-grams so that each is followed by its descendants."""
    _, _, windows, parents = ngrams
    # The first loop sums the size of each subtree. The second reuses the array: once an n-gram is
    # placed, its entry is the place for its next child.
    sizes = np.ones(len(parents), np.int32)
    for i in range(len(parents) - 1, -1, -1):
        if parents[i] != _NONE and windows[parents[i]] > _PARENT_RATIO * np.int64(windows[i]):
            parents[i] = _NONE
        if parents[i] != _NONE:
            sizes[parents[i]] += sizes[i]
    sequence, end = np.empty(len(parents), np.int32), 0
    for i in range(len(parents)):
        if parents[i] == _NONE:
            place, end = end, end + sizes[i]
        else:
            place = sizes[parents[i]]
            sizes[parents[i]] += sizes[i]
        sequence[place], sizes[i] = i, place + 1
    return sequence


@kernel
def _assign_slots(
    ngrams: _Ngrams,
    claims: Array,
    sizes: Array,
    offsets: Array,
    max_slots: int,
    spare_slots: int,
    rows_per_page: int,
    resident_rows: int,
) -> Array:
    """Return the row to store at each position, with _NONE in the gaps at the ends of pages."""
    order, placed = np.empty(max_slots, np.int32), 0
    for i in _depth_first_order(ngrams):
        gap = -placed % rows_per_page  # positions left in this page
        recurs_in_cold = ngrams.windows[i] > 1 and placed >= resident_rows
        straddles = gap < popcount(claims[i])
        if recurs_in_cold and straddles and gap <= min(rows_per_page // _GAP_DIVISOR, spare_slots):
            order[placed : placed + gap] = _NONE
            placed, spare_slots = placed + gap, spare_slots - gap
        band = ngrams.bands[i]
        for head in range(sizes.shape[1]):
            if claims[i] & bit_of(head):
                order[placed] = ngrams.hashes[i] % sizes[band, head] + offsets[band, head]
                placed += 1
    return order[:placed]


@kernel
def _fill_gaps(marks: Array, order: Array, rows: int) -> None:
    """Put unmarked rows in the gaps. There are enough, as `order` is no longer than the table."""
    row = rows - 1
    for slot in range(len(order)):
        if order[slot] == _NONE:
            while marks[row >> 6] & bit_of(row):
                row -= 1
            order[slot] = row
            marks[row >> 6] |= bit_of(row)
