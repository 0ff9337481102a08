"""Read a corpus from files, folders or stdin as a stream of token ids, in bounded memory.

A file's format is detected from its first bytes. JSON, Parquet and server logs are split into
records (`records.py`). `documents.py` extracts each record's text or conversation, and `chat.py`
renders a conversation as a prompt. All text is then cut into pieces and tokenized in batches.
"""

import contextlib
import enum
import io
import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggufkit.compression import decompress
from ggufkit.decoding import is_text, open_text, peek_text, require_encoding
from ggufkit.errors import InputError
from ggufkit.job import Job, progress
from ggufkit.store.locate import AnyPath
from ggufkit.text import records
from ggufkit.text.documents import Prompt, Record, read_documents
from ggufkit.text.messages import Conversation
from ggufkit.text.omissions import Omissions
from ggufkit.text.token_ids import PaddingRemover, read_rows
from ggufkit.text.tokenizer import Tokenizer, Tokens
from ggufkit.units import as_tuple

if TYPE_CHECKING:
    from ggufkit.text.chat import ChatTemplate

BREAK = -1  # a pseudo-token before each document, so that no n-gram or context spans two
STDIN = Path("-")
SAMPLE_TEXT = Path(__file__).with_name("data") / "sample.txt"
AUTO_TEXT = SAMPLE_TEXT.with_name("auto.jsonl")  # what `--calibrate auto` reads

_BATCH_CHARACTERS = 1 << 21
_LOGGED_PROMPT = re.compile(r"\d{12}\.txt")  # as --log-prompts-dir names its files
_JSON_LINES = (".jsonl", ".ndjson")
_MAX_LISTED = 3  # the most skipped paths that one warning names
log = logging.getLogger(__name__)


class _Mode(enum.Enum):
    """How a document is tokenized."""

    PLAIN = enum.auto()  # Text that spells a control token, such as </s>, stays ordinary text.
    PROMPT = enum.auto()  # Control tokens are parsed.
    CHAT = enum.auto()  # As PROMPT, and the tokens are flagged as a conversation's.


_Piece = tuple[str | Tokens, _Mode]  # part of a document, as text or as token ids


@dataclass(frozen=True)
class Corpus:
    """The files or folders of a user's text, with the options for reading them."""

    paths: tuple[Path, ...] = ()
    field: str | None = None  # the field to read from JSON or Parquet records, such as log.text
    tokenizer_file: Path | None = None  # a tokenizer.json to use instead of the model's tokenizer
    encoding: str | None = None  # for text that is not UTF-8 and has no byte-order mark

    def __post_init__(self) -> None:
        if self.encoding is not None:
            require_encoding(self.encoding)

    def files(self, warn: bool = False) -> list[Path]:
        """Return the files to read, with folders expanded. `warn` logs the skipped paths."""
        files = []
        for path in self.paths:
            if path != STDIN and not path.exists():
                remedy = "Name a text file, a folder, or - for stdin"
                raise InputError(f"{path} does not exist", remedy)
            found, skipped = _list_folder(path) if path.is_dir() else ([path], {})
            files += found
            if warn:
                for description, paths in skipped.items():
                    names = ", ".join(map(str, paths[:_MAX_LISTED]))
                    more = (
                        f" and {len(paths) - _MAX_LISTED:,} more"
                        if len(paths) > _MAX_LISTED
                        else ""
                    )
                    log.warning("skipped %s: %s%s", description, names, more)
        return files


def calibration_paths(given: AnyPath | Sequence[AnyPath]) -> tuple[Path, ...]:
    """Return the paths that `--calibrate` names. Only the string "auto" stands for AUTO_TEXT."""
    return tuple(AUTO_TEXT if each == "auto" else Path(each) for each in as_tuple(given))


