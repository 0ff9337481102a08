"""No step gives damaged input fresh digests."""

from pathlib import Path

import pytest

import ggufkit
from ggufkit import system
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from tests.helpers import CALIBRATION, cluster, contents, flip, patch, refusal, run, table_files

STEPS = {
    "a new order": ("repack", "--cluster-ngrams", "--corpus", CALIBRATION),
    "a new cut": ("repack", "--hot-gib", 0),
    "links": ("repack", "--set", "a=b"),
    "symlinks": ("repack", "--set", "a=b", "--link", "symlink"),
    "a merge": ("merge",),
    "a split": ("split", "--max-size", "1G"),
    "new types": ("repack", "--table-type", "F16"),
}


@pytest.mark.parametrize("listed_in", ["out.manifest.json", "out.gguf"])
@pytest.mark.parametrize("step", STEPS)
def test_zeroed_cold_pages_are_refused_by_every_step(paged, step, listed_in):
    cold = table_files(paged).paths[1]
    patch(cold, 8192, bytes(40_000))
    if listed_in == "out.gguf":
        Path("out.manifest.json").unlink()
    message = refusal(*STEPS[step], paged, "-o", "next.gguf")
    assert f"{cold} does not have the digest that {listed_in} gives" in message


def test_a_damaged_shard_is_refused_in_the_one_pass_that_reads_it(model, monkeypatch):
    run("split", model, "--max-size", "18M", "-o", "set.gguf")
    shards, real, sizes = sorted(Path().glob("set-*")), system.read_at, []
    flip(shards[-1], shards[-1].stat().st_size - 5000)
    monkeypatch.setattr(system, "read_at", lambda *a: sizes.append(real(*a)) or sizes[-1])
    assert "--trust-source" in refusal("merge", shards[0], "-o", "whole.gguf")
    assert sum(sizes) < 1.02 * model.stat().st_size


def test_a_source_of_another_size_is_refused_before_any_work(toy):
    run("repack", toy, "--set", "a=b", "-o", "out.gguf")
    patch("out.gguf", 1 << 30, b"more")
    assert "--trust-source" in refusal("repack", "out.gguf", "--set", "a=c", "--dry-run")


def test_a_second_name_does_not_hide_the_manifest(toy):
    run("repack", toy, "--set", "a=b", "-o", "out.gguf")
    Path("latest.gguf").symlink_to("out.gguf")
    run("merge", "latest.gguf")
    flip("out.gguf", open_model(Path("out.gguf")).tensors[TABLE].offset, 1)
    assert "out.manifest.json gives" in refusal("merge", "latest.gguf", "-o", "next.gguf")
    assert "manifest.digest" in run("validate", "latest.gguf", code=1).stdout


def test_a_damaged_donor_is_refused(toy):
    run("repack", toy, "--table-only", "-o", "table.gguf")
    flip("table.gguf", open_model(Path("table.gguf")).tensors[TABLE].end - 4, 1)
    assert "table.gguf does not have" in refusal("repack", toy, "--table-from", "table.gguf")


def test_a_source_that_was_changed_on_purpose_can_be_trusted(model):
    paged = cluster(model)
    old = table_files(paged)
    patch(old.paths[1], 8192, bytes(36))
    run("repack", paged, "--set", "a=b", "--trust-source", "-o", "next.gguf")
    assert ggufkit.validate(["next.gguf"]).passed and table_files("next.gguf").id != old.id
    assert ggufkit.inspect("next.gguf")["history"][-1]["options"]["trust_source"]
    run("restore", "next.gguf", "-o", "back")
    assert contents("back") == contents(".", "out.*")
