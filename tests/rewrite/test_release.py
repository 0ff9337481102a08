import os
import shutil
from pathlib import Path

import pytest

import ggufkit
from ggufkit.container import atomic
from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import open_model
from tests.helpers import (
    cluster,
    dense_parts,
    flip,
    floats,
    imatrix_for,
    moe_model,
    native,
    parts_of,
    refusal,
    run,
    table_files,
    toy_model,
    with_changes,
    write_gguf,
)
from tests.rewrite.test_write import Killed, with_fault

EDITS = ("--set", "general.license=mit", "--unset", "general.url")
URL = {"general.url": text("https://example.org")}


def tree(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def keys_of(path):
    return open_model(Path(path)).metadata


def glob(*patterns):
    return [path for pattern in patterns for path in sorted(Path().glob(pattern))]


@pytest.fixture
def release():
    """Two files, a shard set in each of two subfolders, a projector and an imatrix."""
    Path("rel").mkdir()
    first = with_changes(dense_parts(), URL, path="rel/a.gguf")
    with_changes(dense_parts(blocks=2), path="rel/b.gguf")
    for folder, source in (("Q4", first), ("Q8", "rel/b.gguf")):
        Path("rel", folder).mkdir()
        run("split", source, "--max-size", "300K", "-o", f"rel/{folder}/m.gguf")
    write_gguf("rel/mmproj.gguf", {"general.architecture": text("clip"), **URL}, {"v": floats([1])})
    imatrix_for(first, "rel/imatrix.gguf")
    return glob("rel/*.gguf", "rel/*/*.gguf")


def test_each_model_keeps_its_name_and_is_what_a_run_of_its_own_writes(release):
    before = tree("rel")
    said = run("repack", *release, *EDITS, "-o", "out")
    assert native("rel/b.gguf has no general.url to unset") in said.stderr and tree("rel") == before
    assert {name for name in tree("out") if name.endswith(".gguf")} == {
        name for name in before if name.endswith(".gguf")
    }
    checks = [line.split()[3:] for line in said.stdout.splitlines() if line.startswith("Check")]
    assert len(checks) == 4
    for number, (_, source, output) in enumerate(checks):
        assert keys_of(output)["general.license"] == text("mit")
        assert "general.url" not in keys_of(output)
        run("verify", source, output, "--skip", "behaviour")
        run("restore", output, "-o", back := f"back{number}")
        assert all(data == Path(source).with_name(n).read_bytes() for n, data in tree(back).items())
    Path("alone").mkdir()
    run("repack", "rel/a.gguf", *EDITS, "-o", "alone/a.gguf")
    assert tree("alone").items() < tree("out").items()


@pytest.mark.parametrize("link", ["auto", "copy", "symlink"])
def test_later_shards_and_what_serves_the_models_come_along_by_link(release, link):
    said = run("repack", *release, *EDITS, "-o", "out", "--link", link).stdout
    later = [path for path in glob("rel/*/*.gguf") if "-00001-" not in path.name]
    assert later and "a multimodal projector, unedited" in said
    for source in (*later, Path("rel/mmproj.gguf"), Path("rel/imatrix.gguf")):
        output = Path("out", *source.parts[1:])
        line = next(line for line in said.splitlines() if f" {output} " in line)
        assert output.read_bytes() == source.read_bytes()
        assert (line.endswith("linked"), output.is_symlink()) == (link != "copy", link == "symlink")


def test_a_paged_model_brings_its_table_files_which_the_glob_may_name(toy):
    Path("rel").mkdir()
    cluster(toy, "rel/paged.gguf")
    shutil.copy(toy, "rel")
    Path("rel/README.md").write_text("A model")
    said = run("repack", *glob("rel/*"), "--set", "a=b", "-o", "out")
    assert said.stderr.count("leaving out") == 1 and "README.md" in said.stderr
    assert "paged, exact" in said.stdout and said.stdout.count("linked") == 2
    assert [path.parent.name for path in table_files("out/paged.gguf").paths] == ["out"] * 2
    run("verify", "rel/paged.gguf", "out/paged.gguf", "--skip", "behaviour")


def test_a_folder_stands_for_all_below_it_but_the_output(release):
    run("repack", *release, *EDITS, "-o", "out")
    Path("rel/Q4/up").symlink_to("..")
    for _ in range(2):
        run("repack", "rel", *EDITS, "-o", "rel/new/", "--force")
        assert tree("rel/new") == tree("out")


def test_a_glob_that_matches_one_model_still_fills_a_folder(release):
    run("repack", *glob("rel/Q4/*.gguf"), *EDITS, "-o", "out/")
    assert tree("out").keys() == {*tree("rel/Q4"), "m.undo.json"}


def test_projectors_are_edited_if_no_model_is_named(release):
    run("repack", "rel/mmproj.gguf", "rel/imatrix.gguf", *EDITS, "-o", "out")
    assert list(keys_of("out/mmproj.gguf")) == ["general.architecture", "general.license"]


def test_an_architectures_key_goes_to_its_models_with_the_type_that_it_has_there():
    key = "llama.rope.freq_base"
    with_changes(dense_parts(), {key: Value.of(Kind.F32, 9)}, path="has.gguf")
    with_changes(dense_parts(), path="lacks.gguf")
    with_changes(dense_parts("qwen2"), path="other.gguf")
    said = run("repack", *glob("*.gguf"), "--set", f"{key}=500", "-o", "out")
    values = [keys_of(path).get(key) for path in glob("out/*.gguf")]
    assert values == [Value.of(Kind.F32, 500)] * 2 + [None]
    assert said.stdout.count("lossy") == 2 and "other.gguf is a qwen2" in said.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (EDITS, "Give -o a folder"),
        ((*EDITS, "-o", "out.gguf"), "names a file"),
        ((*EDITS, "-o", "rel/a.gguf/b"), "is no folder"),
        ((*EDITS, "-o", "rel", "--force"), "is an input"),
        (("-o", "out"), "nothing to change"),
        ((*EDITS, "--type", "Q8_0", "-o", "out"), "--type is for one model at a time"),
        (("--unset", "general.ulr", "-o", "out"), "'general.ulr'. The nearest is general.url"),
        (("--unset", "llama.block_count", "-o", "out"), "would not load"),
        (("--set", f"a=@{os.devnull}", "-o", "out"), "must be a file"),
        (("rel/absent.gguf", *EDITS, "-o", "out"), "absent.gguf does not exist"),
    ],
)
def test_a_wrong_request_is_refused(release, options, words):
    before = tree(".")
    assert words in refusal("repack", *release, *options)
    assert tree(".") == before