def _list_folder(root: Path) -> tuple[list[Path], dict[str, list[Path]]]:
    """Return the files under a folder, and the skipped paths grouped by why they were skipped.

    Each folder's files come in name order, before its subfolders. Symlinks are followed, but no
    folder is listed twice. An unreadable folder raises OSError.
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
    """Yield the corpus's token ids in batches, with BREAK before each document.

    Content that is omitted, such as images, is reported in warnings. An empty corpus raises
    InputError.
    """
    return (tokens for tokens, _ in read_tokens_and_chats(corpus, tokenizer, job))


def read_tokens_and_chats(
    corpus: Corpus, tokenizer: Tokenizer, job: Job = Job()
) -> Iterator[tuple[Tokens, NDArray[np.bool_]]]:
    """Yield each batch of `read_tokens` with a mask of the tokens that belong to conversations."""
    files = corpus.files(warn=True)
    size = sum(map(os.path.getsize, files)) if all(file.is_file() for file in files) else None
    empty = True
    with (
        progress("reading text", size) as advance,
        contextlib.closing(_Reader(corpus, tokenizer, job)) as reader,
    ):
        for batch in _batches(piece for file in files for piece in reader.read(file, advance)):
            arrays = _tokenize(batch, tokenizer)
            chats = np.array([mode is _Mode.CHAT for _, mode in batch])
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


def read_auto_text(kind: str, tokenizer: Tokenizer, job: Job = Job()) -> Tokens:
    """Return the token ids of one kind of text in AUTO_TEXT, with no BREAK between its documents.

    The user did not write this file, so what the chat template drops or rejects is not reported.
    A template that cannot be run gives no tokens.
    """
    everything = map(json.loads, AUTO_TEXT.read_bytes().splitlines())
    chosen = [("auto", record) for record in everything if record.pop("kind") == kind]
    has_chats, tokens = any("messages" in each for _, each in chosen), np.empty(0, np.int32)
    with (
        contextlib.suppress(InputError) if has_chats else contextlib.nullcontext(),
        contextlib.closing(_Reader(Corpus(), tokenizer, job)) as reader,
    ):
        tokens = np.concatenate([tokens, *_tokenize(list(reader.read_records(chosen)), tokenizer)])
    return np.compress(tokens != BREAK, tokens)


def first_tokens(corpus: Corpus, tokenizer: Tokenizer, limit: int, job: Job = Job()) -> Tokens:
    """Return the corpus's first `limit` token ids, with no BREAK between its documents."""
    parts: list[Tokens] = []
    for batch in read_tokens(corpus, tokenizer, job):
        parts.append(batch[batch != BREAK])
        if sum(map(len, parts)) >= limit:
            break
    return np.concatenate(parts)[:limit]


def as_prompts(chunks: NDArray[np.int32], prefix: list[int]) -> NDArray[np.int32]:
    """Overwrite the first token of each row of `chunks` with the BOS in `prefix`, if there is one.

    A row whose second token is already BOS is first rotated left, so that it does not start with
    two. `chunks` is changed in place, and returned.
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
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _tokenize(batch: list[_Piece], tokenizer: Tokenizer) -> list[Tokens]:
    """Return each piece's token ids, calling the tokenizer once for each mode."""
    encoded = {}
    for wanted in _Mode:
        texts = [part for part, mode in batch if mode is wanted and isinstance(part, str)]
        encoded[wanted] = iter(tokenizer.encode_all(texts, plain=wanted is _Mode.PLAIN))
    return [next(encoded[mode]) if isinstance(part, str) else part for part, mode in batch]


