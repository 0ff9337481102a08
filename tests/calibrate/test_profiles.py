import gzip
import struct
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufkit import UsageError, make_profile
from ggufkit.container.model import open_model
from ggufkit.experts.hit_rates import missed_by_lru
from ggufkit.experts.usage import embedded_usage
from ggufkit.table.profile import read_profile
from tests.helpers import (
    CALIBRATION,
    HELD_OUT,
    cluster,
    csv_trace,
    imatrix_for,
    moe_model,
    refusal,
    run,
    run_json,
    skewed_picks,
    toy_model,
)

PICKS = skewed_picks()
COUNTS = np.array([np.bincount(PICKS[:, layer].ravel(), minlength=8) for layer in range(3)])


def counted(*options, model="moe.gguf"):
    run("profile", model, *options, "-o", "p", "--force")
    return read_profile(Path("p")).experts


def records(form):
    for pos, layer in np.ndindex(PICKS.shape[:2]):
        ids = PICKS[pos, layer].tolist()
        if form == "mct1":
            yield struct.pack("<5i", layer, 2, 2, *ids)
        else:
            yield struct.pack("<4i2f", layer, 2, *ids, 0.7, 0.3)


def trace_bytes(form):
    if form == "csv":
        return csv_trace(PICKS).read_bytes()
    group = struct.pack("<6I2d3QI2Q", 0, 8, 3, 0, 1, 2, 1.0, 1.0, 9, 9, 32, 2, 64, 64)
    header = b"MCT1" + struct.pack("<3I", 3, 2, 1) + group
    return (header if form == "mct1" else b"") + b"".join(records(form))


@pytest.mark.parametrize("form", ["mct1", "strata", "csv"])
def test_each_trace_format_is_counted_even_if_packed_or_cut_off(form):
    moe_model()
    data = trace_bytes(form)
    cut_record = b"3000," if form == "csv" else next(records(form))[:-3]
    for variant in (data, gzip.compress(data), data + cut_record):
        Path("t").write_bytes(variant)
        assert np.array_equal(counted("--trace", "t").counts, COUNTS)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"0,1,8\n", "picks expert 8"),
        (b"0,3,1\n", "block 3"),
        (b"0,1,1\nhello\n0,1,1\n", "line 2"),
        (b"", "no picks"),
        (b"MCT1" + struct.pack("<6I", 3, 2, 1, 0, 64, 3), "64 experts"),
        (b"MCT1\1", "cut off"),
        (struct.pack("<4i", 0, 1 << 29, 1, 1), "a record claims"),
    ],
)
def test_a_foreign_or_damaged_trace_is_refused(data, words):
    Path("t").write_bytes(data)
    assert words in refusal("profile", moe_model(), "--trace", "t", "-o", "p")


def test_an_imatrix_gives_counts_unless_it_was_converted_from_a_legacy_one():
    imatrix = imatrix_for(moe_model(), counts=COUNTS[0])
    assert (counted("--imatrix", imatrix).counts == COUNTS[0]).all()
    assert "legacy" in refusal(
        "profile", "moe.gguf", "--imatrix", imatrix_for("moe.gguf"), "-o", "q"
    )


def test_sources_and_profiles_add_up_and_are_refused_for_another_model():
    counted("--trace", csv_trace(PICKS), model=moe_model())
    Path("p").rename("first")
    both = counted("--merge", "first", "--imatrix", imatrix_for("moe.gguf", counts=COUNTS[0]))
    assert np.array_equal(both.counts, COUNTS + COUNTS[0])
    assert both.hit_rates == read_profile(Path("first")).experts.hit_rates
    for other in (moe_model("other.gguf", experts=16), toy_model("toy.gguf")):
        assert "another model" in refusal("profile", other, "--merge", "first", "-o", "q")
        assert "another model" in refusal("repack", other, "--profile", "first")


def test_hit_rates_are_held_out():
    """The second half prefers the experts that the first half shuns."""
    drifting = np.concatenate([PICKS, 7 - PICKS])
    rates = counted("--trace", csv_trace(drifting), model=moe_model(widths=(64,) * 3)).hit_rates
    half = rates.shares.index(0.5)
    assert rates.tokens == 3000 and rates.fill_order[half] < 0.2 < 0.6 < rates.lru[half]
    steady = counted("--trace", csv_trace(PICKS)).hit_rates
    assert steady.fill_order[half] == pytest.approx((PICKS[1500:] < 4).mean(), abs=1e-4)


