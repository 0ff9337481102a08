"""`validate` finds what a release would give away, and each way out that it names works."""

import base64
import json
import re
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from ggufkit import shell
from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import open_model
from ggufkit.rewrite.recipe import describe_gguf
from ggufkit.table.profile import embedded_profile, encode_profile
from tests.helpers import (
    FIXTURE,
    FIXTURES,
    HELD_OUT,
    contents,
    dense_parts,
    imatrix_for,
    parts_of,
    patch,
    put,
    refusal,
    run,
    with_changes,
)

TOY = ("--ignore", "key.missing", "--ignore", "tensor.missing")  # A toy is only a table.
OLD_MANIFEST = FIXTURES / "v1" / "paged.manifest.json"


def verdicts(*words):
    return json.loads(run("validate", *words, "--json", *TOY, code=None).stdout)["models"]


def leaks(*words):
    """The message of each leak, by its id."""
    checks = (check for verdict in verdicts(*words) for check in verdict["checks"])
    found = (finding for check in checks for finding in check["findings"])
    return {f["id"]: f["message"] for f in found if f["id"].startswith("private.")}


def follow(message, *more, which=0):
    """Run a command that the message gives."""
    run(*shell.split(re.findall(r"`ggufkit (.*?)`", message)[which]), *more)


def download(model, folder="download"):
    Path(folder).mkdir()
    for name in verdicts(model)[0]["files"]:
        shutil.copy(name, folder)
    return Path(folder)


@pytest.mark.parametrize(
    "key, value",
    [
        ("general.name", "/home/ann/models/tuned"),
        ("general.source.url", "file:///Users/ann/model"),
        ("general.description", "Merged from ~/runs/7 and others"),
        ("general.description", "Trained on C:\\Users\\ann\\chats.json"),
        ("general.base_model.0.name", "D:/models/base"),
        ("general.dataset.0.name", "\\\\nas\\share\\set"),
        ("general.name", "/my models/tuned"),
        ("general.name", "../checkpoints/500"),
        ("general.tags", ["chat", "/data/sets/mine"]),
        ("quantize.imatrix.file", "clients/imatrix.dat"),
    ],
)
def test_a_local_path_in_a_key_fails_and_the_printed_command_cleans_it(key, value):
    stored = text(value) if isinstance(value, str) else Value.array(Kind.STRING, value)
    with_changes(dense_parts(), {key: stored}, path="my model.gguf")
    message = leaks("my model.gguf")["private.path"]
    assert key in message and "ann" not in message
    follow(message, "-o", "clean.gguf")
    run("validate", "clean.gguf")


@pytest.mark.parametrize(
    "key, value",
    [
        ("general.url", "https://example.org/org/model/tree/main"),
        ("general.base_model.0.name", "org/model"),
        ("general.description", "Use /think or /no_think, and/or 1/2/3, at /v1/chat/completions"),
        ("quantize.imatrix.file", "imatrix.gguf"),
        ("tokenizer.chat_template", "The drive at '/mnt/data/files' holds {{ messages }}"),
    ],
)
def test_an_address_a_name_and_a_models_own_text_are_no_local_paths(key, value):
    run("validate", with_changes(dense_parts(), {key: text(value)}))


def test_an_importance_matrix_keeps_the_key_that_llama_quantize_needs():
    datasets = {"imatrix.datasets": Value.array(Kind.STRING, ["/home/ann/chats.txt"])}
    with_changes(parts_of(imatrix_for(FIXTURE)), datasets, path="imatrix.gguf")
    follow(leaks("imatrix.gguf")["private.path"], "-o", "clean.gguf")
    assert open_model(Path("clean.gguf")).keys.texts("imatrix.datasets") == ["calibration"]
    assert b"ann" not in b"".join(contents(download("clean.gguf")).values())


def test_removed_values_stay_with_the_owner_who_can_still_restore_them():
    with_changes(dense_parts(), {"general.author": text("Ann")}, path="a.gguf")
    run("repack", "a.gguf", "--set", "general.author=Bob", "-o", "b.gguf")
    run("repack", "b.gguf", "--unset", "general.author", "-o", "c.gguf")
    run("split", "c.gguf", "--max-size", "1M", "-o", "d.gguf")
    assert "Keep to yourself: d." in run("validate", "d.gguf").stdout
    run("restore", download("d.gguf"), "-o", "theirs")
    run("validate", "theirs")
    assert "needs c.undo.json" in refusal("restore", "theirs", "-o", "further")
    for step, model in enumerate(["d.gguf", "back0", "back1"]):
        run("restore", model, "-o", f"back{step}")
    assert contents("back2") == contents(pattern="a.gguf")


