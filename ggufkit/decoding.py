"""Turn the bytes of a user's file into text. chardet names the encoding, and decoding is strict.

The usual encodings all agree on ASCII, so a stream is passed on until its first other byte, and
chardet is shown the bytes from there. Its answer is never replaced by another. Where the answer is
doubtful, the file is refused.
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
_UTF16_WITHOUT_BOM = ("utf-16-le", "utf-16-be")
_RARE = ("cp850", "cp852", "mac-roman", "mac-cyrillic")  # as runners-up, these are ignored
_LEGACY = (
    *(f"cp{page}" for page in (866, 874, 932, 949, *range(1250, 1259))),
    *(f"iso8859-{part}" for part in (2, 5, 7, 15)),
    *("koi8-r", "koi8-u", "gb18030", "big5hkscs", "euc_jis_2004", *_RARE),
)
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_BINARY_MAGICS = (b"%PDF", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\xfd7zXZ", b"BZh9")
_HEAD, _BLOCK = 1 << 16, 1 << 18
_CONTEXT = 32  # bytes of ASCII on each side of other bytes, which show chardet the language
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+(?:[\0-\x7f]{1,%d}+[\x80-\xff]+)*+" % (2 * _CONTEXT))
_ASCII = bytes(range(128))
_WEAK_SCORE, _WEAK_LEAD = 0.1, 0.3
# UTF-8's accents and quotes read as Windows-1252, another alphabet read so, or one letter repeated.
_MOJIBAKE = re.compile(r"\xc3[\xa0-\xbf]|\xe2\u20ac|[\xc0-\xff]{6}|([^\W\0-\x7f])\1{99}")
_NAME_IT = "Name its encoding with --encoding, or save it as UTF-8"
log = logging.getLogger(__name__)


def require_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name).read()
    except (LookupError, ValueError):
        remedy = "Use a name such as cp1252, cp1251, gbk, big5, shift_jis or utf-16-le"
        raise UsageError(f"--encoding {name!r} is no text encoding", remedy) from None


def is_text(head: bytes, encoding: str | None = None) -> bool:
    """Return whether a file that starts with `head` is text, and not binary data."""
    if head.startswith(_BINARY_MAGICS):
        return False
    if not _has_many_controls(head, encoding or "latin-1"):
        return True
    found = _detect(head, ("utf-16", "utf-32", *_UTF16_WITHOUT_BOM))[0][0]
    if found in _UTF16_WITHOUT_BOM:
        # An array of 16-bit numbers passes for UTF-16, but one byte order is full of controls.
        return not any(_has_many_controls(head, each) for each in _UTF16_WITHOUT_BOM)
    return found is not None


def open_text(stream: IO[bytes], name: object, encoding: str | None = None) -> IO[str]:
    """Return the stream as text with universal newlines. Reading that may raise InputError.

    `encoding` applies only if the stream is not UTF-8 and has no byte-order mark.
    """
    utf8 = _Utf8Reader(_decode(stream, name, encoding))
    return io.TextIOWrapper(io.BufferedReader(utf8, _HEAD), "utf-8")


def peek_text(text: Any) -> str:
    """Return the start of a stream from `open_text`, without consuming it."""
    return codecs.utf_8_decode(text.buffer.peek())[0]


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return all of a small file, with its line ends as they are."""
    data = path.read_bytes()
    if not is_text(data, encoding):
        raise InputError(f"{path} is a binary file", "Name a text file")
    return "".join(_decode(io.BytesIO(data), path, encoding))


