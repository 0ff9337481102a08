import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

import ggufkit
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE, TABLE_SCALE
from ggufkit.store.manifest import read_manifest
from ggufkit.table import clustering, pager
from ggufkit.table.reader import PagedTable
from ggufkit.text.tokenizer import Tokenizer
from tests.by_the_document import rows_by_the_document
from tests.helpers import (
    CALIBRATION,
    HELD_OUT,
    cluster,
    contents,
    floats,
    listing,
    parts_of,
    refusal,
    run,
    run_json,
    table_files,
    toy_model,
    write_gguf,
)  # fmt: skip


def assert_restores(output, *originals):
    run("restore", output, "-o", "back")
    assert contents("back") == {Path(path).name: Path(path).read_bytes() for path in originals}
    shutil.rmtree("back")


@pytest.mark.parametrize("name", ["fixture", "qwen", "qwen-fp8", "deepseek"])
def test_clustering_verifies_and_restores_byte_for_byte(synthetic, name):
    source = synthetic[name]
    output = cluster(source, "out.gguf", "--hot-gib", 0.002)
    assert 0 < table_files(output).paging.hot_rows < table_files(output).paging.profiled_rows
    assert ggufkit.verify(source, [output], tokens=16).verdicts[0].checks[1].status == "passed"
    assert_restores(output, *source.parent.glob(f"{source.stem}.*"))
    assert (TABLE_SCALE in open_model(output).tensors) == (name == "qwen-fp8")


@pytest.mark.parametrize("name", ["small-qwen", pytest.param("fixture", marks=pytest.mark.long)])
def test_a_reader_written_from_the_document_finds_every_row(synthetic, name):
    output = cluster(synthetic[name], "out.gguf", "--hot-gib", 0.002)
    table = next(t for t in gguf.GGUFReader(synthetic[name]).tensors if t.name == TABLE)
    assert np.array_equal(
        rows_by_the_document(output), gguf.dequantize(table.data, table.tensor_type)
    )


PAGINGS = (
    st.sampled_from([("F32", 8), ("F16", 50), ("Q8_0", 96), ("IQ4_NL", 160), ("Q4_K", 256)]),
    st.floats(0, 0.004),
    st.integers(1, 40_000),
    st.integers(3000, 200_000),
)


@pytest.mark.parametrize("examples", [4, pytest.param(25, marks=pytest.mark.long)])
def test_any_paging_holds_the_same_rows(monkeypatch, examples):
    settings(max_examples=examples)(given(*PAGINGS)(check_paging))(monkeypatch)


def check_paging(monkeypatch, row, hot_gib, profiled, buffer):
    monkeypatch.setattr(pager, "MAX_CHUNK", buffer * 3)
    monkeypatch.setattr(pager, "MAX_REGION", buffer)
    toy = toy_model("toy.gguf", 2300, *row)
    cluster(toy, "out.gguf", "--hot-gib", hot_gib, "--max-profiled-rows", profiled, "--force")
    run("verify", toy, "out.gguf")
    assert_restores("out.gguf", toy)
    files = table_files("out.gguf")
    assert files.headers[0].file_size <= hot_gib * 2**30 or not files.paging.hot_rows


def test_a_shard_set_with_a_metadata_only_first_shard_restores_and_links_what_is_unchanged(toy):
    metadata, tensors = parts_of(toy)
    names = [f"set-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    groups = [
        {},
        {name: t for name, t in tensors.items() if name != TABLE},
        {TABLE: tensors[TABLE]},
    ]
    for i, (name, group) in enumerate(zip(names, groups, strict=True)):
        split = {"split.no": Value.of(Kind.U16, i), "split.count": Value.of(Kind.U16, 3)}
        split["split.tensors.count"] = Value.of(Kind.I32, 3)
        write_gguf(name, split if i else metadata | split, group)
    cluster(names[1])
    assert Path("out-00002-of-00003.gguf").read_bytes() == Path(names[1]).read_bytes()
    assert "linked" in run("repack", names[0], "--set", "a=b", "--dry-run").stdout
    run("verify", toy, "out-00003-of-00003.gguf")
    assert_restores("out-00001-of-00003.gguf", *names)