def test_no_output_replaces_the_source_of_another(release):
    shutil.copy("rel/b.gguf", "rel/Q8/a.gguf")
    before = tree(".")
    words = ("rel/a.gguf", "rel/Q8/a.gguf", *EDITS, "-o", "rel/Q8", "--force")
    assert native("Q8/a.gguf is an input") in refusal("repack", *words) and tree(".") == before


def test_two_models_that_would_share_a_manifest_are_refused(release):
    shutil.copy("rel/a.gguf", "rel/Q4/m.gguf")
    assert "would both write" in refusal("repack", "rel", *EDITS, "-o", "out/")


def test_a_fault_in_the_last_model_keeps_the_first_from_being_written(release):
    flip(last := release[-1], last.stat().st_size - 40)
    assert "--trust-source" in run("repack", *release, *EDITS, "-o", "out", code=2).stderr
    assert tree("out") == {}
    last.unlink()
    assert "Missing" in refusal("repack", *release[:-1], *EDITS, "-o", "new")


def test_one_old_output_holds_all_back_until_force_replaces_it(release):
    run("repack", *glob("rel/Q8/*.gguf"), "--set", "a=b", "-o", "Q8/")
    Path("out").mkdir()
    Path("Q8").rename("out/Q8")
    before = tree("out")
    assert "--force" in refusal("repack", *release, *EDITS, "-o", "out")
    run("repack", *release, *EDITS, "-o", "out", "--force", "--dry-run")
    assert tree("out") == before
    source = tree("rel")
    run("repack", *release, *EDITS, "-o", "out", "--force")
    assert "a" not in keys_of(glob("out/Q8/*.gguf")[0]) and tree("rel") == source


def test_a_dry_run_lists_every_file_and_makes_no_folder(release):
    said = run("repack", *release, *EDITS, "-o", "out", "--dry-run").stdout
    assert all(f" {Path('out', *path.parts[1:])} " in said for path in release)
    assert not Path("out").exists()


def test_the_drive_must_have_room_for_all_that_is_not_linked(release, monkeypatch):
    plans = ggufkit.plan_release(release, "out", ggufkit.Options(set="a=b"))
    needed = sum(file.size for plan in plans for file in plan.files if not file.linked)
    room = shutil.disk_usage(".")._replace(free=needed - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: room)
    assert "Free some space" in refusal("repack", *release, "--set", "a=b", "-o", "out")


@pytest.mark.parametrize("fault", [Killed, pytest.param(KeyboardInterrupt, marks=pytest.mark.long)])
def test_after_a_fault_anywhere_a_rerun_completes_it_without_force(monkeypatch, fault):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(atomic, "CHECKPOINT_SECONDS", 10**6)
    Path("rel/sub").mkdir(parents=True)
    toy_model("rel/toy.gguf", 100)
    run("split", moe_model(widths=(8,)), "--max-size", "100K", "-o", "rel/sub/m.gguf")

    def write():
        ggufkit.write_release(ggufkit.plan_release("rel", "out", ggufkit.Options(set="a=b")))

    total, whole, rests = with_fault(monkeypatch, 10**6, fault, write), tree("out"), []
    for step in range(total):
        shutil.rmtree("out")
        if with_fault(monkeypatch, step, fault, write) is None:
            for main in glob("out/toy.gguf", "out/sub/*-00001-*.gguf"):
                assert parts_of(main)[1] == parts_of(Path("rel", *main.parts[1:]))[1]
            rests.append(with_fault(monkeypatch, 10**6, fault, write))
        assert tree("out") == whole, step
    assert rests[len(rests) // 2] < total
