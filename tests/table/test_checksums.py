"""Page checksums, and tables from before them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.by_the_document import rows_by_the_document
from tests.helpers import (
    FIXTURE,
    FIXTURES,
    HELD_OUT,
    cluster,
    contents,
    flip,
    patch,
    refusal,
    run,
    run_json,
    table_files,
)

OLD = "old/paged-00001-of-00002.gguf"


@pytest.fixture
def old():
    shutil.copytree(FIXTURES / "v1", "old")
    return table_files(OLD)


def test_validate_names_every_damaged_page_in_both_files(paged):
    hot, cold = (header.tensors[-1] for header in table_files(paged).headers)
    flip(hot.path, hot.offset + 2 * 4096, 1)
    flip(cold.path, cold.offset + 4095, 1)
    patch(cold.path, cold.offset + 7 * 4096, bytes(3 * 4096))
    said = run("validate", paged, code=1).stdout
    assert f"in {hot.path}, page 2 fails its checksum" in said
    assert f"in {cold.path}, 4 pages fail their checksums: 0; 7 to 9." in said


def test_verify_names_a_page_whose_rows_are_all_right(toy, paged):
    cold = table_files(paged).headers[1].tensors[-1]
    flip(cold.path, cold.end - 1)
    said = run("verify", toy, paged, "--skip", "behaviour", code=1).stdout
    assert f"page {cold.shape[1] - 1:,} fails its checksum" in said and "differs" not in said


def test_damage_to_the_list_is_not_blamed_on_a_page(paged):
    listed = table_files(paged).headers[0].tensors[3]
    flip(listed.path, listed.offset)
    said = run("validate", paged, code=1).stdout
    assert "damaged list of page checksums" in said and "paged.page" not in said


def test_the_runner_stops_at_a_damaged_page():
    cold = table_files(cluster(FIXTURE, "out.gguf", "--hot-gib", 0)).headers[1].tensors[-1]
    patch(cold.path, cold.offset, bytes(cold.nbytes))
    assert f"of {cold.path} fails its checksum" in refusal("generate", "out.gguf", "-p", "It was")


def test_an_upgrade_copies_the_pages_and_can_be_undone(old):
    assert "repack --upgrade" in run("inspect", OLD).stdout
    assert "is exact" in run("repack", OLD, "--upgrade", "-o", "new.gguf").output
    new = table_files(trunk := run_json("inspect", ".")["model"])
    assert (old.paging.version, new.paging.version) == (1, 2)
    assert new.paging.hot_rows == old.paging.hot_rows
    assert np.array_equal(rows_by_the_document(trunk), rows_by_the_document(OLD))
    run("verify", OLD, trunk, "--skip", "behaviour")
    run("restore", trunk, "-o", "back")
    assert contents("back") == contents("old", "paged*")


def test_a_damaged_old_table_gets_no_checksums(old):
    flip(old.paths[1], 9000)
    assert "does not have the digest" in refusal("repack", OLD, "--upgrade", "-o", "new.gguf")


def test_an_old_table_stays_as_it_is_until_a_step_rewrites_it(old):
    for folder, options, version in (("a", ("--set", "a=b", "--text", HELD_OUT), 1),
                                     ("b", ("--hot-gib", 1), 2)):  # fmt: skip
        Path(folder).mkdir()
        run("repack", OLD, *options, "-o", f"{folder}/out.gguf")
        assert run_json("inspect", folder)["table"]["paging"]["version"] == version


def test_only_an_old_paged_table_can_be_upgraded(toy, paged):
    assert "is paged" in refusal("repack", toy, "--upgrade")
    assert "already" in run("repack", paged, "--upgrade", "-o", "again.gguf").stderr
    assert table_files("again.gguf").id == table_files(paged).id
