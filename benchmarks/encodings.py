"""How often a text in a legacy encoding is read right, refused or misread.

The texts are runs of messages from the system's gettext catalogues. The catalogues whose names
have an even CRC-32 served to choose the rules in `ggufkit.decoding`, so only the others are used.
"""

import contextlib
import gettext
import io
import random
import zlib
from collections import Counter
from pathlib import Path

from ggufkit.decoding import open_text
from ggufkit.errors import InputError

LANGUAGES = {
    "cp1252": "fr de es pt_BR it sv nl da fi ca", "iso8859-15": "fr", "cp1250": "pl cs hu hr ro",
    "iso8859-2": "pl cs", "cp1251": "ru uk bg", "koi8-r": "ru", "koi8-u": "uk", "cp866": "ru",
    "iso8859-5": "ru", "cp1253": "el", "iso8859-7": "el", "cp1254": "tr", "cp1255": "he",
    "cp1256": "ar", "cp1257": "lt et", "cp874": "th", "gb18030": "zh_CN", "big5": "zh_TW",
    "cp932": "ja", "euc-jp": "ja", "cp949": "ko",
}  # fmt: skip
RARE = {"cp850": "fr de es", "mac-roman": "fr de es", "cp852": "pl cs", "mac-cyrillic": "ru"}
COMMON = ("cp1252", "cp1251", "gb18030", "cp932")
SIZES, TEXTS = (200, 2_000, 20_000), 20


def messages(language):
    for path in sorted(Path("/usr/share/locale", language, "LC_MESSAGES").glob("*.mo")):
        if zlib.crc32(path.name.encode()) % 2 and not path.name.startswith("iso_"):
            with path.open("rb") as file, contextlib.suppress(OSError, ValueError, IndexError):
                catalogue = gettext.GNUTranslations(file)._catalog
                yield from (text for key, text in catalogue.items() if key and "\r" not in text)


def texts(languages, size):
    """Each is bytes that are not ASCII, with their encoding."""
    chance = random.Random(size)
    for encoding, names in languages.items():
        for language in names.split():
            lines = []
            for message in messages(language):
                with contextlib.suppress(UnicodeError):
                    lines.append(f"{message}\n".encode(encoding))
            for _ in range(TEXTS if lines else 0):
                data, at = b"", chance.randrange(len(lines))
                while len(data) < size:
                    data, at = data + lines[at % len(lines)], at + 1
                if not data.isascii():
                    yield data, encoding


def outcome(data, encoding):
    try:
        text = open_text(io.BytesIO(data), "text").read()
    except InputError:
        return "refused"
    return "right" if text == data.decode(encoding, "replace") else "misread"


def with_stray_byte(data, encoding):
    whole = data.decode(encoding).encode()
    return whole[:10] + bytes([128 + zlib.crc32(data) % 128]) + whole[10:], "utf-8"


def main():
    print("| Texts | Bytes | Right | Refused | Misread |\n|---|---|---|---|---|")
    for size in SIZES:
        listed = list(texts(LANGUAGES, size))
        for name, cases in {
            "UTF-8": [(data.decode(encoding).encode(), "utf-8") for data, encoding in listed],
            "UTF-8 with a stray byte": [with_stray_byte(*case) for case in listed],
            "Windows-1252 or -1251, GBK, Shift-JIS": [each for each in listed if each[1] in COMMON],
            "other Windows, ISO, KOI8 and EUC": [each for each in listed if each[1] not in COMMON],
            "DOS and Mac": texts(RARE, size),
        }.items():
            counts = Counter(outcome(*case) for case in cases)
            cells = " | ".join(str(counts[each]) for each in ("right", "refused", "misread"))
            print(f"| {name} | {size:,} | {cells} |")


if __name__ == "__main__":
    main()
