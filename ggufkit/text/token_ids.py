"""Read token ids from .npy files, and remove the padding that batching put there."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from ggufkit.errors import InputError
from ggufkit.text.losses import Losses
from ggufkit.text.tokenizer import Tokenizer, Tokens

_CHUNK = 1 << 18  # ids
_IGNORED = (-100, -1)  # what trainers fill labels and batches with
_LONG_RUN = 16  # so many of one ordinary token inside a row are padding


def read_rows(stream: IO[bytes], name: str) -> Iterator[Iterator[Any]]:
    """Yield each row as chunks, which must be used up before the next row. A vector is one row."""
    wrong = InputError(
        f"{name} is not a vector or C-order matrix of integers", "Save token ids with numpy.save"
    )
    npy = np.lib.format
    try:
        old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
    except ValueError:
        raise wrong from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (fortran and len(shape) == 2):
        raise wrong

    def chunks() -> Iterator[Any]:
        for start in range(0, shape[-1], _CHUNK):
            wanted = min(_CHUNK, shape[-1] - start) * dtype.itemsize
            if len(data := stream.read(wanted)) < wanted:
                raise EOFError("it ends before its last token")
            yield np.frombuffer(data, dtype)

    rows = shape[0] if len(shape) == 2 else 1
    for _ in range(rows if shape[-1] else 0):
        yield chunks()


class PaddingRemover:
    """Padding shows as a run of one id, on either side of a row or between rows that were joined.

    | A run of | Becomes |
    |---|---|
    | BOS, or EOS after some text | one token, since either may also be the padding token |
    | the model's padding token, if it is a control token | nothing |
    | two or more of any other control token | nothing |
    | id 0 or the padding token, as ordinary tokens | nothing, if two end a row or it is long |
    | -100 or -1 | nothing at the ends of a row. Inside one, it hides text, and is refused |
    """

    def __init__(self, tokenizer: Tokenizer, name: str, losses: Losses) -> None:
        self._size, self._name, self._losses = len(tokenizer.vocabulary), name, losses
        self._bos, self._eos, self._pad = map(tokenizer.id_of, ("bos", "eos", "padding"))
        self._controls = {self._bos, self._eos, *map(tokenizer.ids.get, tokenizer.controls)}
        self._may_pad = np.zeros(self._size, bool)
        self._may_pad[[each for each in {*self._controls, self._pad, 0} if each is not None]] = 1

    def remove(self, row: Iterable[Any]) -> Iterator[Tokens]:
        """Yield the ids in a row's chunks that are not padding."""
        at_start = True
        for ids, lengths, at_end in _runs(row):
            self._require_tokens(ids)
            kept = lengths.copy()
            for i in np.flatnonzero((ids < 0) | self._may_pad[np.maximum(ids, 0)]):
                first, last = at_start and i == 0, at_end and i == len(ids) - 1
                if ids[i] < 0 and not (first or last):
                    cause = f"{ids[i]} in place of tokens inside a row, as a trainer's labels do"
                    raise InputError(f"{self._name} has {cause}", "Save the input ids instead")
                kept[i] = self._kept(int(ids[i]), int(lengths[i]), first, last)
            self._losses.not_text.add("padding token", int((lengths - kept).sum()))
            at_start = at_start and not len(ids)
            if kept.any():
                yield np.repeat(ids, kept).astype(np.int32)

    def _kept(self, token: int, length: int, first: bool, last: bool) -> int:
        """Return how many of a run of `token` stay. The run may be the row's `first` or `last`."""
        if token < 0 or (first and last and length > 1):
            return 0
        if token == self._bos:
            return int(not last or token == self._eos)
        if token == self._eos:
            return int(not first or (length == 1 and token != self._pad))
        if token in self._controls:
            return int(length == 1 and token != self._pad)
        return 0 if length >= (2 if first or last else _LONG_RUN) else length

    def _require_tokens(self, ids: Any) -> None:
        outside = ids[(ids < 0) | (ids >= self._size)]
        if stray := [each for each in outside.tolist() if each not in _IGNORED]:
            cause = f"holds the token id {stray[0]}, but this model has {self._size:,} tokens"
            remedy = "Remove padding, or tokenize the text for this model"
            raise InputError(f"{self._name} {cause}", remedy)


def _runs(row: Iterable[Any]) -> Iterator[tuple[Any, Any, bool]]:
    """Run-length encode a row. Yield batches of ids and lengths, with a flag on the last batch."""
    ids = lengths = np.empty(0, np.int64)
    for chunk in row:
        if len(ids) > 1:  # the last run may go on in this chunk
            yield ids[:-1], lengths[:-1], False
        values = np.concatenate([ids[-1:], chunk.astype(np.int64)])
        weights = np.concatenate([lengths[-1:], np.ones(len(chunk), np.int64)])
        starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
        ids, lengths = values[starts], np.add.reduceat(weights, starts)
    yield ids, lengths, True
