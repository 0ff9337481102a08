import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.header import read_header
from ggufkit.container.model import SHARD_ID, open_model, stem_of
from ggufkit.container.tensors import TABLE
from tests.helpers import (
    CALIBRATION,
    HELD_OUT,
    contents,
    flip,
    imatrix_for,
    moe_model,
    parts_of,
    refusal,
    run,
    tensor_bytes,
    toy_model,
    write_gguf,
)


def test_the_cap_includes_the_header_and_merging_gives_the_file_back(model):
    least = int(re.search(r"--max-size (\d+)$", refusal("split", model, "--max-size", "5M"))[1])
    assert "per_layer_token_embd" in refusal("split", model, "--max-size", least - 1)
    run("split", model, "--max-size", least)
    shards = sorted(Path().glob("model-split-*-of-*.gguf"))
    assert max(shard.stat().st_size for shard in shards) == least
    run("merge", shards[-1], "-o", "whole.gguf")
    assert Path("whole.gguf").read_bytes() == model.read_bytes()


def test_a_model_within_the_cap_stays_one_file(toy):
    run("split", toy, "--max-size", "1G")
    assert parts_of("toy-split.gguf") == parts_of(toy)


def test_table_files_are_held_to_the_cap_too(paged):
    assert "cold table file" in refusal("split", paged, "--max-size", "400K")


@pytest.mark.parametrize("link", ["auto", "copy", "symlink"])
def test_unchanged_files_are_linked_as_asked(toy, link):
    run("merge", toy, "--link", link)
    output = Path("toy-merge.gguf")
    assert output.read_bytes() == toy.read_bytes()
    assert output.is_symlink() == (link == "symlink")
    assert link != "copy" or not output.samefile(toy)
    original = toy.read_bytes()
    run("repack", toy, "--set", "a=b", "-o", output, "--force")
    assert toy.read_bytes() == original


def shards_of(stem):
    return sorted(Path().glob(f"{stem}-*-of-*.gguf"))


def mixed(first, others):
    """Put a copy of one set's first shard beside symlinks to another set's later shards."""
    Path("mixed").mkdir()
    shutil.copy(first[0], "mixed")
    for own, other in zip(first[1:], others[1:], strict=True):
        Path("mixed", own.name).symlink_to(other.absolute())
    return Path("mixed", first[0].name)


def test_a_set_whose_linked_shards_were_replaced_is_refused_by_every_command(model):
    run("split", model, "--max-size", "11M", "-o", "set.gguf")
    first = mixed(shards_of("set"), shards_of("set"))
    run("validate", first)
    flip(model, open_model(model).tensors[TABLE].offset + 1_000_001, 1)
    run("split", model, "--max-size", "11M", "-o", "set.gguf", "--force")
    assert "shard.foreign" in run("validate", "mixed", code=1).stdout
    assert "shard.foreign" in run("verify", model, first, code=1).stdout
    for command, *words in (
        ("inspect",),
        ("plan",),
        ("merge",),
        ("quantize", "Q8_0"),
        ("generate", "-p", "It"),
        ("exec", "--", "true"),
    ):
        assert "were not written together" in refusal(command, first, *words)


@pytest.mark.parametrize("differing", ["imatrix", "corpus", "donor"])
def test_sets_from_one_source_do_not_mix_if_their_tensors_differ(differing):
    toy = toy_model("toy.gguf")
    table = open_model(toy).tensors[TABLE]
    run("split", toy, "--max-size", table.nbytes + 300, "-o", "set.gguf")
    for number, stem in enumerate("ab"):
        words = ("repack", shards_of("set")[0])
        if differing == "imatrix":
            imatrix = imatrix_for(
                moe_model(), f"{stem}.imatrix", sums=np.random.default_rng(number).random
            )
            words = ("quantize", "moe.gguf", "Q4_K", "--imatrix", imatrix, "--max-size", "300K")
        elif differing == "corpus":
            words += ("--cluster-ngrams", "--corpus", (HELD_OUT, CALIBRATION)[number])
            words += ("--min-count", 1, "--hot-gib", 0.0002)
        else:
            flip(shutil.copy(toy, "donor.gguf"), table.offset + number)
            words += ("--table-from", "donor.gguf")
        run(*words, "-o", f"{stem}.gguf")
    assert "were not written together" in refusal("inspect", mixed(shards_of("a"), shards_of("b")))


def without_ids(shards, stale=False):
    """Rewrite shards as llama-gguf-split would. That may copy an id from the model it cuts."""
    for path in shards:
        header = read_header(path)
        keys = {key: value for key, value in header.metadata.items() if key != SHARD_ID}
        if stale and path == shards[0]:
            keys = {SHARD_ID: header.metadata[SHARD_ID]} | keys
        write_gguf(
            path, keys, {t.name: (t.type.name, t.shape, tensor_bytes(t)) for t in header.tensors}
        )
    Path(f"{stem_of(shards[0])}.manifest.json").unlink()


@pytest.mark.parametrize("made_by", ["ggufkit", "another tool", "another tool, from ggufkit's"])
def test_editing_keys_rewrites_only_the_first_shard_and_can_be_undone(made_by):
    run("split", moe_model(), "--max-size", "2M", "-o", "set.gguf")
    if made_by != "ggufkit":
        without_ids(shards_of("set"), stale="from" in made_by)
    run("repack", shards_of("set")[0], "--set", "general.name=new", "-o", "new.gguf")
    assert contents(".", "new-0000[2-9]*") and all(
        old.read_bytes() == new.read_bytes()
        for old, new in zip(shards_of("set")[1:], shards_of("new")[1:], strict=True)
    )
    run("inspect", mixed(shards_of("new"), shards_of("set")))
    run("restore", shards_of("new")[0], "-o", "back")
    assert contents("back") == contents(".", "set*")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_set_with_ids_does_not_mix_with_one_that_has_none(order):
    for stem in "ab":
        run("split", moe_model(), "--max-size", "2M", "-o", f"{stem}.gguf")
    assert [p.read_bytes() for p in shards_of("a")] == [p.read_bytes() for p in shards_of("b")]
    without_ids(shards_of("a"))
    assert "were not written together" in refusal("inspect", mixed(*map(shards_of, order)))


def test_a_shard_that_is_encoded_anew_is_bound_to_those_that_stay():
    run("split", moe_model(), "--max-size", "2M", "-o", "set.gguf")
    without_ids(shards_of("set"))
    run("repack", shards_of("set")[0], "--tensor-type", "blk.2.ffn_down=Q8_0", "-o", "new.gguf")
    same = [
        a.read_bytes() == b.read_bytes()
        for a, b in zip(*map(shards_of, ("set", "new")), strict=True)
    ]
    assert same == [False, *[True] * (len(same) - 2), False] and len(same) > 2
    run("inspect", shards_of("new")[0])
    assert "were not written together" in refusal("inspect", mixed(*map(shards_of, ("new", "set"))))


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_single_foreign_shard_is_named(number):
    source = moe_model()
    run("split", source, "--max-size", "1100K", "-o", "a.gguf")
    flip(source, open_model(source).tensors["token_embd.weight"].offset, 1)
    run("split", source, "--max-size", "1100K", "-o", "b.gguf")
    ours, theirs = shards_of("a"), shards_of("b")
    theirs[number].replace(ours[number])
    assert f"error: {ours[number]} and {ours[0]} were not" in refusal("inspect", ours[0])
