"""A corpus as a stream of token ids, read in bounded memory from files, folders or stdin."""

import contextlib
import enum
import gzip
import io
import itertools
import logging
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import zstandard
from numpy.typing import NDArray

from ggufkit.decoding import head_of, is_text, open_text, require_encoding
from ggufkit.errors import InputError
from ggufkit.job import Job, progress
from ggufkit.text import records, server_log, streams
from ggufkit.text.allowance import Allowance
from ggufkit.text.arrays import array_records
from ggufkit.text.documents import documents_of
from ggufkit.text.exchanges import Prompt
from ggufkit.text.folders import FolderListing
from ggufkit.text.losses import Losses
from ggufkit.text.seams import Continued, Seams
from ggufkit.text.token_ids import Padding, rows_of
from ggufkit.text.tokenizer import Tokenizer, Tokens

if TYPE_CHECKING:
    from ggufkit.text.chat import ChatTemplate

BREAK = -1  # stands before each document: what follows has no predecessor
STDIN = Path("-")
SAMPLE_TEXT = Path(__file__).with_name("data") / "sample.txt"

_PIECE = 1 << 16  # characters handed to the tokenizer as one text
_BATCH = 1 << 21
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError)
_LOGGED_PROMPT = re.compile(r"\d{12}\.txt")  # as --log-prompts-dir names its files
_MOST_NAMED = 3
log = logging.getLogger(__name__)


class _Form(enum.Enum):
    PLAIN = enum.auto()  # the spelling of a control token is only text
    PROMPT = enum.auto()  # its control tokens are meant
    CHAT = enum.auto()  # a prompt that is known to be a conversation


Piece = tuple[str | Tokens, _Form]


@dataclass(frozen=True)
class Corpus:
    """Where text comes from, and how it becomes tokens."""

    paths: tuple[Path, ...] = ()
    field: str | None = (
        None  # the text field of JSON and Parquet records; dots lead to a nested one
    )
    tokenizer_file: Path | None = None
    encoding: str | None = None  # for text whose encoding cannot be told from its bytes

    def __post_init__(self) -> None:
        if self.encoding is not None:
            require_encoding(self.encoding)

    def files(self) -> list[Path]:
        return [file for path in self.paths for file in _files_in(path, FolderListing())]


def read_tokens(corpus: Corpus, tokenizer: Tokenizer, job: Job = Job()) -> Iterator[Tokens]:
    """The corpus in batches, with BREAK before each document. Refuses one with no tokens.

    What a file holds and the model does not get is warned of, with a count.
    """
    return (tokens for tokens, _ in read_tokens_and_chats(corpus, tokenizer, job))


def read_tokens_and_chats(
    corpus: Corpus, tokenizer: Tokenizer, job: Job = Job()
) -> Iterator[tuple[Tokens, NDArray[np.bool_]]]:
    """As `read_tokens`, with a flag for each token that is part of a conversation."""
    files = [file for path in corpus.paths for file in _announced_files_in(path)]
    sized = all(file.is_file() for file in files)
    empty = True
    with (
        progress("reading text", sum(map(os.path.getsize, files)) if sized else None) as advance,
        contextlib.closing(_Reader(corpus, tokenizer, advance, Allowance(job))) as reader,
    ):
        for batch in _batches(piece for file in files for piece in reader.pieces(file)):
            arrays = _tokenized(batch, tokenizer)
            chats = np.array([form is _Form.CHAT for _, form in batch])
            yield np.concatenate(arrays), np.repeat(chats, list(map(len, arrays)))
            empty = False
    if empty and reader.rejection:
        raise reader.rejection
    if empty:
        names = ", ".join("standard input" if p == STDIN else str(p) for p in corpus.paths)
        raise InputError(
            f"{names} holds no text", "Give text, JSON Lines or .npy files of token ids"
        )


def first_tokens(corpus: Corpus, tokenizer: Tokenizer, limit: int, job: Job = Job()) -> Tokens:
    """The first `limit` tokens as one sequence, as if the documents were one text."""
    parts: list[Tokens] = []
    for batch in read_tokens(corpus, tokenizer, job):
        parts.append(batch[batch != BREAK])
        if sum(map(len, parts)) >= limit:
            break
    return np.concatenate(parts)[:limit]


def as_prompts(chunks: NDArray[np.int32], prefix: list[int]) -> NDArray[np.int32]:
    """Make each row start with the tokenizer's prefix, in place of its first token.

    A row whose second token is a document's BOS is rotated, so that it does not start with two.
    """
    if prefix and chunks.shape[1] > 1:
        doubled = chunks[:, 1] == prefix[0]
        chunks[doubled] = np.roll(chunks[doubled], -1, axis=1)
    chunks[:, : len(prefix)] = prefix
    return chunks


