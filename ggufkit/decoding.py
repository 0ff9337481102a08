"""Bytes to text. chardet names the encoding, and decoding is then strict.

The encodings in question all agree on ASCII, so a stream is passed on until its first other byte,
and chardet is shown the bytes from there. Its answer is never replaced by another. Where the
answer is doubtful, the file is refused.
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

_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # valid UTF-8, or a byte-order mark
_UNMARKED = ("utf-16-le", "utf-16-be")
_RARE = ("cp850", "cp852", "mac-roman", "mac-cyrillic")  # no rivals, unless they come first
_LEGACY = (
    *(f"cp{page}" for page in (866, 874, 932, 949, *range(1250, 1259))),
    *(f"iso8859-{part}" for part in (2, 5, 7, 15)),
    *("koi8-r", "koi8-u", "gb18030", "big5hkscs", "euc_jis_2004", *_RARE),
)
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_BINARY_MAGICS = (b"%PDF", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\xfd7zXZ", b"BZh9")
_CONTROL = re.compile("[\0-\x08\x0e-\x1a]")
_HEAD, _BLOCK = 1 << 16, 1 << 18
_CONTEXT = 32  # bytes of ASCII on each side of other bytes, which show chardet the language
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+(?:[\0-\x7f]{1,%d}+[\x80-\xff]+)*+" % (2 * _CONTEXT))
_ASCII = bytes(range(128))
_WEAK_SCORE, _WEAK_LEAD = 0.1, 0.3
_C1_CONTROL = re.compile("[\x80-\x9f]")
# UTF-8's accents and quotes read as Windows-1252, another alphabet read so, or one letter unending.
_MOJIBAKE = re.compile(r"\xc3[\xa0-\xbf]|\xe2\u20ac|[\xc0-\xff]{6}|([^\W\0-\x7f])\1{99}")
_NAME_IT = "Name its encoding with --encoding, or save it as UTF-8"
log = logging.getLogger(__name__)


class Undecodable(InputError):
    """`cause` is the message without its remedy, for a file that `--encoding` does not reach."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


def require_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name).read()
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding {name!r} is no text encoding",
            "Use a name such as cp1252, cp1251, gbk, big5, shift_jis or utf-16-le",
        ) from None


def is_text(head: bytes, encoding: str | None = None) -> bool:
    """Whether a file that starts with `head` is text, and not binary data."""
    if head.startswith(_BINARY_MAGICS):
        return False
    if not _has_many_controls(head, encoding or "latin-1"):
        return True
    found = _guesses(head, _CERTAIN[2:] + _UNMARKED)[0][0]
    if found in _UNMARKED:
        # An array of 16-bit numbers passes for UTF-16, but one byte order is full of controls.
        return not any(_has_many_controls(head, each) for each in _UNMARKED)
    return found is not None


def open_text(stream: IO[bytes], name: object, encoding: str | None = None) -> IO[str]:
    """The stream as text in which every line ends in a line feed. Reading it may raise Undecodable.

    `encoding` is that of a stream which is not UTF-8 and has no byte-order mark.
    """
    utf8 = _AsUtf8(_decoded(stream, name, encoding))
    return io.TextIOWrapper(io.BufferedReader(utf8, _HEAD), "utf-8")


def head_of(text: Any) -> str:
    """The start of what `open_text` returned, which can then still be read."""
    return codecs.utf_8_decode(text.buffer.peek())[0]


def read_text(path: Path, encoding: str | None = None) -> str:
    """All of a small file, with its line ends as they are."""
    data = path.read_bytes()
    if not is_text(data, encoding):
        raise InputError(f"{path} is a binary file", "Name a text file")
    return "".join(_decoded(io.BytesIO(data), path, encoding))


