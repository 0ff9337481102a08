"""Writing one model never changes or deletes a file that another needs."""

import collections
import os
import shutil
from pathlib import Path

import pytest

import ggufkit
from ggufkit.container.model import open_model
from tests.helpers import (
    CALIBRATION,
    HELD_OUT,
    cluster,
    contents,
    listing,
    moe_model,
    refusal,
    run,
    table_files,
    toy_model,
)  # fmt: skip

TIGHT = ("--ram-gib", 0.0006, "--reserve-gib", 0, "--ctx", 16, "--layout", "hdd")
ANOTHER_ORDER = ("--corpus", CALIBRATION, "--force")


def is_intact(folder):
    """Tell whether the model in `folder` has every byte that its manifest lists."""
    checks = ggufkit.validate([folder]).verdicts[0].checks
    return [check.status for check in checks if check.name == "digests"] == ["passed"]


@pytest.fixture(autouse=True)
def folders(in_empty_folder):
    for name in ("a", "b", "nas"):
        Path(name).mkdir()


def test_deletions_are_listed_first_and_a_dry_run_makes_none(toy, paged):
    old, before = [path.name for path in table_files(paged).paths], listing()
    command = ("repack", toy, "--set", "a=b", "-o", paged, "--force")
    listed = run(*command, "--dry-run").stdout.partition("Would delete")[2]
    assert listed.split()[-2:] == old and listing() == before
    printed = run(*command).stdout
    assert printed.index(old[1]) < printed.index("Wrote")
    assert before.keys() - listing().keys() == set(old)


def test_a_copy_of_a_model_keeps_its_cold_files_when_the_other_copy_is_replaced(toy):
    command = ("split", toy, *TIGHT, "--cluster-ngrams", "--cold-dir", "nas")
    run(*command, "--corpus", HELD_OUT, "-o", "a/p.gguf")
    shutil.copytree("a", "b", symlinks=True, dirs_exist_ok=True)
    (cold,) = contents("nas")
    assert f"{cold}: a copy" in run(*command, *ANOTHER_ORDER, "-o", "b/p.gguf").stdout
    assert is_intact("a") and is_intact("b") and len(contents("nas")) == 2


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
def test_a_model_under_a_new_name_keeps_its_table_files(toy, paged, keep):
    keep(paged, "keep.gguf")
    cluster(toy, paged, *ANOTHER_ORDER)
    assert table_files("keep.gguf").id != table_files(paged).id
    run("verify", toy, "keep.gguf", paged)


@pytest.mark.parametrize("way", ["nas", "a"])
def test_a_table_file_that_another_model_uses_does_not_become_a_symlink(toy, way):
    for folder in (".", "a"):
        cluster(toy, f"{folder}/p.gguf")
    os.rename("p.gguf", "keep.gguf")
    if way == "nas":
        cluster_again = ("--cluster-ngrams", "--corpus", HELD_OUT, "--hot-gib", 0.0002)
        cluster_again += ("--public-corpus",)
        run(
            "split",
            toy,
            *cluster_again,
            "--ram-gib",
            8,
            "--cold-dir",
            "nas",
            "-o",
            "p.gguf",
            "--force",
        )
    else:
        run("merge", "a", "--link", "symlink", "-o", "p.gguf", "--force")
    new = min(Path().glob("p*.gguf"))
    assert table_files(new).id == table_files("keep.gguf").id and is_intact(new)
    shutil.rmtree(way)
    run("verify", toy, "keep.gguf")


def test_a_renamed_models_undo_file_is_not_replaced(paged):
    command = ("repack", paged, "--cluster-ngrams", "-o", "p.gguf", *ANOTHER_ORDER)
    run(*command)
    for ending in ("gguf", "manifest.json"):
        os.rename(f"p.{ending}", f"keep.{ending}")
    for ending in ("undo.ngram", "undo.json"):
        assert f"p.{ending} is needed by keep.gguf" in refusal(*command)
        os.rename(f"p.{ending}", f"keep.{ending}")
    run(*command)
    run("restore", "keep.gguf", "-o", "back")


def test_two_models_with_one_name_share_a_cold_folder():
    for seed, folder in enumerate("ab"):
        toy = toy_model(f"{folder}.gguf", 3000, seed=seed)
        run("split", toy, *TIGHT, "--cold-dir", "nas", "-o", f"{folder}/model.gguf")
    assert len(contents("nas")) == 2 and is_intact("a") and is_intact("b")


def test_the_source_of_a_symlinked_output_is_not_replaced_unless_that_is_given_up():
    def split(model):
        return "split", model, "--max-size", "2M", "-o", "s.gguf", "--force"

    run(*split(moe_model()))
    first, *_, last = sorted(Path().glob("s-*"))
    run("repack", first, "--set", "a=b", "--link", "symlink", "-o", "a/t.gguf")
    assert max(Path("a").glob("t-*")).resolve() == last.resolve()
    other = moe_model("other.gguf")
    other.write_bytes(other.read_bytes()[:-4] + bytes(4))
    assert "an output of --link symlink" in refusal(*split(other)) and is_intact("a")

    for marker in Path().glob(".*.ggufkit-lent"):
        marker.unlink()
    run(*split(other))
    run("repack", first, "--set", "a=b", "--link", "symlink", "-o", "b/t.gguf")
    assert "Missing: t-" in refusal("inspect", "a") and is_intact("b")


def test_a_users_own_symlink_follows_the_output(toy, paged):
    Path("latest.gguf").symlink_to(paged)
    cluster(toy, paged, *ANOTHER_ORDER)
    assert len(contents(".", "*.ngram")) == 2
    assert open_model(Path("latest.gguf")).metadata == open_model(paged).metadata


def test_restoring_over_a_model_leaves_no_manifest_that_is_not_its_own(toy, paged):
    run("repack", paged, "--set", "a=b", "-o", "a/toy.gguf")
    assert "toy.manifest.json" in run("restore", paged, "-o", "a", "--force").stdout
    assert contents("a") == {"toy.gguf": toy.read_bytes()}


def test_a_dry_run_with_too_little_disk_gives_the_plan_and_a_warning(toy, monkeypatch):
    usage = collections.namedtuple("usage", "free")(1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    result = run("repack", toy, "--set", "a=b", "--dry-run")
    assert "toy-repack.gguf" in result.stdout and "warning: " in result.stderr
    assert "has 1000 B free" in result.stderr