def _announced_files_in(path: Path) -> list[Path]:
    files = list(_files_in(path, walk := FolderListing()))
    for kind, paths in walk.passed_over.items():
        names = ", ".join(map(str, paths[:_MOST_NAMED]))
        more = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
        log.warning("skipped %s: %s%s", kind, names, more)
    return files


def _files_in(path: Path, walk: FolderListing) -> Iterator[Path]:
    if path.is_dir():
        yield from walk.files(path)
    elif path == STDIN or path.exists():
        yield path
    else:
        raise InputError(f"{path} does not exist", "Name a text file, a folder, or - for stdin")


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 64  # each piece also costs a few Python objects
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _tokenized(batch: list[Piece], tokenizer: Tokenizer) -> list[Tokens]:
    texts = [(part, form is _Form.PLAIN) for part, form in batch if isinstance(part, str)]
    encoded = {
        plain: iter(tokenizer.encode_all([text for text, kind in texts if kind is plain], plain))
        for plain in (True, False)
    }
    return [
        next(encoded[form is _Form.PLAIN]) if isinstance(part, str) else part
        for part, form in batch
    ]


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
        self._field, self._encoding, self._allowance = corpus.field, corpus.encoding, allowance
        self.rejection: InputError | None = None
        self._opening = np.array([BREAK, *tokenizer.prefix], np.int32)
        self._bos = tokenizer.special("bos") if tokenizer.prefix else ""
        self._template: ChatTemplate | None = None

    def close(self) -> None:
        if self._template:
            self._template.close()

    def pieces(self, path: Path) -> Iterator[Piece]:
        name = "standard input" if path == STDIN else str(path)
        losses = Losses()
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as raw:
            try:
                stream = streams.decompressed(streams.Peekable(raw, self._advance))
                for part, form in self._by_format(path, name, stream, losses):
                    losses.replaced += part.count("\ufffd") if isinstance(part, str) else 0
                    yield part, form
            except _DAMAGE as error:
                raise InputError(
                    f"{name} is damaged or cut off ({error})", "Get it again"
                ) from None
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
            return self._token_ids(io.BufferedReader(stream), name, losses)
        if stream.head.startswith(b"PAR1") and b"\0" in stream.head and path != STDIN:
            return self._records(records.parquet_records(path, self._field), losses)
        if is_text(stream.head, self._encoding):
            text = open_text(io.BufferedReader(stream), name, self._encoding)
            head = head_of(text)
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
            return self._document(text, _Form.CHAT if _LOGGED_PROMPT.fullmatch(path.name) else None)
        if path in self._named:
            raise InputError(f"{name} is a binary file. Extract its text, or name its --encoding")
        log.warning("skipped %s, which is not text", name)
        return iter(())

    def _document(self, stream: IO[str], form: _Form | None) -> Iterator[Piece]:
        pieces = _cut(stream, self._tokenizer.seams)
        return self._opened(list(itertools.islice(pieces, 2)), pieces, form)

    def _opened(self, start: list[str], rest: Iterable[str], form: _Form | None) -> Iterator[Piece]:
        """A document of no known form is a prompt if it starts like one."""
        if len(start) < 2 and not "".join(start).strip():
            return
        form = form or (
            _Form.PROMPT if self._tokenizer.opens_with_control(start[0]) else _Form.PLAIN
        )
        while self._bos and start[0].startswith(self._bos):  # the opening has one
            start[0] = start[0].removeprefix(self._bos)
        yield self._opening, form
        yield from ((piece, form) for piece in itertools.chain(start, rest))

    def _records(self, source: Iterable[records.Record], losses: Losses) -> Iterator[Piece]:
        for place, document in documents_of(source, self._field, losses, self._allowance):
            form = _Form.PROMPT if isinstance(document, Prompt) else None
            if isinstance(document, str) and len(document) < _PIECE:
                yield from self._opened([streams.encoded(document).decode()], (), form)
            elif isinstance(document, str):
                yield from self._document(streams.spooled([document]), form)
            elif document.messages:
                with self._chat().laid_out(document, place, losses) as text:
                    yield from self._document(text, _Form.CHAT)
            del document  # before the next is read

    def _chat(self) -> "ChatTemplate":
        from ggufkit.text.chat import ChatTemplate

        self._template = self._template or ChatTemplate(self._tokenizer, self._allowance.job)
        return self._template

    def _token_ids(self, stream: IO[bytes], name: str, losses: Losses) -> Iterator[Piece]:
        padding = Padding(self._tokenizer)
        for row in rows_of(stream, name):
            for number, ids in enumerate(padding.removed(row, name, losses)):
                if number == 0:
                    yield self._opening[:1], _Form.PROMPT
                yield ids, _Form.PROMPT