class _Reader:
    """Reads a corpus's files in any supported format, and yields their documents in pieces."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, job: Job) -> None:
        self._corpus, self._tokenizer, self._job = corpus, tokenizer, job
        self._explicit_paths = set(corpus.paths)  # named by the user, not found in a folder
        self._document_start = np.array([BREAK, *tokenizer.prefix], np.int32)
        self._bos = tokenizer.special("bos") if tokenizer.prefix else ""
        self._template: ChatTemplate | None = None
        self._omitted = Omissions()  # of the file that is being read
        self.first_rejection = ""  # the location and cause of the first chat that failed to render

    def close(self) -> None:
        if self._template:
            self._template.close()

    def read(self, path: Path, advance: Callable[[int], object]) -> Iterator[_Piece]:
        self._omitted = omitted = Omissions()
        opened = contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb")
        with opened as file, decompress(file, _name_of(path), advance) as stream:
            # If the caller stops early, still report the omissions in the part that was read.
            with contextlib.suppress(GeneratorExit):
                for part, mode in self._read_stream(path, stream):
                    if isinstance(part, str):
                        omitted.replacement_characters += part.count("\ufffd")
                    yield part, mode
        omitted.report(_name_of(path))
        self.first_rejection = self.first_rejection or omitted.rejected.first

    def _read_stream(self, path: Path, stream: io.BufferedReader) -> Iterator[_Piece]:
        name, head = _name_of(path), stream.peek()
        if head.startswith(b"\x93NUMPY"):
            return self._read_token_ids(stream, name)
        if head.startswith(b"PAR1") and b"\0" in head and path != STDIN:
            return self.read_records(records.parquet_records(path, self._corpus.field))
        if is_text(head, self._corpus.encoding):
            return self._read_text(path, open_text(stream, name, self._corpus.encoding))
        if path in self._explicit_paths:
            raise InputError(f"{name} is a binary file", "Extract its text, or name its --encoding")
        log.warning("skipped %s, which is not text", name)
        return iter(())

    def _read_text(self, path: Path, text: IO[str]) -> Iterator[_Piece]:
        name, head, field = _name_of(path), peek_text(text), self._corpus.field
        if not field and records.is_server_log(head):
            return self.read_records(records.server_records(text, name, self._job, self._omitted))
        suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix
        # A .json file in a folder is read as plain text, like source code, unless it has records.
        is_named_json = suffix == ".json" and path in self._explicit_paths
        if is_named_json or suffix in _JSON_LINES or records.looks_like_records(head, field):
            arrays = head.lstrip().startswith("[")
            return self.read_records(records.json_records(text, name, self._job, arrays))
        mode = _Mode.CHAT if _LOGGED_PROMPT.fullmatch(path.name) else None
        return self._read_document(text, mode)

    def read_records(self, source: Iterable[Record]) -> Iterator[_Piece]:
        if not (field := self._corpus.field):
            source = records.join_streamed_replies(source, self._job)
        for location, document in read_documents(source, field, self._omitted, self._job):
            if isinstance(document, str):
                # JSON can spell half of a surrogate pair, which tokenizers reject. It becomes "?".
                utf8 = io.BytesIO(document.encode(errors="replace"))
                mode = _Mode.PROMPT if isinstance(document, Prompt) else None
            elif document.messages:
                utf8 = io.BytesIO(self._render(document, location))
                mode = _Mode.CHAT
            else:
                continue
            del document  # Only the UTF-8 copy is needed, and that is often smaller.
            with io.TextIOWrapper(utf8, "utf-8", newline="") as text:
                yield from self._read_document(text, mode)

    def _render(self, chat: Conversation, location: str) -> bytearray:
        from ggufkit.text.chat import ChatTemplate  # This imports jinja2.

        self._template = self._template or ChatTemplate(self._tokenizer, self._job)
        return self._template.apply(chat, location, self._omitted)

    def _read_document(self, text: IO[str], mode: _Mode | None) -> Iterator[_Piece]:
        """Yield BREAK, any BOS, and the text in pieces. A blank text yields nothing.

        If `mode` is None, it is PROMPT for a text that starts with a control token as a rendered
        chat does, and otherwise PLAIN.
        """
        pieces = self._tokenizer.read_pieces(text)
        start = list(itertools.islice(pieces, 2))
        if len(start) < 2 and not "".join(start).strip():
            return
        if mode is None:
            mode = _Mode.PROMPT if self._tokenizer.starts_like_prompt(start[0]) else _Mode.PLAIN
        while self._bos and start[0].startswith(self._bos):  # BOS is added below.
            start[0] = start[0].removeprefix(self._bos)
        yield self._document_start, mode
        for piece in itertools.chain(start, pieces):
            yield piece, mode

    def _read_token_ids(self, stream: IO[bytes], name: str) -> Iterator[_Piece]:
        padding = PaddingRemover(self._tokenizer, name, self._omitted)
        for row in read_rows(stream, name):
            for number, ids in enumerate(padding.remove(row)):
                if number == 0:
                    yield np.array([BREAK], np.int32), _Mode.PROMPT
                yield ids, _Mode.PROMPT