def test_a_small_sample_is_warned_of():
    def warnings(tokens):
        trace = csv_trace(PICKS[:tokens])
        return run("profile", moe_model(), "--trace", trace, "-o", "p", "--force").stderr

    assert "100 tokens are too few to trust" in warnings(100) and not warnings(3000)


@given(st.lists(st.integers(0, 5), max_size=60), st.integers(0, 25))
def test_lru_misses_are_those_of_a_plain_queue(trace, capacity):
    sizes, cache, missed = np.arange(1, 7), OrderedDict(), 0
    for pair in trace:
        missed += 0 if cache.pop(pair, 0) else sizes[pair]
        cache[pair] = sizes[pair]
        while sum(cache.values()) > capacity:
            cache.popitem(last=False)
    assert missed_by_lru(np.array(trace, np.int64), sizes, float(capacity), 0) == missed


def test_the_runner_counts_a_capped_sample_while_every_ngram_is_counted(model):
    options = ("--experts", "--expert-tokens", 1100)
    run("profile", model, "--corpus", "-", *options, "-o", "both", stdin=HELD_OUT.read_bytes())
    run("profile", model, "--corpus", HELD_OUT, "-o", "plain")
    both, plain = read_profile(Path("both")), read_profile(Path("plain"))
    assert (both.tokens, both.ngrams) == (plain.tokens, plain.ngrams) and not plain.experts
    used = open_model(model).parameters.integer("expert_used_count")
    assert set(both.experts.counts.sum(axis=1)) == {1024 * used}
    paged = open_model(cluster(model, "out.gguf", "--profile", "both"))
    assert np.array_equal(embedded_usage(paged).counts, both.experts.counts)


def test_a_profile_of_experts_alone_leaves_the_order_to_the_corpus(model):
    counted("--imatrix", imatrix_for(model, counts=np.arange(8) * 999), model=model)
    cluster(model, "out.gguf", "--profile", "p", "--corpus", CALIBRATION, "--public-corpus")
    facts = run_json("inspect", "out.gguf")
    assert facts["expert_profile"] and facts["ngram_profile"]["tokens"] > 20_000


def test_repack_embeds_an_order_by_use_per_byte_and_the_file_stays_standard():
    counted("--trace", csv_trace(PICKS), model=moe_model())
    assert "standard model" in run("repack", "moe.gguf", "--profile", "p", "-o", "out.gguf").stdout
    run("verify", "moe.gguf", "out.gguf")

    def worth(path, sizes):
        order = open_model(Path(path)).keys.integers("ggufkit.experts.fill_order")
        assert sorted(order) == list(range(24))
        return list(((COUNTS + 1) / np.array(sizes)[:, None]).ravel()[order])

    assert worth("out.gguf", [1, 1, 2]) == sorted(worth("out.gguf", [1, 1, 2]), reverse=True)
    run("repack", "out.gguf", "--tensor-type", r"blk\.0.*exps=F16", "-o", "half.gguf")
    assert worth("half.gguf", [1, 2, 4]) == sorted(worth("half.gguf", [1, 2, 4]), reverse=True)
    shown = run("inspect", "out.gguf").stdout
    assert "the hottest 10% / 25% / 50% served" in shown and "LRU" in shown
    assert run_json("inspect", "out.gguf")["expert_profile"]["skew"][1]["served"] > 0.4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "nothing to count"),
        (("--experts",), "--corpus"),
        (("--corpus", HELD_OUT), "Add --experts"),
        (("--corpus", HELD_OUT, "--experts"), "lacks the architecture"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(options, words):
    assert words in refusal("profile", moe_model(), *options, "-o", "p")


def test_a_dense_model_has_no_experts_to_count(toy):
    assert "no routed experts" in refusal("profile", toy, "--trace", csv_trace(PICKS), "-o", "p")


def test_the_library_refuses_too_few_expert_tokens_as_the_command_does():
    model = moe_model()
    with pytest.raises(UsageError, match="--expert-tokens is 0"):
        make_profile(model, "p", corpus=CALIBRATION, experts=True, expert_tokens=0)
