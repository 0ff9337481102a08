"""A secret in a corpus, a key and a path goes through random commands, and is never published."""

import base64
import contextlib
import random
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from ggufkit.cli.main import cli
from ggufkit.compression import ZSTD_MAGIC, zstd
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.presets import PRESETS
from ggufkit.table.geometry import read_geometry
from ggufkit.table.hashing import Hasher, rows_of
from ggufkit.table.model import is_paged
from ggufkit.table.reader import open_table
from ggufkit.text.tokenizer import Tokenizer
from tests.helpers import (
    CALIBRATION,
    FIXTURE,
    HELD_OUT,
    imatrix_for,
    parts_of,
    run,
    run_json,
    with_changes,
    write_gguf,
)

PHRASE = "zq Xj9 vvK qqz 7wJ kzx Qv4 jjw"  # No public text has its n-grams.
VALUE, PLACE = "value-0f-th3-key", "pl4ce-of-work"


class Eavesdropper:
    """A search for the secrets in every form in which ggufkit stores anything."""

    def __init__(self):
        model = open_model(FIXTURE)
        self.geometry = read_geometry(model)
        ids = Tokenizer(model).encode(f" {PHRASE}")
        self.hashes = Hasher(self.geometry)(ids)[3:]

    def layers(self, data):
        """Yield the bytes, and all that is compressed inside them, at any depth."""
        yield data
        packed = [data] if data.startswith(ZSTD_MAGIC) else []
        for word in re.findall(rb"KLUv/[\w+/]+=*", data):  # A zstd frame starts so in base64.
            packed.append(base64.b64decode(word + b"=="[: -len(word) % 4], validate=False))
        for frame in packed:
            with contextlib.suppress(zstd.ZstdError):
                yield from self.layers(zstd.ZstdDecompressor().decompress(frame))

    def in_bytes(self, data):
        found = set()
        for layer in self.layers(data):
            found |= {secret for secret in (PHRASE, VALUE, PLACE) if secret.encode() in layer}
            if any(each.tobytes() in layer for each in self.hashes[:3, -1]):
                found.add(PHRASE)
        return found

    def in_order(self, main):
        """A clustered table has the rows of each n-gram that it knows side by side."""
        if not is_paged(model := open_model(main)):
            return set()
        table = open_table(model, self.geometry)
        rows = rows_of(self.geometry, self.hashes).reshape(-1, self.geometry.heads)
        positions = table.index.positions(rows.ravel(), table.paging.tail_start)
        neighbours = np.diff(np.sort(positions.reshape(rows.shape))) == 1
        return {PHRASE} if neighbours.mean() > 0.25 else set()

    def in_files(self, paths):
        found = {secret for path in paths for secret in self.in_bytes(Path(path).read_bytes())}
        return found | self.in_order(Path(paths[0]))


@pytest.fixture
def home():
    """A folder whose name is a secret, with private files that are named after it."""
    home = Path(f"my {PLACE}").absolute()
    home.mkdir()
    lines = HELD_OUT.read_text().splitlines()
    (home / f"{PLACE}.txt").write_text("".join(f"{line} {PHRASE}\n" for line in lines))
    (home / f"{PLACE}-short.txt").write_text(f"{lines[0]} {PHRASE}")
    Path("public.txt").write_text(CALIBRATION.read_text()[:3000])
    shutil.copy(FIXTURE, home / "model.gguf")
    shutil.copy(PRESETS / "hdd.toml", home / f"{PLACE}.toml")
    keys = {
        "imatrix.datasets": Value.array(Kind.STRING, [str(home / f"{PLACE}.txt")]),
        "imatrix.chunk_count": u32(1),
        "imatrix.chunk_size": u32(512),
    }
    with_changes(parts_of(imatrix_for(FIXTURE)), keys, path=home / f"{PLACE}.imatrix")
    run("profile", FIXTURE, "--corpus", home / f"{PLACE}.txt", "-o", home / f"{PLACE}.profile")
    return home


def steps_in(home):
    own = {end: home / f"{PLACE}{end}" for end in (".txt", ".profile", ".imatrix", ".toml")}
    public = ("--corpus", "public.txt", "--public-corpus")
    return [
        ("repack", "--cluster-ngrams", "--corpus", own[".txt"]),
        ("repack", "--cluster-ngrams", "--profile", own[".profile"]),
        ("repack", "--cluster-ngrams", *public, "--profile", own[".profile"]),
        *[("repack", "--cluster-ngrams", *public, "--text", own[".txt"])] * 3,
        ("repack", "--corpus", own[".txt"]),
        ("repack", "--public-corpus"),
        *[("repack", "--set", "general.author=somebody")] * 2,
        ("repack", "--unset", "general.author"),
        ("repack", "--set", f"general.description=from {home}/notes.txt"),
        *[("repack", "--unset", "general.description")] * 3,
        ("split", "--max-size", "12M"),
        ("split", "--ram-gib", 8, "--layout", own[".toml"]),
        ("merge",),
        ("quantize", "Q8_0", "--imatrix", own[".imatrix"]),
        ("quantize", "Q4_0", "--calibrate", home / f"{PLACE}-short.txt"),
    ]


