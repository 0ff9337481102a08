"""Read token ids from .npy files, and remove the padding that was added to batch them."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from ggufkit.errors import InputError
from ggufkit.text.omissions import Omissions
from ggufkit.text.tokenizer import Tokenizer, Tokens

_IDS_PER_CHUNK = 1 << 18
_FILL_VALUES = (-100, -1)  # Training code pads labels and batches with these.
_LONG_RUN = 16  # Inside a row, this many repeats of an ordinary token count as padding.


def read_rows(stream: IO[bytes], name: str) -> Iterator[Iterator[Any]]:
    """Yield each row of a .npy file as an iterator over arrays of ids. A vector is one row.

    The iterators share the stream, so each must be exhausted before the next row is requested.
    """
    wrong_format = InputError(
        f"{name} is not a vector or C-order matrix of integers", "Save token ids with numpy.save"
    )
    npy = np.lib.format
    try:
        old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
    except ValueError:
        raise wrong_format from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (fortran and len(shape) == 2):
        raise wrong_format

    def chunks() -> Iterator[Any]:
        for start in range(0, shape[-1], _IDS_PER_CHUNK):
            wanted = min(_IDS_PER_CHUNK, shape[-1] - start) * dtype.itemsize
            data = stream.read(wanted)
            if len(data) < wanted:
                raise EOFError("it ends before its last token")
            yield np.frombuffer(data, dtype)

    rows = shape[0] if len(shape) == 2 else 1
    for _ in range(rows if shape[-1] else 0):
        yield chunks()


class PaddingRemover:
    """Removes padding from rows of token ids, where it appears as runs of one id.

    A run may be at either end of a row, or between sequences that were concatenated.

    | A run of | Becomes |
    |---|---|
    | BOS, or EOS after some text | one token, since either may also be the padding token |
    | the model's padding token, if it is a control token | nothing |
    | two or more of any other control token | nothing |
    | id 0 or the padding token, as ordinary tokens | nothing, if two end a row or 16 are inside |
    | -100 or -1 | nothing at the ends of a row. Inside one, it masks text, and is refused |
    """

    def __init__(self, tokenizer: Tokenizer, name: str, omitted: Omissions) -> None:
        self._vocabulary_size, self._name, self._omitted = len(tokenizer.vocabulary), name, omitted
        self._bos, self._eos, self._pad = map(tokenizer.id_of, ("bos", "eos", "padding"))
        self._controls = {self._bos, self._eos, *map(tokenizer.ids.get, tokenizer.controls)}
        self._may_pad = np.zeros(self._vocabulary_size, bool)
        self._may_pad[[each for each in {*self._controls, self._pad, 0} if each is not None]] = True

    def remove(self, row: Iterable[Any]) -> Iterator[Tokens]:
        """Yield the ids of one row, which is given in chunks, without its padding."""
        at_start = True
        for ids, lengths, at_end in _run_length_encode(row):
            self._require_known_ids(ids)
            kept = lengths.copy()
            for i in np.flatnonzero((ids < 0) | self._may_pad[np.maximum(ids, 0)]):
                first, last = at_start and i == 0, at_end and i == len(ids) - 1
                if ids[i] < 0 and not (first or last):
                    cause = f"{ids[i]} in place of tokens inside a row, as a trainer's labels do"
                    raise InputError(f"{self._name} has {cause}", "Save the input ids instead")
                kept[i] = self._count_kept(int(ids[i]), int(lengths[i]), first, last)
            self._omitted.not_text.add("padding token", int((lengths - kept).sum()))
            at_start = at_start and not len(ids)
            if kept.any():
                yield np.repeat(ids, kept).astype(np.int32)

    def _count_kept(self, token: int, length: int, first: bool, last: bool) -> int:
        """Return how many tokens of a run to keep. `first` and `last` give its place in the row."""
        if token < 0 or (first and last and length > 1):
            return 0
        if token == self._bos:
            return int(not last or token == self._eos)
        if token == self._eos:
            return int(not first or (length == 1 and token != self._pad))
        if token in self._controls:
            return int(length == 1 and token != self._pad)
        return 0 if length >= (2 if first or last else _LONG_RUN) else length

    def _require_known_ids(self, ids: Any) -> None:
        outside = ids[(ids < 0) | (ids >= self._vocabulary_size)]
        if stray := [each for each in outside.tolist() if each not in _FILL_VALUES]:
            raise InputError(
                f"{self._name} holds the token id {stray[0]}, "
                f"but this model has {self._vocabulary_size:,} tokens",
                "Remove padding, or tokenize the text for this model",
            )


def _run_length_encode(row: Iterable[Any]) -> Iterator[tuple[Any, Any, bool]]:
    """Yield a chunked row's runs in batches of (ids, run lengths, whether this batch is last)."""
    ids = lengths = np.empty(0, np.int64)
    for chunk in row:
        if len(ids) > 1:  # The last run is held back, since this chunk may continue it.
            yield ids[:-1], lengths[:-1], False
        values = np.concatenate([ids[-1:], chunk.astype(np.int64)])
        weights = np.concatenate([lengths[-1:], np.ones(len(chunk), np.int64)])
        starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
        ids, lengths = values[starts], np.add.reduceat(weights, starts)
    yield ids, lengths, True
