"""A corpus as a stream of token ids, read in bounded memory from files, folders or stdin."""

import contextlib
import functools
import gzip
import io
import itertools
import logging
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import zstandard

from ggufkit.decoding import as_text, encoding_of
from ggufkit.errors import InputError
from ggufkit.job import Job, progress
from ggufkit.text import records, server_log, streams
from ggufkit.text.allowance import Allowance
from ggufkit.text.arrays import array_records
from ggufkit.text.documents import documents_of
from ggufkit.text.losses import Losses
from ggufkit.text.seams import Continued, Seams
from ggufkit.text.tokenizer import Tokenizer, Tokens

if TYPE_CHECKING:
    from ggufkit.text.chat import ChatTemplate

BREAK = -1  # stands before each document: what follows has no predecessor
STDIN = Path("-")
SAMPLE_TEXT = Path(__file__).with_name("data") / "sample.txt"

_PIECE = 1 << 16  # characters handed to the tokenizer as one text
_BATCH = 1 << 21
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError)
log = logging.getLogger(__name__)

Piece = str | Tokens


@dataclass(frozen=True)
class Corpus:
    """Where text comes from, and how it becomes tokens."""

    paths: tuple[Path, ...] = ()
    field: str | None = (
        None  # the text field of JSON and Parquet records; dots lead to a nested one
    )
    tokenizer_file: Path | None = None
    encoding: str | None = None  # for text whose encoding cannot be told from its bytes

    def files(self) -> list[Path]:
        return [file for path in self.paths for file in _files_in(path)]


def read_tokens(corpus: Corpus, tokenizer: Tokenizer, job: Job = Job()) -> Iterator[Tokens]:
    """The corpus in batches, with BREAK before each document. Refuses one with no tokens.

    What a file holds and the model does not get is warned of, with a count.
    """
    files = corpus.files()
    sized = all(file.is_file() for file in files)
    empty = True
    with progress("reading text", sum(map(os.path.getsize, files)) if sized else None) as advance:
        reader = _Reader(corpus, tokenizer, advance, Allowance(job))
        pieces = (piece for file in files for piece in reader.pieces(file))
        for batch in _batches(pieces):
            encoded = iter(tokenizer.encode_all([p for p in batch if isinstance(p, str)]))
            yield np.concatenate([next(encoded) if isinstance(p, str) else p for p in batch])
            empty = False
    if empty and reader.rejection:
        raise reader.rejection
    if empty:
        names = ", ".join("standard input" if p == STDIN else str(p) for p in corpus.paths)
        raise InputError(f"{names} holds no text. Give text, JSON Lines or .npy files of token ids")


def first_tokens(corpus: Corpus, tokenizer: Tokenizer, limit: int, job: Job = Job()) -> Tokens:
    """The first `limit` tokens as one sequence, as if the documents were one text."""
    parts: list[Tokens] = []
    for batch in read_tokens(corpus, tokenizer, job):
        parts.append(batch[batch != BREAK])
        if sum(map(len, parts)) >= limit:
            break
    return np.concatenate(parts)[:limit]


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            found = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            yield from filter(Path.is_file, found)
    elif path == STDIN or path.exists():
        yield path
    else:
        raise InputError(f"{path} does not exist. Name a text file, a folder, or - for stdin")


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece) + 64  # each piece also costs a few Python objects
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cut(stream: IO[str], seams: Seams) -> Iterator[str]:
    rest, piece = "", str
    while len(text := rest + stream.read(_PIECE)) >= len(rest) + _PIECE:
        end = seams.last_in(text)
        yield piece(text[:end])
        rest, piece = text[end:], Continued
    if text:
        yield piece(text)


