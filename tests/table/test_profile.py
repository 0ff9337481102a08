import collections
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ggufkit.compression import zstd
from ggufkit.container.metadata import Kind, Value
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.table import counting
from ggufkit.table.geometry import binding_of, read_geometry
from ggufkit.table.hashing import Hasher
from ggufkit.table.profile import read_profile
from ggufkit.units import MIB
from tests.helpers import CALIBRATION, HELD_OUT, flip, parts_of, refusal, run, toy_model, write_gguf


def entries(path):
    return np.concatenate(list(read_profile(Path(path)).entries()))


def counts(path):
    return entries(path)[["hash", "first", "windows", "band"]].tolist()


def random_tokens(name, count, seed):
    """The first three ids are control tokens, whose runs would be taken for padding."""
    tokens = np.minimum(np.random.default_rng(seed).zipf(1.4, count) + 2, 2000).astype(np.int32)
    np.save(name, tokens)
    return tokens


def counted_plainly(model, tokens):
    windows, first = collections.defaultdict(set), {}
    for at, row in enumerate(Hasher(read_geometry(open_model(model)))(tokens).tolist()):
        for ngram in enumerate(row):
            windows[ngram].add(at // counting.WINDOW)
            first.setdefault(ngram, at)
    rows = [(hash, first[band, hash], len(used), band) for (band, hash), used in windows.items()]
    return sorted(rows, key=lambda row: (-row[2].bit_length(), row[1], row[3]))


@pytest.mark.parametrize("spill", [False, True])
def test_counts_and_order_are_exact_even_through_the_external_sort(toy, monkeypatch, spill):
    if spill:
        monkeypatch.setattr(counting, "BATCH_TOKENS", counting.WINDOW)
        monkeypatch.setattr(counting, "RUN_ENTRIES", 1000)
        monkeypatch.setattr(counting, "READ_ENTRIES", 100)
    tokens = random_tokens("a.npy", 20_000, 1)
    run("profile", toy, "--corpus", "a.npy", "-o", "p")
    assert counts("p") == counted_plainly(toy, tokens)


def test_memory_does_not_grow_with_a_text_that_repeats_itself(toy):
    geometry = read_geometry(model := open_model(toy))
    counter = counting.NgramCounter(binding_of(model, geometry), geometry, Path(), Job())
    batch = Hasher(geometry)(np.resize(np.arange(3, 50, dtype=np.int32), counting.BATCH_TOKENS))
    counter.add_hashes([batch])
    tracemalloc.start()
    counter.add_hashes([batch] * 10)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 4 * MIB


def test_profiles_from_many_machines_add_up_and_min_count_applies_last(toy):
    for name, seed in (("a", 1), ("b", 2)):
        random_tokens(f"{name}.npy", 3 * counting.WINDOW, seed)
        run("profile", toy, "--corpus", f"{name}.npy", "-o", name)
    run("profile", toy, "--merge", "a", "--merge", "b", "--min-count", 4, "-o", "merged")
    run("profile", toy, "--corpus", "a.npy", "--corpus", "b.npy", "--min-count", 4, "-o", "whole")
    assert counts("merged") == counts("whole")
    assert entries("merged")["windows"].min() == 4


def test_a_profile_serves_every_quant_of_its_model(toy):
    run("profile", toy, "--corpus", HELD_OUT, "-o", "p")
    other = toy_model("other.gguf", kind="F16")
    assert "paged model" in run("repack", other, "--cluster-ngrams", "--profile", "p").stdout


def test_a_profile_from_another_model_is_refused(toy):
    run("profile", toy_model("other.gguf", 1600), "--corpus", HELD_OUT, "-o", "p")
    assert "n-gram hash differs" in refusal("repack", toy, "--cluster-ngrams", "--profile", "p")
    assert "another model" in refusal("profile", toy, "--merge", "p", "-o", "q")
    metadata, tensors = parts_of("other.gguf")
    write_gguf(
        "third.gguf", metadata | {"tokenizer.ggml.merges": Value.array(Kind.STRING, [])}, tensors
    )
    assert "tokenizer differs" in refusal("profile", "third.gguf", "--merge", "p", "-o", "q")


@pytest.mark.parametrize("damage", ["flip", "cut", "cut checksum", "trailer", "foreign", "newer"])
def test_a_damaged_profile_is_refused(toy, damage):
    run("profile", toy, "--corpus", CALIBRATION, "-o", "p")
    data, path = Path("p").read_bytes(), Path("p")
    if damage == "flip":
        flip(path, len(data) // 3)
    elif damage == "newer":
        path.write_bytes(zstd.compress(b"GKPROFIL\x04" + bytes(7)))
    else:
        changed = {"cut": data[:-5], "cut checksum": data[:-2], "trailer": data + b"more data"}
        path.write_bytes(changed.get(damage, b"hello"))
    words = {"foreign": "not a profile", "newer": "Upgrade"}.get(damage, "damaged")
    assert words in refusal("repack", toy, "--cluster-ngrams", "--profile", "p")


def test_a_min_count_that_leaves_nothing_is_refused(toy):
    assert "--min-count" in refusal(
        "profile", toy, "--corpus", HELD_OUT, "--min-count", 99, "-o", "p"
    )
