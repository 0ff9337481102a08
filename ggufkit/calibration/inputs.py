"""What the matrices of one layer were given to multiply, kept until the whole sample has passed.

Covariances would be larger than this: a layer has hundreds of experts, and each sees few tokens.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggufkit.container.files import File
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Routed


class Spool:
    """Keeps arrays in `room` bytes of memory, and the rest in a file."""

    def __init__(self, path: Path, room: int) -> None:
        self._file, self._room, self._end = File(path, writable=True), room, 0
        self._lock = threading.Lock()

    def put(self, x: Floats, shares: Floats | None) -> "Piece":
        with self._lock:
            if x.nbytes <= self._room:
                self._room -= x.nbytes
                return Piece(x, shares)
            offset, self._end = self._end, self._end + x.nbytes
        self._file.write(x, offset)
        return Piece((self._file, offset, x.shape), shares)

    def close(self) -> None:
        self._file.close()
        self._file.path.unlink()


@dataclass(frozen=True)
class Piece:
    place: Floats | tuple[File, int, tuple[int, ...]]
    shares: Floats | None  # for an expert's tokens

    def values(self) -> Floats:
        """[token, column], not to be changed."""
        if not isinstance(self.place, tuple):
            return self.place
        file, offset, shape = self.place
        file.read_into(x := np.empty(shape, np.float32), offset)
        return x


class Inputs:
    """An input goes by the name of the first matrix that multiplied it. `keep` stores a piece."""

    def __init__(self, keep: Callable[[Floats, Floats | None], Piece]) -> None:
        self._keep = keep
        self._last: tuple[Floats | None, str] = None, ""
        self.names: dict[str, str] = {}  # by matrix, its input
        self._pieces: dict[tuple[str, int], list[Piece]] = defaultdict(list)

    def note(self, matrix: str, x: Floats, routed: Routed | None) -> None:
        if x is not self._last[0]:
            self._last, x.flags.writeable = (x, matrix), False  # as it is kept without a copy
            expert, shares = routed or (0, None)
            flat = np.ascontiguousarray(x, np.float32).reshape(-1, x.shape[-1])
            self._pieces[matrix, expert].append(self._keep(flat, shares))
        self.names[matrix] = self._last[1]

    def add(self, other: "Inputs") -> None:
        self.names |= other.names
        for key, pieces in other._pieces.items():
            self._pieces[key] += pieces

    def of(self, name: str, expert: int = 0) -> Iterator[tuple[Floats, Floats | None]]:
        """In batches, each with its shares."""
        return ((piece.values(), piece.shares) for piece in self._pieces.get((name, expert), ()))
