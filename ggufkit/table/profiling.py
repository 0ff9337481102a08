# OLD: table/clustering.py and table/reads.py; only rewrite/table/order.py uses this module

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ggufkit.container.atomic import require_room
from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.table import reads
from ggufkit.table.counting import NO_ROOM
from ggufkit.table.geometry import Geometry
from ggufkit.table.hashing import Hasher, Hashes
from ggufkit.table.reads import RowOrder
from ggufkit.text.corpus import Corpus, read_tokens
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


class WindowPicker(reads.WindowPicker):
    def __init__(self) -> None:
        super().__init__(ONE_IN)


windows_of = reads.windows_of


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


from ggufkit.table.counting import count_ngrams as count_ngrams  # noqa  # MOVED
from ggufkit.table.counting import starter_profile as starter_profile  # noqa  # MOVED
