"""Making a profile for a model, from a corpus and from profiles and recordings to merge."""

import io
import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import zstandard

from ggufkit.container.atomic import require_room
from ggufkit.container.model import Structure
from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.table.counting import NO_ROOM, Counter, tags_of
from ggufkit.table.geometry import Binding, Geometry, binding_of
from ggufkit.table.hashing import Hasher, Hashes, in_batches
from ggufkit.table.profile import ENTRY, Entries, Profile, require_binding
from ggufkit.table.reads import WINDOW, RowOrder
from ggufkit.table.recording import Recording
from ggufkit.text.corpus import BREAK, Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer, Tokens
from ggufkit.units import ceil_div

# Text to measure an order on, when the order itself is made from a whole corpus.
#
# The corpus is counted a second time, less some windows, for a trial order that never saw them.


MAX_WINDOWS = 32
ONE_IN = 20  # of a small corpus's windows
MAX_TRIAL_TOKENS = 1 << 23  # so that the trial of a large corpus costs little beside its order
_STRETCH = 1 << 16  # tokens


class TokenSpool:
    """A corpus's tokens, in a file with no name: standard input cannot be read twice."""

    def __init__(self, scratch: Path) -> None:
        self._file, self.tokens = tempfile.TemporaryFile(dir=scratch), 0
        self._scratch = scratch
        weakref.finalize(self, self._file.close)

    @property
    def replayed(self) -> str:
        share = MAX_TRIAL_TOKENS / self.tokens
        return f"{share:.0%} of the corpus" if share < 1 else "the corpus"

    def tap(self, batches: Iterable[Tokens]) -> Iterator[Tokens]:
        for batch in batches:
            require_room(self._scratch, 4 * len(batch), "keeping the corpus's tokens", NO_ROOM)
            self._file.write(batch.astype(np.int32, copy=False).data)
            self.tokens += len(batch)
            yield batch

    def replay(self) -> Iterator[Tokens]:
        """All of them, or evenly spaced stretches of a corpus that is too large."""
        stretches = ceil_div(self.tokens, _STRETCH)
        wanted = min(stretches, MAX_TRIAL_TOKENS // _STRETCH)
        for number in range(wanted):
            self._file.seek(4 * _STRETCH * (number * stretches // wanted))
            yield np.frombuffer(self._file.read(4 * _STRETCH), np.int32)


class WindowPicker:
    """Takes up to 32 evenly spaced windows out of a stream whose length is not known."""

    def __init__(self, one_in: int = ONE_IN) -> None:
        self._stride, self._first = one_in, one_in // 2
        self.picked: list[Hashes] = []

    def others(self, parts: Iterable[Hashes]) -> Iterator[Hashes]:
        """Yield every window that is not picked."""
        for number, window in enumerate(in_batches(parts, WINDOW)):
            if number % self._stride != self._first:
                yield window
                continue
            self.picked.append(window.copy())
            if len(self.picked) > MAX_WINDOWS:
                yield from self.picked[1::2]
                self.picked, self._stride = self.picked[::2], 2 * self._stride


def windows_of(parts: Iterable[Hashes]) -> list[Hashes]:
    """Of a text that no profile has counted."""
    picker = WindowPicker(1)
    for _ in picker.others(parts):
        pass
    return picker.picked


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Where an order puts some rows. It stands in for an index that takes too much memory."""

    rows: Array  # rising
    places: Array  # their positions, were the tail to start at `profiled_rows`
    profiled_rows: int

    @classmethod
    def of(cls, order: RowOrder, rows: Array) -> Self:
        rows = np.unique(rows)
        return cls(rows, order.positions(rows, order.profiled_rows), order.profiled_rows)

    def positions(self, rows: Array, tail_start: int) -> Array:
        places = self.places[np.searchsorted(self.rows, rows)]
        found: Array = places + (places >= self.profiled_rows) * (tail_start - self.profiled_rows)
        return found


def hash_corpus(
    corpus: Corpus, tokenizer: Tokenizer, geometry: Geometry, job: Job = Job()
) -> Iterator[Hashes]:
    return map(Hasher(geometry), read_tokens(corpus, tokenizer, job))


def count_ngrams(
    model: Structure,
    geometry: Geometry,
    tokens: Iterable[Tokens] | None,
    *,
    origin: str,
    merge: Sequence[Profile | Recording] = (),
    min_count: int = 1,
    scratch: Path,
    job: Job,
    hold_out: WindowPicker | None = None,
) -> Profile:
    """Ties go to the text, then to `merge` in order. `scratch` is a folder for the sort."""
    binding = binding_of(model, geometry)
    for other in merge:
        require_binding(other, binding, geometry, model.path)
    counter = Counter(binding, geometry, scratch, job)
    if tokens is not None:
        hashes = map(Hasher(geometry), tokens)
        counter.add_hashes(hold_out.others(hashes) if hold_out else hashes)
    for other in merge:
        if isinstance(other, Recording):
            counter.add_hashes(other.hashes())
        else:
            counter.add_profile(other)
    return counter.finish(origin, min_count)


# The starter profile: common phrases of open text and code, tokenized for the model at hand.
#
# The file is zstd-compressed JSON Lines, hottest first. Each line holds a number of `windows`, and
# the `pieces` of text whose n-grams were used in about that many. scripts/build_starter.py makes
# it.


STARTER = Path(__file__).with_name("data") / "starter.jsonl.zst"
ORIGIN = "the starter profile"


def _lines() -> Iterator[tuple[int, list[str]]]:
    with open(STARTER, "rb") as file:
        for line in io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file)):
            record = json.loads(line)
            yield record["windows"], record["pieces"]


def starter_profile(geometry: Geometry, binding: Binding, tokenizer: Tokenizer) -> Profile:
    parts: list[Entries] = []
    tokens = 0
    for windows, pieces in _lines():
        encoded = tokenizer.encode_all(pieces)
        lengths = np.array([len(ids) for ids in encoded])
        starts = np.cumsum(lengths) - lengths
        hashes = Hasher(geometry)(np.insert(np.concatenate(encoded), starts, BREAK))
        # Keep the n-grams that lie wholly inside a piece.
        predecessors = np.arange(len(hashes)) - np.repeat(starts, lengths)
        needed = np.arange(geometry.bands) % (geometry.ngram_size - 1) + 1
        position, bands = np.nonzero(predecessors[:, None] >= needed)
        part = np.zeros(len(position), ENTRY)
        part["hash"], part["band"] = hashes[position, bands], bands
        part["first"], part["windows"] = tokens + position, windows
        longer = needed[bands] > 1  # these name the two inside them, to be placed next to one
        at, shorter = position[longer], bands[longer] - 1
        part["suffix"][longer] = tags_of(hashes[at, shorter])
        part["prefix"][longer] = tags_of(hashes[at - 1, shorter])
        parts.append(part)
        tokens += len(hashes)
        if tokens > geometry.rows_in_use:  # a toy table is full long before the end
            break
    entries = np.concatenate(parts)
    first_sightings = []
    for band in range(geometry.bands):
        members = np.flatnonzero(entries["band"] == band)
        first_sightings.append(members[np.unique(entries["hash"][members], return_index=True)[1]])
    entries = entries.take(np.sort(np.concatenate(first_sightings)))
    return Profile(
        ORIGIN, binding, geometry.bands, tokens, len(entries), lambda: iter([entries]), public=True
    )