def test_bytes_that_a_step_drops_are_not_published_either(toy):
    patch(toy, open_model(toy).shards[0].tensors[0].end, b"odd")
    run("merge", toy, "-o", "out.gguf")
    assert "needs out.undo.json" in refusal("restore", download("out.gguf"), "-o", "back")


def test_whoever_downloads_a_model_can_undo_its_clustering_and_splitting(toy):
    public = ("--cluster-ngrams", "--corpus", HELD_OUT, "--public-corpus")
    run("repack", toy, *public, "--set", "general.license=mit", "-o", "paged.gguf")
    run("split", "paged.gguf", "--ram-gib", 8, "--hot-gib", 0.0001, "-o", "split.gguf")
    run("merge", "split-00001-of-00002.gguf", "-o", "out.gguf")
    for step, model in enumerate([download("out.gguf"), "back0", "back1"]):
        run("restore", model, "-o", f"back{step}")
    assert contents("back2") == {"toy.gguf": toy.read_bytes()}


@pytest.mark.parametrize("content", ["{", '{"format": "ggufkit-undo", "version": 9, "recipe": []}'])
def test_an_undo_file_that_cannot_be_read_is_named(content):
    with_changes(dense_parts(), {"general.author": text("Ann")}, path="a.gguf")
    run("repack", "a.gguf", "--unset", "general.author", "-o", "b.gguf")
    put("b.undo.json", content)
    assert "b.undo.json is" in refusal("restore", "b.gguf", "-o", "back")


@pytest.fixture
def old_edit():
    """A key was unset, and the manifest keeps its value, as in version 1."""
    with_changes(dense_parts(), {"general.author": text("Ann")}, path="a.gguf")
    run("repack", "a.gguf", "--unset", "general.author", "-o", "old.gguf")
    manifest = json.loads(Path("old.manifest.json").read_text())
    recipe = describe_gguf(
        open_model(Path("a.gguf")).shards[0], open_model(Path("old.gguf")).metadata
    )
    manifest |= {"version": 1, "files": manifest["files"][:1], "recipe": [recipe]}
    put("old.manifest.json", json.dumps(manifest))
    Path("old.undo.json").unlink()
    return Path("old.gguf")


def test_an_old_manifest_with_a_removed_value_is_cleaned_and_still_restores(old_edit):
    run("restore", old_edit, "--check")
    follow(leaks(old_edit)["private.manifest"])
    assert "needs old.undo.json" in refusal("restore", download(old_edit), "-o", "theirs")
    run("restore", old_edit, "-o", "back")
    assert contents("back") == contents(pattern="a.gguf")


def test_a_later_step_takes_an_old_manifest_out_of_what_is_published(old_edit):
    run("repack", old_edit, "--set", "general.license=mit", "-o", "new.gguf")
    assert "needs new.undo.json" in refusal("restore", download("new.gguf"), "-o", "theirs")
    run("restore", "new.gguf", "-o", "back")
    assert contents("back") == contents(pattern="old.*")


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_an_earlier_releases_paged_model_fails_until_its_text_is_declared_or_replaced(release):
    Path("old").mkdir()
    for path in (FIXTURES / release).glob("paged*"):
        shutil.copy(path, "old")
    found = leaks("old")
    assert set(found) == {"private.order", "private.manifest"}
    follow(found["private.order"].replace("TEXT", str(HELD_OUT)), "-o", "ordered.gguf")
    follow(found["private.order"], "-o", "declared.gguf", which=1)
    for main in Path().glob("*-00001-*.gguf"):
        run("validate", main, *TOY)
    assert "held-out.txt" not in Path("declared.manifest.json").read_text()
    follow(found["private.manifest"], *TOY, "--ignore", "private.order")
    assert set(leaks("old")) == {"private.order"}
    run("restore", "old", "-o", "first")
    run("restore", "first", "--check")