def test_the_search_finds_each_secret_where_it_is_known_to_lie(home):
    search = Eavesdropper()
    assert search.in_files([FIXTURE]) == set()
    corpus = ("--cluster-ngrams", "--corpus", home / f"{PLACE}.txt")
    run("repack", FIXTURE, *corpus, "-o", "private.gguf")
    assert search.in_bytes(Path("private.gguf").read_bytes()) == set()
    assert search.in_order(Path("private.gguf")) == {PHRASE}
    run("repack", FIXTURE, *corpus, "--public-corpus", "--set", f"a={VALUE}", "-o", "public.gguf")
    assert search.in_bytes(Path("public.gguf").read_bytes()) == {PHRASE, VALUE}
    run("repack", "public.gguf", "--unset", "a", "-o", "clean.gguf")
    assert VALUE in search.in_bytes(Path("clean.undo.json").read_bytes())


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_nothing_that_validate_lists_for_upload_holds_a_secret(home, seed):
    chance, search, seen = random.Random(seed), Eavesdropper(), Counter()
    metadata, tensors = parts_of(FIXTURE)
    source = write_gguf(home / "model.gguf", metadata | {"general.author": text(VALUE)}, tensors)
    steps = steps_in(home)
    for number, (command, *options) in enumerate(chance.sample(steps, len(steps))):
        (folder := home / f"step{number}").mkdir()
        words = [command, source, *options, "-o", folder / "m.gguf"]
        result = CliRunner().invoke(cli, list(map(str, words)))
        assert result.exit_code in (0, 2) and "a bug" not in result.stderr, result.output
        if result.exit_code:
            continue
        source = min(folder.glob("*.gguf"))
        printed = CliRunner().invoke(cli, ["validate", str(folder)])
        listed = [line.strip() for line in printed.stdout.partition("these:\n")[2].splitlines()]
        report = run_json("validate", folder, "--junit", "report.xml", code=printed.exit_code)
        assert [str(folder / name) for name in report["models"][0]["files"]] == listed, words
        assert PLACE not in f"{report}{Path('report.xml').read_text()}", words
        seen["published" if listed else "held back"] += 1
        if listed:
            still_set = open_model(source).keys.text("general.author", "") == VALUE
            assert search.in_files(listed) == ({VALUE} if still_set else set()), words
            seen["published after the key was removed"] += not still_set
    assert len(+seen) == 3, seen


def test_a_removed_key_and_a_replaced_private_order_are_not_listed_for_upload(home):
    private = ("--cluster-ngrams", "--corpus", home / f"{PLACE}.txt", "--set", f"a={VALUE}")
    run("repack", home / "model.gguf", *private, "-o", "private.gguf")
    public = ("--cluster-ngrams", "--corpus", "public.txt", "--public-corpus", "--unset", "a")
    run("repack", "private.gguf", *public, "-o", "out.gguf")
    listed = run_json("validate", "out.gguf")["models"][0]["files"]
    assert listed and Eavesdropper().in_files(listed) == set()


def test_no_report_card_or_json_holds_a_local_path_or_the_name_of_a_private_file(home):
    (folder := home / "release").mkdir()
    original, output, corpus = home / "model.gguf", folder / "m.gguf", home / f"{PLACE}.txt"
    run("repack", original, "--cluster-ngrams", "--corpus", corpus, "--text", corpus, "-o", output)
    (broken := home / "cut.gguf").write_bytes(FIXTURE.read_bytes()[:100_000])
    verify = ("verify", original, output, broken, "--text", corpus, "--tokens", 64)
    documents = [
        run(*verify, "--json", "--junit", "verify.xml", code=1).stdout,
        run(*verify, "--markdown", code=1).stdout,
        run("validate", output, broken, "--json", code=1).stdout,
        run("inspect", output, "--json").stdout,
        *([] if sys.platform == "win32" else [run("pin", output, "--status", "--json").stdout]),
        run("bench", original, "--text", corpus, "--tokens", 16, "--json").stdout,
    ]
    (home / "verify.json").write_text(documents[0])
    own = ("--layout", home / f"{PLACE}.toml", "--profile", home / f"{PLACE}.profile")
    run("report", output, "--verified", home / "verify.json", *own, "-o", home / "one.html")
    run("report", original, output, "--ram-gib", 8, *own, "-o", home / "ladder.html")
    files = [Path("verify.xml"), folder / "m.manifest.json", *home.glob("*.html")]
    for document in (*documents, *(path.read_text() for path in files)):
        assert "m.gguf" in document or "model.gguf" in document
        assert PLACE not in document and home.parent.name not in document


def test_the_commands_of_a_plan_in_json_lead_from_the_current_folder(model):
    printed = run("plan", model.absolute(), "--ram-gib", 8, "--layout", "hdd", "--json").stdout
    assert '"model.gguf"' in printed and Path.cwd().name not in printed
