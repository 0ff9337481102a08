"""Choosing the order of a table's rows from a profile, so that a text reads few pages.

The rows of one n-gram are always read together, so n-grams are ranked, not rows. Each one's rows
are laid side by side, so any prefix of the order is the set to keep hot in that many bytes. An
n-gram that the profile never saw still costs a read for each row.

There are three steps, each worth a few percent fewer reads than plain order by count:

1. N-grams that share a row compete for it. The one likelier to recur claims it.
2. A long n-gram is never read without the two shorter ones inside it, so it goes next to the rarer
   of them, its parent. Otherwise n-grams keep the profile's order.
3. An n-gram that straddles two pages costs two reads. So in cold pages one that recurs starts a
   new page instead, and rows that the profile never uses fill the gap.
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
_BYTES_PER_NGRAM = 48  # at the peak
_PARENT_RATIO = 64  # A child does not join a parent that is over this many times as common.
_COMMON = 256  # windows; an n-gram inside one this common is as likely to recur as any
_GAP = 6  # A gap takes at most one part in this many of a page.
_NONE = -1


class _Ngrams(NamedTuple):
    hashes: Array
    bands: Array
    windows: Array  # how many windows of text used each n-gram
    parents: Array  # indices into these arrays, always earlier ones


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
    most, profile, held = _trim_to_limit(geometry, rows, profile, limit)
    job.spare_memory(held, f"an index of {most:,} profiled rows")
    sizes, offsets = (
        np.array(numbers, np.uint64).reshape(geometry.bands, geometry.heads)
        for numbers in (geometry.head_sizes, geometry.head_offsets)
    )
    ngrams, marks = _load_ngrams(profile), unclustered_index(rows).marks
    likeliest_first = np.argsort(_discounted_tiers(ngrams), kind="stable").astype(np.int32)
    claims, spare = _claim_rows(ngrams, likeliest_first, sizes, offsets, marks, most)
    del likeliest_first
    order = _assign_slots(ngrams, claims, sizes, offsets, most, spare, rows_per_page, resident_rows)
    del ngrams, claims
    _fill_gaps(marks, order, rows)
    return index_of_order(marks, order)


def memory_to_order(geometry: Geometry, rows: int, profile: Profile, limit: int) -> int:
    """Return the bytes that `build_index` holds at its peak."""
    return _trim_to_limit(geometry, rows, profile, limit)[2]


def _trim_to_limit(
    geometry: Geometry, rows: int, profile: Profile, limit: int
) -> tuple[int, Profile, int]:
    """Return the most rows that get a slot, the n-grams needed to fill them, and peak memory."""
    most = min(limit, geometry.rows_in_use, profile.ngrams * geometry.heads * _GAP // (_GAP - 1))
    # Later n-grams find many of their rows taken, so it takes more of them to fill the slots.
    profile = profile.hottest(most * 3 // (2 * geometry.heads) + 1)
    held = index_bytes(rows, 0) + 4 * most + max(4 * most, _BYTES_PER_NGRAM * profile.ngrams)
    return most, profile, held


def _load_ngrams(profile: Profile) -> _Ngrams:
    count = profile.ngrams
    ngrams = _Ngrams(
        *(np.empty(count, kind) for kind in (np.uint64, np.uint8, np.uint32, np.int32))
    )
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
    """Append a profile's entries to `ngrams`, and link each to its parent.

    A profile lists an n-gram after the shorter ones inside it, so those are already in `by_tag`,
    which is an open-addressing hash table.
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
    """Give each n-gram a tier, which is lower the likelier it is to recur.

    A count overstates how often an n-gram will recur by 0.1 to 0.9: more so with a rare parent.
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
    ngrams: _Ngrams, ranking: Array, sizes: Array, offsets: Array, marks: Array, most: int
) -> tuple[Array, int]:
    """Give each row to the first n-gram in `ranking` that uses it, until `most` rows are marked.

    Return, for each n-gram, a bit for each head whose row it got, and the number of slots left.
    """
    claims = np.zeros(len(ranking), np.uint64)
    for i in ranking:
        band, claim = ngrams.bands[i], np.uint64(0)
        for head in range(min(sizes.shape[1], most)):
            row = int(np.int64(ngrams.hashes[i] % sizes[band, head] + offsets[band, head]))
            free = 1 - popcount(marks[row >> 6] & bit_of(row))  # A branch would stall on memory.
            claim |= np.uint64(free) << np.uint64(head)
            marks[row >> 6] |= bit_of(row)
        claims[i] = claim
        most -= popcount(claim)
    return claims, most


@kernel
def _family_order(ngrams: _Ngrams) -> Array:
    """List the n-grams so that each is followed by its children, and each child by its own."""
    _, _, windows, parents = ngrams
    sizes = np.ones(len(parents), np.int32)  # of each family; later, its next free place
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
    most: int,
    spare: int,
    rows_per_page: int,
    resident_rows: int,
) -> Array:
    """List the row in each slot. A gap that keeps an n-gram within one page holds _NONE."""
    order, placed = np.empty(most, np.int32), 0
    for i in _family_order(ngrams):
        gap = -placed % rows_per_page
        recurs_in_cold = ngrams.windows[i] > 1 and placed >= resident_rows
        if (
            recurs_in_cold
            and gap < popcount(claims[i])
            and gap <= min(rows_per_page // _GAP, spare)
        ):
            order[placed : placed + gap] = _NONE
            placed, spare = placed + gap, spare - gap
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
