import re
from pathlib import Path

import pytest

from tests.helpers import parts_of, refusal, run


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
