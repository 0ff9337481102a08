"""Detect the character encoding of a user's text file with chardet, and decode it strictly.

Most encodings are supersets of ASCII, so a stream is decoded as ASCII up to its first non-ASCII
byte, and detection starts there. chardet's best guess is either used or, if it is doubtful, the
file is refused. A lower-ranked guess is never used.
"""

import codecs
import io
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ggufkit.errors import InputError, UsageError

_UNAMBIGUOUS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # valid UTF-8, or a byte-order mark
_UTF16_WITHOUT_BOM = ("utf-16-le", "utf-16-be")
_RARE = ("cp850", "cp852", "mac-roman", "mac-cyrillic")  # these cannot make a guess doubtful
_LEGACY = (
    *(f"cp{page}" for page in (866, 874, 932, 949, *range(1250, 1259))),
    *(f"iso8859-{part}" for part in (2, 5, 7, 15)),
    *("koi8-r", "koi8-u", "gb18030", "big5hkscs", "euc_jis_2004", *_RARE),
)
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_BINARY_MAGICS = (b"%PDF", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\xfd7zXZ", b"BZh9")
_HEAD_BYTES, _BLOCK_BYTES = 1 << 16, 1 << 18
_CONTEXT = 32  # bytes of ASCII around non-ASCII bytes, from which chardet tells the language
# Runs of non-ASCII bytes that are so close together that their contexts would overlap.
_PASSAGE = re.compile(rb"[\x80-\xff]+(?:[\0-\x7f]{1,%d}+[\x80-\xff]+)*+" % (2 * _CONTEXT))
_ASCII = bytes(range(128))
_WEAK_SCORE, _WEAK_LEAD = 0.1, 0.3  # A guess that scores under 0.1 must lead the others by 30%.
# Signs of a wrong guess: UTF-8's accents or quotes decoded as Windows-1252, a non-Latin alphabet
# decoded as Windows-1252, or one non-ASCII letter 100 times in a row.
_MOJIBAKE = re.compile(r"\xc3[\xa0-\xbf]|\xe2\u20ac|[\xc0-\xff]{6}|([^\W\0-\x7f])\1{99}")
_ENCODING_REMEDY = "Name its encoding with --encoding, or save it as UTF-8"
log = logging.getLogger(__name__)


def require_encoding(name: str) -> None:
    """Raise UsageError unless Python has a text codec of this name."""
    try:
        io.TextIOWrapper(io.BytesIO(), name).read()
    except (LookupError, ValueError):
        remedy = "Use a name such as cp1252, cp1251, gbk, big5, shift_jis or utf-16-le"
        raise UsageError(f"--encoding {name!r} is no text encoding", remedy) from None


def is_text(head: bytes, encoding: str | None = None) -> bool:
    """Return whether a file that starts with `head` is text, and not binary data."""
    if head.startswith(_BINARY_MAGICS):
        return False
    if not _looks_binary(head, encoding or "latin-1"):
        return True
    found = _guess_encodings(head, ("utf-16", "utf-32", *_UTF16_WITHOUT_BOM))[0][0]
    if found in _UTF16_WITHOUT_BOM:
        # chardet mistakes an array of 16-bit numbers for UTF-16. Unlike real text, such an array
        # is full of control characters in one of the two byte orders.
        return not any(_looks_binary(head, each) for each in _UTF16_WITHOUT_BOM)
    return found is not None


def open_text(stream: IO[bytes], name: object, encoding: str | None = None) -> IO[str]:
    """Wrap a binary stream as text with universal newlines. Reads may raise InputError.

    `encoding` is used only if the stream is not UTF-8 and has no byte-order mark. `name` identifies
    the stream in messages.
    """
    utf8 = _Utf8Reader(_decode(stream, name, encoding))
    return io.TextIOWrapper(io.BufferedReader(utf8, _HEAD_BYTES), "utf-8")


def peek_text(text: Any) -> str:
    """Return the start of a stream from `open_text`, without consuming it."""
    return codecs.utf_8_decode(text.buffer.peek())[0]


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode a whole file as `open_text` does, but keep its line endings unchanged."""
    data = path.read_bytes()
    if not is_text(data, encoding):
        raise InputError(f"{path} is a binary file", "Name a text file")
    return "".join(_decode(io.BytesIO(data), path, encoding))


class _Utf8Reader(io.RawIOBase):
    """A raw stream of UTF-8 over an iterator of strings, for `io.TextIOWrapper` to read."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._ready = filter(None, pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._ready.readinto(buffer):
            return size
        self._ready = io.BytesIO(next(self._pieces, "").encode())
        return self._ready.readinto(buffer)


def _decode(stream: IO[bytes], name: object, fallback: str | None) -> Iterator[str]:
    """Yield the decoded text in blocks. `fallback` is the encoding that the user named, if any."""
    blocks, offset = iter(lambda: stream.read(_BLOCK_BYTES), b""), 0
    while (sample := next(blocks, b"")) and _is_ascii(sample, offset, fallback):
        yield sample.decode("ascii")
        offset += len(sample)
    if not sample:
        return
    sample += next(blocks, b"")  # The first non-ASCII byte may be at the end of its block.
    encoding = _choose_encoding(sample, offset, name, fallback)
    guessed = encoding in _LEGACY and not fallback
    decoder, seen = codecs.getincrementaldecoder(encoding)(), bytes({*sample, *_ASCII})
    for block in itertools.chain([sample], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:  # `utf-16` raises this base class if it finds no BOM.
            if isinstance(error, UnicodeDecodeError):
                # `error.object` is the block, preceded by any bytes that the decoder had buffered.
                offset += len(block) - len(error.object) + error.start
            raise _bad_byte_error(name, offset, encoding, fallback) from None
        if guessed and _contradicts_guess(block, text, seen):
            raise _ambiguity_error(name, block, offset)
        yield text
        offset += len(block)


def _is_ascii(block: bytes, offset: int, fallback: str | None) -> bool:
    """Return whether a block is real ASCII. UTF-16 and ISO-2022 may have no byte over 127 too."""
    if not block.isascii():
        return False
    if fallback and (b"\0" in block or b"\x1b" in block):
        return block.decode(fallback, "ignore") == block.decode("ascii")
    return offset > 0 or not _looks_binary(block)


def _choose_encoding(sample: bytes, offset: int, name: object, fallback: str | None) -> str:
    """Return the encoding of `sample`, which starts at byte `offset`, or raise InputError."""
    if offset == 0 and (sample.startswith(_BOMS) or _looks_binary(sample)):
        guesses = _guess_encodings(sample, _UNAMBIGUOUS + _UTF16_WITHOUT_BOM)
    else:
        # chardet scores only the start of its input, so the longest passages go first. The leading
        # newline keeps it from mistaking the first passage for a binary format's magic number.
        spans = (match.span() for match in _PASSAGE.finditer(sample))
        passages = (sample[max(start - _CONTEXT, 0) : end + _CONTEXT] for start, end in spans)
        excerpt = b"\n".join([b"", *sorted(passages, key=len, reverse=True)])
        guesses = _guess_encodings(excerpt, _UNAMBIGUOUS + _LEGACY)
    best: str = guesses[0][0]
    if best in _UNAMBIGUOUS:
        return best
    if fallback:
        return fallback
    if not best or (best in _LEGACY and not _has_clear_lead(sample, guesses)):
        raise _ambiguity_error(name, sample, offset)
    log.info("reading %s as %s", name, best)
    return best


def _guess_encodings(sample: bytes, encodings: tuple[str, ...]) -> list[tuple[Any, float]]:
    """Return chardet's (encoding, score) pairs, best first. If none fits, that encoding is None."""
    import chardet

    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=len(sample) + 1,
        include_encodings=encodings,
        compat_names=False,
        prefer_superset=False,
        no_match_encoding=None,
        empty_input_encoding=None,
    )
    return [(guess["encoding"], guess["confidence"]) for guess in guesses]


def _has_clear_lead(sample: bytes, guesses: list[tuple[Any, float]]) -> bool:
    """Return whether the best guess scores well above every guess that decodes to other text.

    The required lead is larger for fewer non-ASCII characters, and for a weak best score. A guess
    that decodes to C1 control characters (U+0080 to U+009F) is implausible, and is ignored.
    """
    (best, best_score), *others = guesses
    text = sample.decode(best, "ignore")
    if (count := _count_non_ascii(text)) < 2:  # It may just as well be a stray byte in UTF-8.
        return False
    lead = max(count**-0.5, _WEAK_LEAD if best_score < _WEAK_SCORE else 0)
    rivals = (encoding for encoding, score in others if score * (1 + lead) >= best_score)
    texts = (sample.decode(rival, "ignore") for rival in rivals if rival not in _RARE)
    return all(other == text or re.search("[\x80-\x9f]", other) for other in texts)


def _contradicts_guess(block: bytes, text: str, seen: bytes) -> bool:
    """Return whether a block shows that the guessed legacy encoding, which gave `text`, is wrong.

    Most legacy encodings accept any bytes, so strict decoding would not notice. The signs are that
    the non-ASCII bytes are mostly valid UTF-8, that about a quarter of them are values not `seen`
    in the sample that the guess was based on, or that the text has mojibake.
    """
    utf8 = block.decode("utf-8", "ignore")
    is_utf8 = _count_non_ascii(utf8) >= max(len(block) - len(utf8.encode()), 1)
    unseen, non_ascii = block.translate(None, seen), block.translate(None, _ASCII)
    return is_utf8 or len(unseen) > 16 + len(non_ascii) // 4 or bool(_MOJIBAKE.search(text))


def _count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _looks_binary(data: bytes, encoding: str = "latin-1") -> bool:
    """Return whether the first 64 KiB have a NUL byte, and over 1% control characters."""
    if b"\0" not in (head := data[:_HEAD_BYTES]):
        return False
    controls = re.findall("[\0-\x08\x0e-\x1a]", head.decode(encoding, "ignore"))
    return len(controls) > len(head) // 100 + 1


def _ambiguity_error(name: object, block: bytes, offset: int) -> InputError:
    try:
        block.decode("utf-8")
    except UnicodeDecodeError as error:
        return InputError(
            f"{name}: the byte at offset {offset + error.start} is not valid UTF-8, and the file "
            "is not clearly in one other encoding",
            "Correct that byte if it is a stray, or name the file's encoding with --encoding",
        )
    at = offset + len(block) - len(block.lstrip(_ASCII[1:]))
    return InputError(f"{name}: the encoding cannot be told from offset {at} on", _ENCODING_REMEDY)


def _bad_byte_error(name: object, offset: int, encoding: str, fallback: str | None) -> InputError:
    cause = f"{name}: the byte at offset {offset} is not valid {encoding.removesuffix('-sig')}"
    if encoding == fallback:
        return InputError(cause, "Correct that byte, or give --encoding another name")
    if encoding in _UNAMBIGUOUS:
        return InputError(
            f"{cause}, as the text before it is",
            "The file is damaged, cut off or in two encodings, which --encoding cannot mend. "
            "Correct or remove that byte",
        )
    return InputError(f"{cause}, which the text before it seemed to be", _ENCODING_REMEDY)
