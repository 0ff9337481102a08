import json
import shutil
from pathlib import Path

import pytest

from ggufkit.container.model import open_model
from tests.helpers import (
    CALIBRATION,
    HELD_OUT,
    contents,
    flip,
    listing,
    patch,
    refusal,
    run,
    table_files,
)


def test_odd_padding_and_trailing_bytes_come_back(toy):
    first = open_model(toy).shards[0].tensors[0]
    patch(toy, first.end, b"odd")
    toy.write_bytes(toy.read_bytes() + b"a signature")
    run("repack", toy, "--set", "general.name=x", "-o", "out.gguf")
    run("restore", "out.gguf", "-o", "back")
    assert contents("back") == {"toy.gguf": toy.read_bytes()}


def test_a_check_proves_the_digest_and_writes_nothing(toy, paged):
    before = listing()
    assert "toy.gguf can be restored" in run("restore", paged, "--check").stdout
    assert listing() == before


def test_a_damaged_model_restores_nothing(paged):
    flip(table_files(paged).paths[1], 5000)
    assert "does not have the digest" in run("restore", paged, "-o", "back", code=2).stderr
    assert not any(Path("back").iterdir())
    assert "does not have the digest" in refusal("restore", paged, "--check")


def test_restoring_needs_the_manifest(paged):
    Path("out.manifest.json").unlink()
    assert "Put out.manifest.json beside" in refusal("restore", paged, "-o", "back")


def test_a_manifest_cannot_name_files_outside_its_folder(paged):
    manifest = json.loads(Path("out.manifest.json").read_text())
    manifest["source"][0]["name"] = manifest["recipe"][0]["name"] = "../escaped.gguf"
    Path("out.manifest.json").write_text(json.dumps(manifest))
    assert "bare names" in refusal("restore", paged, "-o", "back")


@pytest.mark.parametrize(
    "last",
    [
        ("split", "--ram-gib", 8),
        pytest.param(("repack", "--set", "a=b"), marks=pytest.mark.long),
        pytest.param(("merge",), marks=pytest.mark.long),
    ],
)
def test_a_chain_is_undone_from_its_last_output_alone(toy, last):
    orders = [("--corpus", text) for text in (HELD_OUT, CALIBRATION, HELD_OUT, CALIBRATION)]
    steps, folder, before = (
        [("repack", "--cluster-ngrams", *o) for o in orders] + [last],
        Path(),
        [],
    )
    for number, (command, *options) in enumerate(steps):
        before.append(contents(folder))
        Path(f"step{number}").mkdir()
        run(command, folder, *options, "-o", f"step{number}/m{number}.gguf")
        folder = Path(f"step{number}")
    for earlier in range(len(steps) - 1):
        shutil.rmtree(f"step{earlier}")
    for number, expected in enumerate(reversed(before)):
        run("restore", folder, "-o", folder := Path(f"back{number}"))
        assert contents(folder) == expected


def test_a_missing_undo_file_is_named(paged):
    run("repack", paged, "--cluster-ngrams", "--corpus", CALIBRATION, "-o", "again.gguf")
    Path("again.undo.ngram").unlink()
    assert "needs again.undo.ngram" in refusal("restore", "again.gguf", "-o", "back")
    assert "lacks an undo file" in run("merge", "again.gguf", "-o", "last.gguf").stderr
    run("restore", "last.gguf", "-o", "back")
