"""Token ids out of .npy files, without the padding that batching put there."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from ggufkit.errors import InputError
from ggufkit.text.losses import Losses
from ggufkit.text.tokenizer import Tokenizer, Tokens

_CHUNK = 1 << 18  # ids
_IGNORED = (-100, -1)  # what trainers fill labels and batches with
_LONG_RUN = 16


def rows_of(stream: IO[bytes], name: str) -> Iterator[Iterator[Any]]:
    """A vector is one row. Each row comes in chunks, and must be used up before the next."""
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

    for _ in range(shape[0] if len(shape) == 2 else 1) if shape[-1] else ():
        yield chunks()


class Padding:
    """Padding shows as a run of one id, on either side of a row or between rows that were joined.

    | A run of | Becomes |
    |---|---|
    | BOS, or EOS after some text | one token, since either may also be the padding token |
    | the model's padding token, if it is a control token | nothing |
    | two or more of any other control token | nothing |
    | id 0 or the padding token, as ordinary tokens | nothing, if two end a row or it is long |
    | -100 or -1 | nothing at the ends of a row. Inside one, it hides text, and is refused |
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._size = len(tokenizer.vocabulary)
        self._bos, self._eos, self._pad = map(tokenizer.id_of, ("bos", "eos", "padding"))
        self._controls = {*tokenizer.control_ids, self._bos, self._eos}
        self._is_suspect = np.zeros(self._size, bool)
        self._is_suspect[[each for each in {*self._controls, self._pad, 0} if each is not None]] = 1

    def removed(self, row: Iterable[Any], name: str, losses: Losses) -> Iterator[Tokens]:
        opening = True
        for ids, lengths, closes in _runs(row):
            self._require_tokens(ids, name)
            kept = lengths.copy()
            for i in np.flatnonzero((ids < 0) | self._is_suspect[np.maximum(ids, 0)]):
                first, last = opening and i == 0, closes and i == len(ids) - 1
                if ids[i] < 0 and not (first or last):
                    raise InputError(
                        f"{name} has {ids[i]} in place of tokens inside a row, as a trainer's "
                        "labels do",
                        "Save the input ids instead",
                    )
                kept[i] = self._kept(int(ids[i]), int(lengths[i]), first, last)
            losses.not_text.add("padding token", int((lengths - kept).sum()))
            opening = opening and not len(ids)
            if kept.any():
                yield np.repeat(ids, kept).astype(np.int32)

    def _kept(self, token: int, length: int, first: bool, last: bool) -> int:
        if token < 0 or (first and last and length > 1):
            return 0
        if token == self._bos:
            return int(not last or token == self._eos)
        if token == self._eos:
            return int(not first or (length == 1 and token != self._pad))
        if token in self._controls:
            return int(length == 1 and token != self._pad)
        return 0 if length >= (2 if first or last else _LONG_RUN) else length

    def _require_tokens(self, ids: Any, name: str) -> None:
        outside = ids[(ids < 0) | (ids >= self._size)]
        if stray := [each for each in outside.tolist() if each not in _IGNORED]:
            raise InputError(
                f"{name} holds the token id {stray[0]}, but this model has {self._size:,} tokens",
                "Remove padding, or tokenize the text for this model",
            )


def _runs(row: Iterable[Any]) -> Iterator[tuple[Any, Any, bool]]:
    """The ids and lengths of runs, in batches, and whether the batch is the row's last."""
    ids = lengths = np.empty(0, np.int64)
    for chunk in row:
        if len(ids) > 1:  # the last run may go on in this chunk
            yield ids[:-1], lengths[:-1], False
        values = np.concatenate([ids[-1:], chunk.astype(np.int64)])
        weights = np.concatenate([lengths[-1:], np.ones(len(chunk), np.int64)])
        starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
        ids, lengths = values[starts], np.add.reduceat(weights, starts)
    yield ids, lengths, True