class _AsUtf8(io.RawIOBase):
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._ready = filter(None, pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._ready.readinto(buffer):
            return size
        self._ready = io.BytesIO(next(self._pieces, "").encode())
        return self._ready.readinto(buffer)


def _decoded(stream: IO[bytes], name: object, given: str | None) -> Iterator[str]:
    blocks, offset = iter(lambda: stream.read(_BLOCK), b""), 0
    while (window := next(blocks, b"")) and _is_ascii(window, offset, given):
        yield window.decode("ascii")
        offset += len(window)
    if not window:
        return
    window += next(blocks, b"")  # in case its first byte beyond ASCII came last
    encoding = _encoding_of(window, offset, name, given)
    guessed = encoding in _LEGACY and not given
    decoder, seen = codecs.getincrementaldecoder(encoding)(), bytes({*window, *_ASCII})
    for block in itertools.chain([window], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            # Its bytes end with the block, but may start with some that the decoder held back.
            at = offset + len(block) - len(error.object) + error.start
            raise _invalid(name, at, encoding, given) from None
        except UnicodeError:  # `utf-16` needs a byte-order mark
            raise _invalid(name, offset, encoding, given) from None
        if guessed and _belies_the_guess(block, text, seen):
            raise _doubtful(name, block, offset)
        yield text
        offset += len(block)


def _is_ascii(block: bytes, offset: int, given: str | None) -> bool:
    """UTF-16 and ISO-2022 can also do without bytes above 127, by way of NUL and ESC."""
    if not block.isascii():
        return False
    if given and (b"\0" in block or b"\x1b" in block):
        return block.decode(given, "ignore") == block.decode("ascii")
    return offset > 0 or not _has_many_controls(block)


def _encoding_of(window: bytes, offset: int, name: object, given: str | None) -> str:
    if offset == 0 and (window.startswith(_MARKS) or _has_many_controls(window)):
        guesses = _guesses(window, _CERTAIN + _UNMARKED)
    else:
        guesses = _guesses(_passages(window), _CERTAIN + _LEGACY)
    best: str | None = guesses[0][0]
    if best and best in _CERTAIN:
        return best
    if given:
        return given
    if best is None or (best in _LEGACY and not _is_clear(window, guesses)):
        raise _doubtful(name, window, offset)
    log.info("reading %s as %s", name, best)
    return best


def _guesses(sample: bytes, encodings: tuple[str, ...]) -> list[tuple[Any, float]]:
    """Encodings with their scores, the best first. That is None if none of them fits."""
    import chardet

    found = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=len(sample) + 1, include_encodings=encodings,
        compat_names=False, prefer_superset=False, no_match_encoding=None,
        empty_input_encoding=None,
    )  # fmt: skip
    return [(each["encoding"], each["confidence"]) for each in found]


def _passages(window: bytes) -> bytes:
    """The bytes beyond ASCII, with some context. chardet scores only a sample's start, so the
    longest passages come first. A line end keeps them from passing for a format's magic."""
    spans = (match.span() for match in _BEYOND_ASCII.finditer(window))
    passages = (window[max(start - _CONTEXT, 0) : end + _CONTEXT] for start, end in spans)
    return b"\n".join([b"", *sorted(passages, key=len, reverse=True)])


def _is_clear(window: bytes, guesses: list[tuple[Any, float]]) -> bool:
    """Whether the best score leads that of every other reading. The fewer characters there are to
    go by, or the worse even the best reading fits, the greater the lead must be."""
    (best, score), *others = guesses
    text = window.decode(best, "ignore")
    count = _beyond_ascii(text)
    if count < 2:  # as likely a stray byte in UTF-8
        return False
    lead = max(count**-0.5, _WEAK_LEAD if score < _WEAK_SCORE else 0)
    close = (each for each, other in others if other * (1 + lead) >= score and each not in _RARE)
    readings = (window.decode(each, "ignore") for each in close)
    return all(reading == text or _C1_CONTROL.search(reading) for reading in readings)


def _belies_the_guess(block: bytes, text: str, seen: bytes) -> bool:
    """Most legacy encodings take any bytes, so strict decoding would not notice that a block is
    largely UTF-8, is largely made of bytes that chardet has not `seen`, or reads as mojibake."""
    utf8 = block.decode("utf-8", "ignore")
    is_utf8 = _beyond_ascii(utf8) >= max(len(block) - len(utf8.encode()), 1)
    is_new = len(block.translate(None, seen)) > 16 + len(block.translate(None, _ASCII)) // 4
    return is_utf8 or is_new or bool(_MOJIBAKE.search(text))


def _beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _has_many_controls(data: bytes, encoding: str = "latin-1") -> bool:
    """Whether the start has a NUL and other controls, more than the few that a text may hold."""
    if b"\0" not in (head := data[:_HEAD]):
        return False
    return len(_CONTROL.findall(head.decode(encoding, "ignore"))) > len(head) // 100 + 1


def _doubtful(name: object, block: bytes, offset: int) -> Undecodable:
    try:
        block.decode("utf-8")
    except UnicodeDecodeError as error:
        return Undecodable(
            f"{name}: the byte at offset {offset + error.start} is not valid UTF-8, and the file "
            "is not clearly in one other encoding",
            "Correct that byte if it is a stray, or name the file's encoding with --encoding",
        )
    at = offset + len(block) - len(block.lstrip(_ASCII[1:]))
    return Undecodable(f"{name}: the encoding cannot be told from offset {at} on", _NAME_IT)


def _invalid(name: object, offset: int, encoding: str, given: str | None) -> Undecodable:
    cause = f"{name}: the byte at offset {offset} is not valid {encoding.removesuffix('-sig')}"
    if encoding == given:
        return Undecodable(cause, "Correct that byte, or give --encoding another name")
    if encoding in _CERTAIN:
        return Undecodable(
            f"{cause}, as the text before it is",
            "The file is damaged, cut off or in two encodings, which --encoding cannot mend. "
            "Correct or remove that byte",
        )
    return Undecodable(f"{cause}, which the text before it seemed to be", _NAME_IT)
