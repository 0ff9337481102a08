"""Read a corpus as a stream of token ids, in bounded memory, from files, folders or stdin.

A file's format is told from its first bytes. JSON, Parquet and logs are split into records
(`records.py`), in which `documents.py` finds texts and conversations, and `chat.py` turns each
conversation into a prompt. All text is then cut into pieces, which are tokenized in batches.
"""

import contextlib
import enum
import io
import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggufkit.compression import decompress
from ggufkit.decoding import is_text, open_text, peek_text, require_encoding
from ggufkit.errors import InputError
from ggufkit.job import Job, progress
from ggufkit.text import records
from ggufkit.text.documents import Prompt, Record, read_documents
from ggufkit.text.losses import Losses
from ggufkit.text.token_ids import PaddingRemover, read_rows
from ggufkit.text.tokenizer import Tokenizer, Tokens

if TYPE_CHECKING:
    from ggufkit.text.chat import ChatTemplate

BREAK = -1  # stands before each document: what follows has no predecessor
STDIN = Path("-")
SAMPLE_TEXT = Path(__file__).with_name("data") / "sample.txt"

_BATCH = 1 << 21  # characters
_LOGGED_PROMPT = re.compile(r"\d{12}\.txt")  # as --log-prompts-dir names its files
_MAX_NAMED = 3  # skipped paths in one warning
log = logging.getLogger(__name__)


class _Form(enum.Enum):
    PLAIN = enum.auto()  # the spelling of a control token is only text
    PROMPT = enum.auto()  # control tokens are parsed
    CHAT = enum.auto()  # a prompt that is known to be a conversation


_Piece = tuple[str | Tokens, _Form]


@dataclass(frozen=True)
class Corpus:
    """The paths that text comes from, with the options for reading it."""

    paths: tuple[Path, ...] = ()
    field: str | None = None  # of JSON and Parquet records; dots lead to a nested one
    tokenizer_file: Path | None = None
    encoding: str | None = None  # for text whose encoding cannot be told from its bytes

    def __post_init__(self) -> None:
        if self.encoding is not None:
            require_encoding(self.encoding)

    def files(self, warn: bool = False) -> list[Path]:
        """Return the files to read. With `warn`, name what is skipped inside folders."""
        files = []
        for path in self.paths:
            if path != STDIN and not path.exists():
                remedy = "Name a text file, a folder, or - for stdin"
                raise InputError(f"{path} does not exist", remedy)
            found, skipped = _list_folder(path) if path.is_dir() else ([path], {})
            files += found
            for description, paths in skipped.items() if warn else ():
                names = ", ".join(map(str, paths[:_MAX_NAMED]))
                more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
                log.warning("skipped %s: %s%s", description, names, more)
        return files


def _list_folder(root: Path) -> tuple[list[Path], dict[str, list[Path]]]:
    """Return the files below a folder, and the paths that are skipped, by their description.

    Each folder's files come in name order, and then its subfolders. Links are followed, but a
    folder that several of them lead to is listed once. An unreadable folder raises OSError.
    """
    files = []
    skipped: dict[str, list[Path]] = {}
    seen, pending = {root.resolve(), *root.resolve().parents}, [root]
    while pending:
        folder, subfolders = pending.pop(), []
        for path in (folder / name for name in sorted(os.listdir(folder))):
            if description := _why_skipped(path, seen):
                skipped.setdefault(description, []).append(path)
            elif path.is_dir():
                seen.add(path.resolve())
                subfolders.append(path)
            else:
                files.append(path)
        pending += reversed(subfolders)
    return files, skipped


def _why_skipped(path: Path, seen: set[Path]) -> str | None:
    if path.name.startswith("."):
        return "hidden files and folders"
    if not path.exists():
        return "links that lead nowhere"
    if path.is_dir():
        return "further ways into a folder" if path.resolve() in seen else None
    return None if path.is_file() else "pipes, sockets and devices"


def read_tokens(corpus: Corpus, tokenizer: Tokenizer, job: Job = Job()) -> Iterator[Tokens]:
    """Yield the corpus's tokens in batches, with BREAK before each document.

    Warnings count what a file holds and the model does not get. An empty corpus is refused.
    """
    return (tokens for tokens, _ in read_tokens_and_chats(corpus, tokenizer, job))


def read_tokens_and_chats(
    corpus: Corpus, tokenizer: Tokenizer, job: Job = Job()
) -> Iterator[tuple[Tokens, NDArray[np.bool_]]]:
    """Yield the batches of `read_tokens`, each with flags for the tokens of conversations."""
    files = corpus.files(warn=True)
    size = sum(map(os.path.getsize, files)) if all(file.is_file() for file in files) else None
    empty = True
    with (
        progress("reading text", size) as advance,
        contextlib.closing(_Reader(corpus, tokenizer, job)) as reader,
    ):
        for batch in _batches(piece for file in files for piece in reader.read(file, advance)):
            arrays = _tokenize(batch, tokenizer)
            chats = np.array([form is _Form.CHAT for _, form in batch])
            yield np.concatenate(arrays), np.repeat(chats, list(map(len, arrays)))
            empty = False
    if empty and reader.first_rejection:
        raise InputError(
            "the model's chat template rejects every conversation. "
            f"The first is {reader.first_rejection}",
            'Give plain "text" records instead, or mend the template with `ggufkit repack --set`',
        )
    if empty:
        names = ", ".join(map(_name_of, corpus.paths))
        remedy = "Give text, JSON Lines or .npy files of token ids"
        raise InputError(f"{names} holds no text", remedy)