def without_marks(model, path):
    """The model as an earlier release wrote it, with no word on whether its text is public."""
    profile = replace(embedded_profile(open_model(Path(model))), public=None)
    data = text(base64.b64encode(b"".join(encode_profile(profile))).decode())
    keys = {"ggufkit.ngram_profile.data": data, "ggufkit.private_order": None}
    return with_changes(parts_of(model), keys, path=path)


@pytest.mark.parametrize("way_out", [0, 1])
def test_an_embedded_profile_with_no_mark_is_removed_or_declared_public(toy, way_out):
    run("repack", toy, "--corpus", HELD_OUT, "--public-corpus", "-o", "new.gguf")
    message = leaks(without_marks("new.gguf", "old.gguf"))["private.profile"]
    follow(message, "-o", "clean.gguf", which=way_out)
    assert leaks("clean.gguf") == {}
    assert bool(embedded_profile(open_model(Path("clean.gguf")))) == bool(way_out)


def test_the_starter_profile_is_known_to_be_public_with_no_mark(toy):
    run("repack", toy, "--cluster-ngrams", "-o", "new.gguf")
    assert leaks(without_marks("new.gguf", "old.gguf")) == {}


def legacy_imatrix(path):
    name, dataset = b"blk.0.attn_q.weight", b"/home/ann/chats.txt"
    entry = struct.pack(f"<i{len(name)}sii4f", len(name), name, 1, 4, 1, 1, 1, 1)
    path.write_bytes(struct.pack("<i", 1) + entry + struct.pack("<ii", 1, len(dataset)) + dataset)


@pytest.mark.parametrize(
    "finding, name, make",
    [
        ("recording", "logs/seen", lambda p: shutil.copy(FIXTURES / "v1/fixture.recording", p)),
        ("recording", ".seen", lambda p: shutil.copy(FIXTURES / "v2/fixture.recording", p)),
        ("profile", "old", lambda p: shutil.copy(FIXTURES / "v1/fixture.profile", p)),
        ("profile", "new", lambda p: run("profile", FIXTURE, "--corpus", HELD_OUT, "-o", p)),
        ("path", "imatrix.dat", legacy_imatrix),
        ("manifest", "x.manifest.json", lambda p: shutil.copy(OLD_MANIFEST, p)),
        ("unfinished", ".x.manifest.json.ggufkit-journal", Path.touch),
    ],
)  # fmt: skip
def test_another_file_that_would_leak_fails_the_folder_that_it_lies_in(finding, name, make):
    Path("release/logs").mkdir(parents=True)
    with_changes(dense_parts(), path="release/m.gguf")
    put("release/README.md", "A model.")
    run("profile", FIXTURE, "--corpus", HELD_OUT, "--public-corpus", "-o", "release/public")
    run("validate", "release")
    make(path := Path("release", name))
    assert list(leaks("release")) == list(leaks(path)) == [f"private.{finding}"]
    run("validate", "release", code=1)


def test_a_folder_stands_for_every_subfolder_even_beside_a_model_of_its_own():
    for folder in ("v/Q8/deep", "v/.cache", "elsewhere"):
        Path(folder).mkdir(parents=True)
    sound = with_changes(dense_parts(), path="v/top.gguf").read_bytes()
    for name in ("v/Q8/m.gguf", "v/Q8/deep/M.GGUF", "v/.cache/m.gguf", "elsewhere/m.gguf"):
        Path(name).write_bytes(sound[:-100])
    Path("v/linked").symlink_to("../elsewhere")
    Path("v/Q8/loop").symlink_to("..")
    expected = {"top.gguf": True, "Q8/m.gguf": False, "Q8/deep/M.GGUF": False}
    expected["linked/m.gguf"] = False
    assert {each["model"]: each["passed"] for each in verdicts(Path("v").absolute())} == expected
    assert [each["model"] for each in verdicts("v")] == [f"v/{name}" for name in expected]


def test_a_cold_folder_inside_the_release_holds_no_models_of_its_own(model):
    Path("v/cold").mkdir(parents=True)
    tight = ("--ram-gib", 0.011, "--reserve-gib", 0, "--ctx", 16, "--layout", "hdd")
    run("split", model, *tight, "--cold-dir", "v/cold", "-o", "v/m.gguf")
    assert list(Path("v/cold").glob("*.gguf"))
    assert [each["passed"] for each in verdicts("v")] == [True]
