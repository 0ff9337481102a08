"""About 38 million tokens of prose, technical docs and code, with one document in 20 held out.

Needs `apt-get` and `micromamba`. Each domain becomes two JSON Lines files, whose records give a
document's `source` and `text`. A document is a file, except that prose files (books, and
collections of articles) are cut every 50,000 characters. One such file is left out altogether, to
stand for text from a source that the calibration never saw.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from oracles import CACHE, run

HOLD_OUT_ONE_IN = 20
_PROSE_DOCUMENT = 50_000
_UNSEEN = "rural.txt"
_GENERATED_CODE = 120_000  # characters; longer source files are mostly generated tables
_DEBIAN = ("linux-doc-6.1", "python3.11-doc", "perl-doc", "golang-1.19-src",
           "libpython3.11-stdlib", "libpython3.11-minimal")  # fmt: skip
_NLTK = ("gutenberg", "reuters", "movie_reviews", "state_union", "inaugural", "abc", "webtext",
         "europarl_raw/english")  # fmt: skip
_FILES = {  # domain: {source: pattern}
    "prose": {name: f"nltk/{name}/**/*" for name in _NLTK},
    "docs": {
        "linux-doc": "debian/usr/share/doc/linux-doc-6.1/html/_sources/**/*.txt",
        "python-doc": "debian/usr/share/doc/python3.11/html/_sources/**/*.txt",
        "perl-doc": "debian/usr/share/perl/**/*.pod",
    },
    "code": {
        "go": "debian/usr/share/go-1.19/src/**/*.go",
        "python": "debian/usr/lib/python3.11/**/*.py",
    },
}
DOMAINS = tuple(_FILES)
_ROOT = CACHE / "corpus"


def nltk() -> Path:
    folder = _ROOT / "nltk"
    if not folder.exists():
        prefix = _ROOT / "conda"
        run("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", "--no-deps",
            "nltk_data")  # fmt: skip
        for name in _NLTK:
            shutil.copytree(prefix / "lib" / "nltk_data" / "corpora" / name, folder / name)
        shutil.rmtree(prefix)
    return folder


def _debian() -> None:
    if not (_ROOT / "debian").exists():
        _ROOT.mkdir(parents=True, exist_ok=True)
        run("apt-get", "update")
        run("apt-get", "download", *_DEBIAN, cwd=_ROOT)
        for package in _ROOT.glob("*.deb"):
            run("dpkg", "-x", package, _ROOT / "debian")
            package.unlink()


def _documents(domain: str) -> Iterator[dict[str, str]]:
    for source, pattern in _FILES[domain].items():
        for path in sorted(_ROOT.glob(pattern)):
            if not path.is_file() or path.name in ("README", "cats.txt", "stopwords", _UNSEEN):
                continue
            text = path.read_bytes().decode(errors="ignore").replace("\r\n", "\n")
            if domain == "prose":
                for start in range(0, len(text), _PROSE_DOCUMENT):
                    yield {"source": source, "text": text[start : start + _PROSE_DOCUMENT]}
            elif text and not (domain == "code" and len(text) > _GENERATED_CODE):
                yield {"source": source, "text": text}


def unseen() -> Path:
    """Australian farming news."""
    return nltk() / "abc" / _UNSEEN


def split(domain: str) -> tuple[Path, Path]:
    """The calibration and held-out files of one domain."""
    calibration, held_out = _ROOT / f"{domain}.jsonl", _ROOT / f"{domain}-held-out.jsonl"
    if not held_out.exists():
        nltk() if domain == "prose" else _debian()
        lines = [json.dumps(document) + "\n" for document in _documents(domain)]
        held = range(HOLD_OUT_ONE_IN // 2, len(lines), HOLD_OUT_ONE_IN)
        calibration.write_text("".join(line for i, line in enumerate(lines) if i not in held))
        held_out.write_text("".join(lines[i] for i in held))
    return calibration, held_out


if __name__ == "__main__":
    for each in DOMAINS:
        print(*split(each))