class _Reader:
    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        advance: Callable[[int], object],
        allowance: Allowance,
    ) -> None:
        self._tokenizer, self._advance, self._named = tokenizer, advance, set(corpus.paths)
        self._field, self._allowance = corpus.field, allowance
        self.rejection: InputError | None = None
        self._opening = np.array([BREAK, *tokenizer.prefix], np.int32)

    def pieces(self, path: Path) -> Iterator[Piece]:
        name = "standard input" if path == STDIN else str(path)
        losses = Losses()
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as raw:
            try:
                stream = streams.decompressed(streams.Peekable(raw, self._advance))
                lost = 0
                for piece in self._by_format(path, name, stream, losses):
                    lost += piece.count("\ufffd") if isinstance(piece, str) else 0
                    yield piece
                if lost:
                    log.warning(
                        "%s has %d unreadable or U+FFFD characters. "
                        "If it is in another encoding, convert it with iconv",
                        name,
                        lost,
                    )
            except _DAMAGE as error:
                raise InputError(f"{name} is damaged or cut off ({error}). Get it again") from None
            except GeneratorExit:  # enough has been read
                losses.report(name)
                raise
        losses.report(name)
        if losses.rejected.count:
            self.rejection = self.rejection or losses.rejected.refusal()

    def _by_format(
        self, path: Path, name: str, stream: streams.Peekable, losses: Losses
    ) -> Iterator[Piece]:
        if stream.head.startswith(b"\x93NUMPY"):
            return self._token_ids(io.BufferedReader(stream), name)
        if stream.head.startswith(b"PAR1") and b"\0" in stream.head and path != STDIN:
            return self._records(records.parquet_records(path, self._field), losses)
        if streams.is_text(stream.head, encoding := encoding_of(stream.head)):
            if not encoding.startswith("utf"):
                log.warning(
                    "%s is not valid UTF-8, so it is read as Latin-1 (Windows-1252). "
                    "If it is in another encoding, convert it with iconv",
                    name,
                )
            head = stream.head.decode(encoding, "ignore")
            text = as_text(io.BufferedReader(stream), encoding)
            if not self._field and server_log.is_server_log(head):
                logged = server_log.server_records(text, name, head, losses, self._allowance)
                return self._records(logged, losses)
            suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix
            lines = suffix in (".jsonl", ".ndjson")
            # Inside a folder, a .json file without our fields is source code like any other.
            declared = lines or (suffix == ".json" and path in self._named)
            if declared or records.looks_like_records(head, self._field):
                read = array_records if head.lstrip().startswith("[") else records.json_records
                return self._records(read(text, name, self._allowance), losses)
            return self._document(text)
        if path in self._named:
            raise InputError(f"{name} is a binary file. Extract its text, and name that")
        log.warning("skipped %s, which is not text", name)
        return iter(())

    def _document(self, stream: IO[str]) -> Iterator[Piece]:
        pieces = _cut(stream, self._tokenizer.seams)
        start = list(itertools.islice(pieces, 2))
        if len(start) > 1 or "".join(start).strip():
            yield self._opening
            yield from itertools.chain(start, pieces)

    def _records(self, source: Iterable[records.Record], losses: Losses) -> Iterator[Piece]:
        for place, document in documents_of(source, self._field, losses, self._allowance):
            if isinstance(document, str) and len(document) < _PIECE:
                if document.strip():
                    yield from (self._opening, streams.encoded(document).decode())
            elif isinstance(document, str):
                yield from self._document(streams.spooled([document]))
            elif document.messages:
                with self._chat.laid_out(document, place, losses) as text:
                    document.messages.clear()  # the tokenizer needs the room
                    yield from self._document(text)
            del document  # before the next is read

    @functools.cached_property
    def _chat(self) -> "ChatTemplate":
        from ggufkit.text.chat import ChatTemplate

        return ChatTemplate(self._tokenizer)

    def _token_ids(self, stream: IO[bytes], name: str) -> Iterator[Tokens]:
        """A one-dimensional array is one document; a matrix has one in each row."""
        wrong = InputError(
            f"{name} is not a vector or C-order matrix of integers. Save token ids with numpy.save"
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
        size = len(self._tokenizer.vocabulary)
        for _ in range(shape[0] if len(shape) == 2 else 1) if shape[-1] else ():
            yield self._opening[:1]
            for start in range(0, shape[-1], _BATCH):
                wanted = min(_BATCH, shape[-1] - start) * dtype.itemsize
                if len(data := stream.read(wanted)) < wanted:
                    raise EOFError("it ends before its last token")
                ids = np.frombuffer(data, dtype)
                if len(stray := ids[(ids < 0) | (ids >= size)]):
                    raise InputError(
                        f"{name} holds the token id {stray[0]}, but this model has {size:,} "
                        "tokens. Remove padding, or tokenize the text for this model"
                    )
                yield ids.astype(np.int32)