class _Utf8Reader(io.RawIOBase):
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._ready = filter(None, pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._ready.readinto(buffer):
            return size
        self._ready = io.BytesIO(next(self._pieces, "").encode())
        return self._ready.readinto(buffer)


def _decode(stream: IO[bytes], name: object, given: str | None) -> Iterator[str]:
    blocks, offset = iter(lambda: stream.read(_BLOCK), b""), 0
    while (window := next(blocks, b"")) and _is_ascii(window, offset, given):
        yield window.decode("ascii")
        offset += len(window)
    if not window:
        return
    window += next(blocks, b"")  # in case its first byte beyond ASCII came last
    encoding = _choose_encoding(window, offset, name, given)
    guessed = encoding in _LEGACY and not given
    decoder, seen = codecs.getincrementaldecoder(encoding)(), bytes({*window, *_ASCII})
    for block in itertools.chain([window], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:  # a bare one means that `utf-16` found no byte-order mark
            if isinstance(error, UnicodeDecodeError):
                # Its bytes end with the block, but may start with some that the decoder held back.
                offset += len(block) - len(error.object) + error.start
            raise _invalid_byte(name, offset, encoding, given) from None
        if guessed and _contradicts_guess(block, text, seen):
            raise _unclear_encoding(name, block, offset)
        yield text
        offset += len(block)


def _is_ascii(block: bytes, offset: int, given: str | None) -> bool:
    """Return whether a block is ASCII, and not UTF-16 or ISO-2022 with no byte above 127."""
    if not block.isascii():
        return False
    if given and (b"\0" in block or b"\x1b" in block):
        return block.decode(given, "ignore") == block.decode("ascii")
    return offset > 0 or not _has_many_controls(block)


def _choose_encoding(window: bytes, offset: int, name: object, given: str | None) -> str:
    if offset == 0 and (window.startswith(_BOMS) or _has_many_controls(window)):
        guesses = _detect(window, _CERTAIN + _UTF16_WITHOUT_BOM)
    else:
        # chardet scores only a sample's start, so the longest passages beyond ASCII come first.
        # A line end before them keeps them from passing for a binary format's magic number.
        spans = (match.span() for match in _BEYOND_ASCII.finditer(window))
        passages = (window[max(start - _CONTEXT, 0) : end + _CONTEXT] for start, end in spans)
        sample = b"\n".join([b"", *sorted(passages, key=len, reverse=True)])
        guesses = _detect(sample, _CERTAIN + _LEGACY)
    best: str = guesses[0][0]
    if best in _CERTAIN:
        return best
    if given:
        return given
    if not best or (best in _LEGACY and not _has_clear_lead(window, guesses)):
        raise _unclear_encoding(name, window, offset)
    log.info("reading %s as %s", name, best)
    return best


def _detect(sample: bytes, encodings: tuple[str, ...]) -> list[tuple[Any, float]]:
    """Return encodings with chardet's scores, the best first. That one is None if none fits."""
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


def _has_clear_lead(window: bytes, guesses: list[tuple[Any, float]]) -> bool:
    """Return whether the best guess scores well above every guess that gives another text.

    The fewer characters there are to go by, or the worse the best score, the greater the lead must
    be. A guess that gives C1 control characters is no rival.
    """
    (best, best_score), *others = guesses
    text = window.decode(best, "ignore")
    if (count := _count_beyond_ascii(text)) < 2:  # as likely a stray byte in UTF-8
        return False
    lead = max(count**-0.5, _WEAK_LEAD if best_score < _WEAK_SCORE else 0)
    rivals = (encoding for encoding, score in others if score * (1 + lead) >= best_score)
    texts = (window.decode(rival, "ignore") for rival in rivals if rival not in _RARE)
    return all(other == text or re.search("[\x80-\x9f]", other) for other in texts)


def _contradicts_guess(block: bytes, text: str, seen: bytes) -> bool:
    """Return whether a block is largely UTF-8, largely bytes not `seen` by chardet, or mojibake.

    Most legacy encodings accept any bytes, so strict decoding would notice none of this.
    """
    utf8 = block.decode("utf-8", "ignore")
    is_utf8 = _count_beyond_ascii(utf8) >= max(len(block) - len(utf8.encode()), 1)
    is_new = len(block.translate(None, seen)) > 16 + len(block.translate(None, _ASCII)) // 4
    return is_utf8 or is_new or bool(_MOJIBAKE.search(text))


def _count_beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _has_many_controls(data: bytes, encoding: str = "latin-1") -> bool:
    """Return whether the start has a NUL, and more control characters than a text may hold."""
    if b"\0" not in (head := data[:_HEAD]):
        return False
    controls = re.findall("[\0-\x08\x0e-\x1a]", head.decode(encoding, "ignore"))
    return len(controls) > len(head) // 100 + 1


def _unclear_encoding(name: object, block: bytes, offset: int) -> InputError:
    try:
        block.decode("utf-8")
    except UnicodeDecodeError as error:
        return InputError(
            f"{name}: the byte at offset {offset + error.start} is not valid UTF-8, and the file "
            "is not clearly in one other encoding",
            "Correct that byte if it is a stray, or name the file's encoding with --encoding",
        )
    at = offset + len(block) - len(block.lstrip(_ASCII[1:]))
    return InputError(f"{name}: the encoding cannot be told from offset {at} on", _NAME_IT)


def _invalid_byte(name: object, offset: int, encoding: str, given: str | None) -> InputError:
    cause = f"{name}: the byte at offset {offset} is not valid {encoding.removesuffix('-sig')}"
    if encoding == given:
        return InputError(cause, "Correct that byte, or give --encoding another name")
    if encoding in _CERTAIN:
        return InputError(
            f"{cause}, as the text before it is",
            "The file is damaged, cut off or in two encodings, which --encoding cannot mend. "
            "Correct or remove that byte",
        )
    return InputError(f"{cause}, which the text before it seemed to be", _NAME_IT)
