"""The check that a writing command prints passes on that command's sound output."""

import re
from pathlib import Path

import numpy as np
import pytest

from ggufkit import shell
from ggufkit.container.metadata import Kind, Value, text
from tests.defects import planted, scaled
from tests.helpers import (
    BEYOND_THE_RUNNER,
    HELD_OUT,
    dense_parts,
    floats,
    moe_model,
    parts_of,
    refusal,
    run,
    with_changes,
    write_gguf,
)

WEIGHTS = "F16", (256, 64), np.random.default_rng(0).normal(0, 0.05, 64 * 256).astype("f2").data
PROJECTOR = {"general.architecture": text("clip"), "general.type": text("mmproj")}
ADAPTER = {"general.architecture": text("llama"), "general.type": text("adapter")}
EMBEDDER = {"general.architecture": text("bert"), "bert.block_count": Value.of(Kind.U32, 1)}
OTHER_KINDS = {
    "projector": (PROJECTOR, "v.blk.0.ffn_up.weight"),
    "adapter": (ADAPTER, "blk.0.ffn_up.weight.lora_a"),
    "embedder": (EMBEDDER, "blk.0.ffn_up.weight"),
}


def checked(*words):
    """Run a command and the check that it prints. Return that check's options and its report."""
    (line,) = re.findall(r"^Check \w+: +ggufkit (.*)", run(*words).stdout, re.MULTILINE)
    return line.partition(" --")[2], run(*shell.split(line), "--tokens", 64).stdout


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_a_file_that_predicts_no_text_passes_by_its_data_and_only_if_sound(kind):
    keys, name = OTHER_KINDS[kind]
    source = write_gguf("source.gguf", keys, {name: WEIGHTS})
    options, report = checked("quantize", source, "Q8_0", "-o", "out.gguf")
    assert not options and re.search("behaviour +skipped .* predicts no text", report)
    damaged = write_gguf("damaged.gguf", keys, {name: planted(WEIGHTS, scaled(1.25))})
    run("quantize", damaged, "Q8_0", "-o", "bad.gguf")
    assert "[data.slope]" in run("verify", source, "bad.gguf", code=1).stdout


def test_an_embedder_is_told_of_the_engine_and_refuses_a_limit_that_nothing_would_test():
    source = write_gguf("source.gguf", EMBEDDER, {"blk.0.ffn_up.weight": WEIGHTS})
    assert "add --engine DIR" in run("quantize", source, "Q8_0", "-o", "out.gguf").stdout
    verify = "verify", source, "out.gguf"
    assert "With --engine DIR" in run(*verify).stdout
    for engine in ((), ("--engine", ".")):
        assert "Give --min-cosine" in refusal(*verify, "--max-kld", 1, *engine)
    assert "without --engine" in refusal(*verify, "--min-cosine", 0.9)
    assert "generates no text" in refusal(*verify, "--greedy")


def test_a_table_by_itself_passes_with_no_level_skipped(model):
    run("repack", model, "--table-only", "-o", "table.gguf")
    assert not checked("quantize", "table.gguf", "Q8_0", "-o", "out.gguf")[0]


@pytest.mark.parametrize("lack", ["architecture", "key", "tensor", "tokenizer"])
def test_for_a_model_that_the_runner_cannot_run_it_skips_behaviour_and_says_so(model, lack):
    unknown = {"blk.1.novel.weight": floats(np.ones(32))}
    makers = {
        "architecture": moe_model,
        "key": lambda: with_changes(parts_of(model), BEYOND_THE_RUNNER),
        "tensor": lambda: with_changes(dense_parts(blocks=2), {}, unknown),
        "tokenizer": lambda: with_changes(dense_parts(), {"tokenizer.ggml.pre": text("novel")}),
    }
    words = "quantize", makers[lack](), "Q8_0", "-o", "lossy.gguf", "--force"
    assert checked(*words)[0] == "skip behaviour"
    assert "--engine DIR" in run(*words).stdout


def test_for_a_model_that_it_can_run_no_level_is_skipped(model):
    options, report = checked("quantize", model, "Q8_0", "Q4_0", "-o", "ladder/")
    assert not options and report.count("KLD mean") == 2


@pytest.mark.parametrize(
    "change",
    [
        ("--set", "qwen4exp.expert_used_count=1"),
        ("--cluster-ngrams", "--corpus", HELD_OUT, "--table-type", "drop"),
    ],
    ids=["a key that steers", "dropped rows"],
)
def test_a_change_that_is_no_rounding_is_measured_against_a_limit_on_the_line(model, change):
    options, report = checked("repack", model, *change, "-o", Path("out.gguf"))
    assert options == "max-kld 1" and "KLD mean" in report