@pytest.mark.parametrize(
    "options",
    [
        ("--cluster-ngrams", "--corpus", CALIBRATION),
        ("--cluster-ngrams", "--hot-gib", 0.0005),
        ("--hot-gib", 0),
        ("--set", "general.name=other"),
    ],
    ids=["new order", "same order", "new cut", "same table"],
)
def test_a_paged_model_can_be_repacked_and_each_step_undone(toy, paged, options):
    run("repack", paged, "-o", "again.gguf", *options)
    old, new = (PagedTable(table_files(path)).index.digest() for path in (paged, "again.gguf"))
    assert (old == new) == (CALIBRATION not in options)
    run("verify", toy, "again.gguf")
    assert_restores("again.gguf", *Path().glob("out.*"))
    assert [step["source"] for step in run_json("inspect", "again.gguf")["history"]] == [
        "toy.gguf",
        "out.gguf",
    ]


def test_the_bytes_do_not_depend_on_threads_or_memory(synthetic):
    for folder, threads, memory in (("a", 1, "330MiB"), ("b", 3, "8G")):
        Path(folder).mkdir()
        cluster(
            synthetic["qwen"], f"{folder}/out.gguf", "--threads", threads, "--max-memory", memory
        )
    assert contents("a") == contents("b")


def test_the_manifest_has_every_digest_the_options_and_the_version(toy, paged):
    manifest = read_manifest(Path("out.manifest.json"))
    assert len(manifest.files) == 3
    for entry in manifest.files + manifest.source:
        assert entry.blake3 == blake3(Path(entry.name).read_bytes()).hexdigest()
    assert manifest.options == {
        "cluster_ngrams": True,
        "corpus": ["held-out.txt"],
        "public_corpus": True,
        "hot_gib": 0.0002,
    }
    assert (manifest.tool, manifest.source[0].name) == (ggufkit.__version__, "toy.gguf")


def reads(output):
    return [float(number) for number in re.findall(r"(?m)^  (?:before|after)\D+([\d.]+)", output)]


def test_with_no_corpus_the_starter_profile_helps_and_says_how_to_do_better(synthetic):
    result = run("repack", synthetic["qwen"], "--cluster-ngrams", "--hot-gib", 0.004)
    assert "--corpus" in result.stderr and "a short built-in text" in result.stdout
    before, none_resident, with_hot = reads(result.stdout)
    assert before > none_resident > with_hot
    assert Path("qwen-repack.gguf").exists()


def test_the_gain_is_measured_on_the_text_or_else_on_held_out_windows(model):
    command = ("repack", model, "--cluster-ngrams", "--corpus", CALIBRATION, "--dry-run")
    before = listing()
    held_out = run(*command).stdout
    assert "windows held out of the corpus (4,096 tokens" in held_out
    assert "on held-out.txt" in run(*command, "--text", HELD_OUT).stdout
    assert reads(run(*command, "--text", CALIBRATION).stdout)[1] < reads(held_out)[1]
    assert listing() == before


@pytest.mark.parametrize(
    "size", [("--hot-gib", 0.002), ("--ram-gib", 0.012, "--reserve-gib", 0, "--ctx", 16)]
)
def test_the_order_is_made_from_all_the_text_and_the_reported_text_changes_no_byte(model, size):
    command = (
        "split",
        model,
        "--max-size",
        "1G",
        *size,
        "--cluster-ngrams",
        "--corpus",
        CALIBRATION,
        "--public-corpus",
    )
    for folder, text_option in (("a", ()), ("b", ("--text", HELD_OUT))):
        Path(folder).mkdir()
        run(*command, *text_option, "-o", f"{folder}/m.gguf")
        Path(folder, "m.manifest.json").unlink()
    assert contents("a") == contents("b")
    whole = ggufkit.make_profile(model, "p", corpus=[CALIBRATION], dry_run=True)
    assert ggufkit.inspect("a")["ngram_profile"]["tokens"] == whole.tokens


def test_text_reports_on_an_order_that_stays_and_changes_no_byte(paged):
    printed = run("repack", paged, "--text", CALIBRATION, "-o", "next.gguf").stdout
    assert "on calibration.txt" in printed
    assert table_files("next.gguf").paths[1].samefile(table_files(paged).paths[1])


