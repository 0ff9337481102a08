"""Bytes to text. chardet names the encoding, and decoding is then strict.

The encodings in question all agree on ASCII, so a stream is passed on until its first other byte,
and chardet is shown the bytes from there. Its answer is never replaced by another. Where the
answer is doubtful, the file is refused.
"""

import codecs
import functools
import io
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ggufkit.errors import InputError, UsageError

_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # valid UTF-8, or a byte-order mark
_UNMARKED = ("utf-16-le", "utf-16-be")
_RARE = ("cp850", "cp852", "mac-roman", "mac-cyrillic")  # which count only where they come first
_LEGACY = (
    *_RARE,
    *(f"cp{page}" for page in (866, 874, 932, 949, *range(1250, 1259))),
    *(f"iso8859-{part}" for part in (2, 5, 7, 15)),
    *("koi8-r", "koi8-u", "gb18030", "big5hkscs", "euc_jis_2004"),
)
_BINARY_MAGICS = (b"%PDF", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\xfd7zXZ", b"BZh9")
_CONTROL = re.compile("[\0-\x08\x0e-\x1a]")
_HEAD, _BLOCK = 1 << 16, 1 << 18
_CONTEXT = 32  # bytes of ASCII on each side of other bytes, which show chardet the language
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+(?:[\0-\x7f]{1,%d}+[\x80-\xff]+)*+" % (2 * _CONTEXT))
_LEAD = 0.5  # that the best reading needs over another, where they differ in one character
_LEAST_ALPHABET = 6  # different letters, for a text to be taken for Cyrillic, Greek or the like
_MOST_ODD = 0.05  # of the characters beyond ASCII
# In the letters of `_kind_of`: a character that no text has, a capital inside a word, two alphabets
# in one word, five accented letters in a row, and a symbol inside a word.
_ODD = re.compile(
    r"!|(?<=[alx])[LX]|(?<=[aAlL])[xX]|(?<=[xX])[aAlL]|(?<=[lL]{4})[lL]|(?<=\w)\$+(?=\w)"
)
# UTF-8's accents and quotation marks, as Windows-1252 reads them.
_MISREAD_UTF8 = re.compile("\xc3[\xa0-\xbf]|\xe2\u20ac")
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
            f"--encoding {name!r} is no text encoding. Use a name such as cp1252, cp1251, gbk, "
            "big5, shift_jis or utf-16-le"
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
        raise InputError(f"{path} is a binary file. Name a text file")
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
    decoder, seen = codecs.getincrementaldecoder(encoding)(), 0
    for block in itertools.chain([window], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            # Its bytes end with the block, but may start with some that the decoder held back.
            at = offset + len(block) - len(error.object) + error.start
            raise _invalid(name, at, encoding, given) from None
        except UnicodeError:  # `utf-16` needs a byte-order mark
            raise _invalid(name, offset, encoding, given) from None
        if guessed:
            seen += (count := _beyond_ascii(text))
            if _holds_utf8(block, text) or _oddities(text) > _MOST_ODD * min(seen, count + 100):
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
    if offset == 0 and _has_many_controls(window):
        guesses = _guesses(window, _CERTAIN + _UNMARKED)
    else:
        guesses = _guesses(_passages(window), _CERTAIN + _LEGACY)
    best = guesses[0][0]
    if best in _CERTAIN:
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
    )  # fmt: skip
    return [(each["encoding"], each["confidence"]) for each in found]


def _passages(window: bytes) -> bytes:
    """The bytes beyond ASCII, with some context. Long stretches of ASCII would drown them out."""
    spans = (match.span() for match in _BEYOND_ASCII.finditer(window))
    passages = b"\n".join(window[max(start - _CONTEXT, 0) : end + _CONTEXT] for start, end in spans)
    # Words at the very start could pass for the signature of a binary format.
    return b"\n" + passages if passages[:1].isascii() else passages


def _is_clear(window: bytes, guesses: list[tuple[Any, float]]) -> bool:
    """Whether the best guess is well ahead of each that gives other, equally plausible text."""
    (best, score), *others = guesses
    text = window.decode(best, "ignore")
    if (count := _beyond_ascii(text)) < 2:  # as likely a stray byte in UTF-8
        return False
    if 0 < sum(_kind_of(each) in "xX" for each in set(text)) < _LEAST_ALPHABET:
        return False
    for encoding, other_score in others:
        if encoding not in _RARE and other_score * (1 + _LEAD / count**0.5) >= score:
            other = window.decode(encoding, "ignore")
            if other != text and _oddities(other) <= _oddities(text):
                return False
    return True


def _holds_utf8(block: bytes, text: str) -> bool:
    """Whether `text`, a legacy reading of `block`, garbles what is really UTF-8."""
    valid = block.decode("utf-8", "ignore")
    invalid_bytes = len(block) - len(valid.encode())
    return _beyond_ascii(valid) >= max(invalid_bytes, 1) or bool(_MISREAD_UTF8.search(text))


def _beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _oddities(text: str) -> int:
    """The number of places that look like no word of any language."""
    return len(_ODD.findall(text.translate({ord(each): _kind_of(each) for each in set(text)})))


@functools.cache
def _kind_of(character: str) -> str:
    """`a` is an ASCII letter, `l` another Latin one and `x` one of another alphabet; capitals stand
    for capitals. `$` is a symbol, `!` is no character of text, and a space is anything else."""
    category = unicodedata.category(character)
    if character.isascii():
        return {"Ll": "a", "Lu": "A"}.get(category, " ")
    if category in ("Cc", "Cn", "Co") or character == "\xa4":
        return "!"
    if unicodedata.east_asian_width(character) in ("W", "F", "H") or character in "ªºµ·…\xb4":
        return " "
    if category[0] == "L":
        kind = "l" if unicodedata.name(character, "").startswith("LATIN") else "x"
        return kind.upper() if category == "Lu" else kind
    return " " if category in ("Pi", "Pf", "Pd", "Zs", "Cf", "Mn") else "$"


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
    at = offset + len(block) - len(block.lstrip(bytes(range(1, 128))))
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
