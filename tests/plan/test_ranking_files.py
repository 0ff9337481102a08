import errno
import os
import shutil
from pathlib import Path

import pytest

from ggufkit import shell
from ggufkit.container import model
from tests.helpers import cluster, moe_model, native, patch, put, refusal, run, run_json, toy_model

MACHINE = ("--ram-gib", 8, "--vram-gib", 0, "--layout", "nvme")


@pytest.fixture
def third():
    """The folder rel has two intact models; return the path for a third."""
    Path("rel").mkdir()
    shutil.copy(moe_model("rel/b.gguf"), "rel/c.gguf")
    return Path("rel/a.gguf")


def lose_a_shard(path):
    run("split", moe_model(), "--max-size", "3MiB", "-o", path)
    max(path.parent.glob("a-*.gguf")).unlink()


def lose_a_table_file(path):
    cluster(toy_model("toy.gguf"), path)
    next(path.parent.glob("*.cold.ngram")).unlink()


ABSENCES = {
    "a shard": lose_a_shard,
    "a table file": lose_a_table_file,
    "a link's target": lambda path: path.symlink_to("nowhere"),
    "all but a pointer": lambda path: put(path, "version https://git-lfs.github.com/spec/v1"),
    "all bytes": lambda path: path.touch(),
    "the header's end": lambda path: os.truncate(moe_model(path), 99),
}


@pytest.mark.parametrize("absent", ABSENCES)
def test_a_folder_with_a_file_missing_is_ranked_only_by_the_command_that_is_offered(third, absent):
    ABSENCES[absent](third)
    cause, _, command = refusal("plan", "rel", *MACHINE).rpartition("run: ")
    assert "there is no ranking" in cause and native("rel/a") in cause
    assert len(run_json(*shell.split(command)[1:], *MACHINE)["ranking"]) == 2


def test_a_file_that_may_not_be_read_leaves_no_ranking(third, monkeypatch):
    read_header = model.read_header

    def deny(path, **more):  # Permissions do not bind root, who may be running this.
        if path == third:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return read_header(path, **more)

    moe_model(third)
    monkeypatch.setattr(model, "read_header", deny)
    assert native("rel/a.gguf cannot be read: Permission denied") in refusal(
        "plan", "rel", *MACHINE
    )


def test_a_mistyped_name_in_a_list_leaves_no_ranking(third):
    assert native("rel/a.gguf does not exist") in refusal("plan", third, "rel/b.gguf", *MACHINE)


def test_a_damaged_file_does_not_run_and_hides_no_other(third):
    patch(moe_model(third), 8, b"\xff" * 8)
    problems = [each["problem"] for each in run_json("plan", "rel", *MACHINE)["ranking"]]
    assert problems[:2] == [None, None] and "is damaged" in problems[2]


def test_json_has_paths_that_work_and_no_absolute_one(third):
    patch(moe_model(third), 8, b"\xff" * 8)
    plan = run_json("plan", Path("rel").absolute(), *MACHINE)
    assert plan["model"] == plan["launch"][2] == native("rel/b.gguf") and os.getcwd() not in str(
        plan
    )