def first_tokens(corpus: Corpus, tokenizer: Tokenizer, limit: int, job: Job = Job()) -> Tokens:
    """Return the first `limit` tokens as one sequence, as if the documents were one text."""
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


def _name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 64  # each piece also costs a few Python objects
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _tokenize(batch: list[_Piece], tokenizer: Tokenizer) -> list[Tokens]:
    """Return each piece's tokens, with one call of the tokenizer for each form of text."""
    encoded = {}
    for wanted in _Form:
        texts = [part for part, form in batch if form is wanted and isinstance(part, str)]
        encoded[wanted] = iter(tokenizer.encode_all(texts, plain=wanted is _Form.PLAIN))
    return [next(encoded[form]) if isinstance(part, str) else part for part, form in batch]


class _Reader:
    """A reader of the files of one corpus, which yields pieces of text and arrays of token ids."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, job: Job) -> None:
        self._corpus, self._tokenizer, self._job = corpus, tokenizer, job
        self._named = set(corpus.paths)  # as opposed to found in a folder
        self._opening = np.array([BREAK, *tokenizer.prefix], np.int32)
        self._bos = tokenizer.special("bos") if tokenizer.prefix else ""
        self._template: ChatTemplate | None = None
        self._losses = Losses()  # of the file that is being read
        self.first_rejection = ""  # the first chat that the template rejected, with the cause

    def close(self) -> None:
        if self._template:
            self._template.close()

    def read(self, path: Path, advance: Callable[[int], object]) -> Iterator[_Piece]:
        self._losses = losses = Losses()
        opened = contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb")
        with opened as file, decompress(file, _name_of(path), advance) as stream:
            # A caller may stop early, and must still hear of the losses in the part that was read.
            with contextlib.suppress(GeneratorExit):
                for part, form in self._read_any(path, stream):
                    if isinstance(part, str):
                        losses.replacement_characters += part.count("\ufffd")
                    yield part, form
        losses.report(_name_of(path))
        self.first_rejection = self.first_rejection or losses.rejected.first

    def _read_any(self, path: Path, stream: io.BufferedReader) -> Iterator[_Piece]:
        name, head = _name_of(path), stream.peek()
        if head.startswith(b"\x93NUMPY"):
            return self._read_token_ids(stream, name)
        if head.startswith(b"PAR1") and b"\0" in head and path != STDIN:
            return self._read_records(records.parquet_records(path, self._corpus.field))
        if is_text(head, self._corpus.encoding):
            return self._read_text(path, open_text(stream, name, self._corpus.encoding))
        if path in self._named:
            raise InputError(f"{name} is a binary file", "Extract its text, or name its --encoding")
        log.warning("skipped %s, which is not text", name)
        return iter(())

    def _read_text(self, path: Path, text: IO[str]) -> Iterator[_Piece]:
        name, head, field = _name_of(path), peek_text(text), self._corpus.field
        if not field and records.is_server_log(head):
            is_json = head.lstrip().startswith("{")
            logged = records.server_records(text, name, self._job, self._losses, is_json)
            return self._read_records(logged)
        suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix
        # Inside a folder, a .json file without known fields is source code like any other.
        named_json = suffix in (".jsonl", ".ndjson") or (suffix == ".json" and path in self._named)
        if named_json or records.looks_like_records(head, field):
            arrays = head.lstrip().startswith("[")
            return self._read_records(records.json_records(text, name, self._job, arrays))
        form = _Form.CHAT if _LOGGED_PROMPT.fullmatch(path.name) else None
        return self._read_document(text, form)

    def _read_records(self, source: Iterable[Record]) -> Iterator[_Piece]:
        if not (field := self._corpus.field):
            source = records.join_streamed_replies(source, self._job)
        for place, document in read_documents(source, field, self._losses, self._job):
            if isinstance(document, str):
                # JSON can spell half of a surrogate pair, which no tokenizer takes. It becomes "?".
                utf8 = io.BytesIO(document.encode(errors="replace"))
                form = _Form.PROMPT if isinstance(document, Prompt) else None
            elif document.messages:
                utf8 = io.BytesIO(self._chat_template().apply(document, place, self._losses))
                form = _Form.CHAT
            else:
                continue
            del document  # its UTF-8 is often smaller
            with io.TextIOWrapper(utf8, "utf-8", newline="") as text:
                yield from self._read_document(text, form)

    def _chat_template(self) -> "ChatTemplate":
        from ggufkit.text.chat import ChatTemplate  # brings in jinja2

        self._template = self._template or ChatTemplate(self._tokenizer, self._job)
        return self._template

    def _read_document(self, text: IO[str], form: _Form | None) -> Iterator[_Piece]:
        """Yield BREAK, the prefix and the text's pieces, or nothing if the text is blank.

        With no `form`, the text is a prompt if it starts like one.
        """
        pieces = self._tokenizer.read_pieces(text)
        start = list(itertools.islice(pieces, 2))
        if len(start) < 2 and not "".join(start).strip():
            return
        if form is None:
            form = _Form.PROMPT if self._tokenizer.starts_like_prompt(start[0]) else _Form.PLAIN
        while self._bos and start[0].startswith(self._bos):  # the prefix has one
            start[0] = start[0].removeprefix(self._bos)
        yield self._opening, form
        for piece in itertools.chain(start, pieces):
            yield piece, form

    def _read_token_ids(self, stream: IO[bytes], name: str) -> Iterator[_Piece]:
        padding = PaddingRemover(self._tokenizer, name, self._losses)
        for row in read_rows(stream, name):
            for number, ids in enumerate(padding.remove(row)):
                if number == 0:
                    yield np.array([BREAK], np.int32), _Form.PROMPT
                yield ids, _Form.PROMPT
