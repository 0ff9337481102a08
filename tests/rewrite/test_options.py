import math
import re
from pathlib import Path

import numpy as np
import pytest

from ggufkit import Options, UsageError
from tests.helpers import HELD_OUT, moe_model, refusal, run

LAYOUT = "latency_ms = 1\nqueue_depth = 1\nbandwidth_mb_s = 9"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Mine", ("repack", "--set", "general.name=@v.gguf")),
        ("fused = false", ("repack", "--target", "v.gguf")),
        (LAYOUT, ("split", "--ram-gib", 8, "--layout", "v.gguf")),
        (LAYOUT, ("report", "--layout", "v.gguf")),
        ("Some text.", ("repack", "--cluster-ngrams", "--text", "v.gguf")),
    ],
)
def test_every_file_that_an_option_names_is_an_input(toy, content, words):
    Path("v.gguf").write_text(content)
    assert "v.gguf is an input" in refusal(*words, toy, "-o", "v.gguf", "--force")


@pytest.mark.parametrize(
    ("options", "unused"),
    [
        (("--text", HELD_OUT), "--text"),
        (("--pure",), "--pure"),
        (("--pure", "--tensor-type", "first=F16"), "--pure"),
        (("--max-profiled-rows", 5), "--max-profiled-rows"),
        (("--min-count", 2, "--cluster-ngrams"), "--min-count"),
        (("--field", "body", "--cluster-ngrams"), "--field"),
        (("--tokenizer", HELD_OUT), "--tokenizer"),
        (("--layout", "hdd"), "--layout"),
        (("--table-only", "--corpus", HELD_OUT), "--corpus"),
        (("--table-only", "--imatrix", HELD_OUT), "--imatrix"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(toy, options, unused):
    for more in ((), ("--set", "a=b")):
        assert f"{unused} has no effect" in refusal("repack", toy, *options, *more)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--cluster-ngrams", "--max-profiled-rows", 5), "with --corpus or --profile. Add that"),
        (("--set", "a=b", "--tokenizer", HELD_OUT), "--tokenizer has no effect"),
        (("--set", "a=b", "--set", "a=c"), "two values"),
    ],
)
def test_what_would_be_passed_over_on_a_clustered_model_is_refused(paged, options, words):
    assert words in refusal("repack", paged, *options)


@pytest.mark.parametrize(
    "options",
    [
        ("--field", "body"),
        ("--encoding", "gbk"),
        ("--public-corpus",),
        ("--tokenizer", HELD_OUT),
        ("--profile", "private.profile"),
    ],
    ids=lambda options: options[0],
)
def test_a_refusal_from_quantize_names_only_flags_that_it_has(toy, options):
    run("profile", toy, "--corpus", HELD_OUT, "-o", "private.profile")
    message = re.sub("`ggufkit .*?`", "", refusal("quantize", toy, "Q8_0", *options))
    flags = set(re.findall(r"--[\w-]+", message))
    assert flags and flags <= set(
        re.findall(r"(?m)^  (--[\w-]+)", run("quantize", "--help").stdout)
    )


def test_quantize_says_to_leave_out_a_table_type_for_a_model_without_a_table():
    said = refusal("quantize", moe_model(), "Q8_0", "--table-type", "Q8_0")
    assert said.endswith("table. Leave out --table-type\n")


def test_an_option_that_turns_out_idle_is_pointed_out(toy):
    Path("nas").mkdir()
    assert "nothing goes to" in run("split", toy, "--ram-gib", 8, "--cold-dir", "nas").stderr
    skipped = ("--skip", "behaviour", "--max-kld", 0)
    assert "is skipped" in run("verify", toy, *Path().glob("toy-split-*"), *skipped).stderr


def test_options_take_numpy_numbers_and_names_that_are_not_utf_8():
    odd = "a\udcff"
    options = Options(ram_gib=np.float32(8), ctx=np.int64(16), set=f"k={odd}", corpus=[odd])
    assert (options.ram_gib, options.ctx) == (8, 16)
    assert (options.set, options.corpus) == ((f"k={odd}",), (Path(odd),))


@pytest.mark.parametrize("number", [-1, math.inf, math.nan, "many", object()])
def test_options_refuse_what_is_no_amount(number):
    with pytest.raises(UsageError, match="hot_gib cannot be"):
        Options(hot_gib=number)