def test_a_held_out_window_reads_what_it_would_if_the_corpus_had_never_held_it(synthetic):
    model = open_model(synthetic["qwen"])
    tokens = Tokenizer(model).encode(CALIBRATION.read_text())[: 20 * 4096]
    window = slice(10 * 4096, 11 * 4096)
    for name, ids in (
        ("all", tokens),
        ("one", tokens[window]),
        ("rest", np.delete(tokens, window)),
    ):
        np.save(name, ids)

    def after(**options):
        options = ggufkit.Options(cluster_ngrams=True, hot_gib=0, min_count=1, **options)
        return ggufkit.plan_repack(model, "out.gguf", options).manifest.reads["after"]

    unseen, counted = (after(corpus=[name], text="one.npy") for name in ("rest.npy", "all.npy"))
    estimate = after(corpus=["all.npy"])
    assert estimate == pytest.approx(unseen, rel=0.001) and counted < 0.8 * unseen


def test_the_trial_of_a_large_corpus_takes_a_part_of_it_and_says_so(model, monkeypatch):
    command = ("repack", model, "--cluster-ngrams", *("--corpus", CALIBRATION) * 2, "--dry-run")
    monkeypatch.setattr(clustering, "MAX_TRIAL_TOKENS", 1 << 16)
    assert re.search(r"held out of \d\d% of the corpus \(4,096 tokens", run(*command).stdout)


def test_a_corpus_adds_to_a_profile(toy):
    run("profile", toy, "--corpus", HELD_OUT, "--public-corpus", "-o", "p")
    cluster(toy, "out.gguf", "--profile", "p", "--corpus", HELD_OUT, "--public-corpus")
    assert run_json("inspect", "out.gguf")["ngram_profile"]["tokens"] == 2 * 16383


def test_a_new_order_is_compared_with_the_old_one_like_for_like(model):
    cluster(model, "old.gguf", "--hot-gib", 1)
    facts = run_json("inspect", "old.gguf")["table"]
    assert facts["paging"]["hot_rows"] == facts["rows"] < table_files("old.gguf").paging.hot_rows
    command = ("repack", "old.gguf", "--cluster-ngrams", "--corpus", CALIBRATION, "--dry-run")
    printed = run(*command, "--hot-gib", 0.002, "--text", HELD_OUT).stdout
    before, before_hot, after, after_hot = reads(printed)
    assert 0 == before_hot < before < after and 0 < after_hot < after
    assert "x more" in printed and "all were in RAM" in printed and "fewer" not in printed


def test_a_profile_embedded_in_a_standard_model_orders_it_later(toy):
    public = ("--corpus", HELD_OUT, "--public-corpus")
    assert "standard" in run("repack", toy, *public, "-o", "with.gguf").stdout
    assert run_json("inspect", "with.gguf")["ngram_profile"]["tokens"] == 16383
    assert "embedded in with.gguf" in run("repack", "with.gguf", "--cluster-ngrams").stderr


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"ple.head_offsets": Value.array(Kind.U64, range(0, 32000, 2000))},
            "do not fit its table",
        ),
        ({"ple.head_vocab_sizes": Value.array(Kind.U64, [7])}, "16 heads have 1 sizes"),
        ({"ple.layer_multipliers": Value.array(Kind.U64, [7])}, "1 multipliers"),
        ({"embedding_length_per_layer_input": u32(16)}, "rows are 8 wide"),
        ({"ple.ngram_size": text("3")}, "not an integer"),
        ({"heads": 2}, "2 heads per order"),
        ({"rows_per_head": 200}, "no larger than the stub"),
    ],
)
def test_a_table_that_cannot_be_paged_is_refused(keys, words):
    assert words in refusal("repack", toy_model("bad.gguf", **keys), "--cluster-ngrams")


@pytest.mark.parametrize(
    ("architecture", "tensor", "words"),
    [
        ("llama", "token_embd.weight", "repack can requantize"),
        ("gemma3n", TABLE, "indexed by token"),
        ("qwen4exp", "ple_ngram_embd.0.weight", "fork's layout (ple_ngram_embd.0.weight)"),
        ("deepseek41", "blk.1.engram_embd.weight", "fork's layout"),
    ],
)
def test_a_model_with_no_stock_table_is_told_what_to_do(architecture, tensor, words):
    tensors = dict.fromkeys((tensor, "output_norm.weight"), floats(np.ones(4)))
    write_gguf("m.gguf", {"general.architecture": text(architecture)}, tensors)
    assert words in refusal("repack", "m.gguf", "--cluster-ngrams")


def test_too_little_memory_is_refused_with_the_least_that_works(toy):
    command = ("repack", toy, "--cluster-ngrams", "--max-memory")
    run(*command, re.search(r"works is --max-memory (\w+)", refusal(*command, "100M"))[1])
