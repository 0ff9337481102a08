from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE, TABLE_SCALE
from ggufkit.quant import codec
from ggufkit.table.reader import PagedTable, scale_of
from tests.by_the_document import rows_by_the_document
from tests.helpers import (
    CALIBRATION,
    HELD_OUT,
    cluster,
    contents,
    parts_of,
    patch,
    refusal,
    run,
    run_json,
    table_files,
    tensor_bytes,
    toy_model,
    types_of,
    write_gguf,
)


@pytest.fixture
def wide():
    return toy_model("wide.gguf", 1200, width=160)


def rows_of(path):
    model = open_model(Path(path))
    if "ggufkit.table.id" in model.metadata:
        return rows_by_the_document(path) * scale_of(model)
    table = model.tensors[TABLE]
    values = codec.decode(table.type, np.frombuffer(tensor_bytes(table), np.uint8))
    return values.reshape(-1, table.width) * scale_of(model)


def errors(old, new):
    return np.linalg.norm(rows_of(new) - (rows := rows_of(old)), axis=1) / np.linalg.norm(
        rows, axis=1
    )


def repack(model, *options, output="out.gguf"):
    result = run("repack", model, *options, "-o", output, "--force")
    return result.stdout + result.stderr


def verify(old, new):
    run("verify", old, new, "--skip", "behaviour")


@pytest.mark.parametrize(
    ("name", "kind", "stored", "paged"),
    [
        ("small-qwen", "int4", "IQ4_NL", False),
        ("small-qwen", "mxfp4", "MXFP4", False),
        ("small-qwen", "iq3", "IQ3_S", True),
        pytest.param("small-qwen", "IQ3_XXS", "IQ3_XXS", True, marks=pytest.mark.long),
        ("deepseek", "int4", "IQ4_XS", False),
        pytest.param("deepseek", "iq3", "IQ3_S", False, marks=pytest.mark.long),
        ("qwen-fp8", "int4", "IQ4_NL", False),
    ],
)
def test_the_output_is_standard_where_the_type_fits_and_paged_where_not(
    synthetic, name, kind, stored, paged
):
    assert ("a paged model" in repack(synthetic[name], "--table-type", kind)) == paged
    assert list(run_json("inspect", "out.gguf")["groups"]["table"]["types"]) == [stored]
    assert errors(synthetic[name], "out.gguf").max() < 0.3
    verify(synthetic[name], "out.gguf")


def test_59_rows_of_160_fill_a_page_of_iq3(wide):
    cluster(wide, "out.gguf", "--table-type", "iq3")
    assert table_files("out.gguf").paging.cold.rows_per_page == 59
    assert errors(wide, "out.gguf").mean() < 0.14
    verify(wide, "out.gguf")


def test_hot_pages_can_keep_more_bits(wide):
    cluster(wide, "out.gguf", "--table-type", "iq3", "--hot-type", "Q8_0", "--hot-gib", 0.001)
    table = PagedTable(table_files("out.gguf"))
    hot = (
        table.index.positions(np.arange(table.rows), table.paging.tail_start)
        < table.paging.hot_rows
    )
    found = errors(wide, "out.gguf")
    assert hot.sum() > 1000 and found[hot].max() < 0.01 < 0.08 < found[~hot].min()
    verify(wide, "out.gguf")


def test_dropping_keeps_the_profiled_rows_and_says_that_it_is_lossy(wide):
    said = repack(wide, "--table-type", "drop", "--corpus", HELD_OUT, "--max-profiled-rows", 5000)
    assert "is lossy: every n-gram that the profile lacks will read zeros" in said
    found = errors(wide, "out.gguf")
    assert ((found == 0).sum(), (found == 1).sum()) == (5000, len(found) - 5000)
    verify(wide, "out.gguf")
    assert "has dropped rows" in refusal(
        "repack", "out.gguf", "--cluster-ngrams", "--corpus", CALIBRATION
    )


def test_moving_the_cut_of_packed_pages_is_exact(wide):
    cluster(wide, "first.gguf", "--table-type", "iq3", "--max-profiled-rows", 9000)
    assert "The change is exact" in repack("first.gguf", "--hot-gib", 0.0009)
    assert np.array_equal(rows_of("first.gguf"), rows_of("out.gguf"))
    verify("first.gguf", "out.gguf")
    run("restore", "out.gguf", "-o", "back")
    assert contents("back") == contents(".", "first.*")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(("--table-type", "IQ3_XXS"), marks=pytest.mark.long),
        ("--cluster-ngrams", "--corpus", CALIBRATION),
        ("--table-type", "drop"),
        ("--hot-type", "F16", "--hot-gib", 0.002),
        ("--table-only", "--table-type", "F16"),
    ],
    ids=lambda options: options[0] + options[1],
)
def test_a_packed_table_can_be_the_source(wide, options):
    cluster(wide, "first.gguf", "--table-type", "iq3", "--max-profiled-rows", 9000)
    assert "The change is lossy" in repack("first.gguf", *options)
    assert np.sort(errors("first.gguf", "out.gguf"))[8999] < 0.25
    verify("first.gguf", "out.gguf")


@pytest.mark.parametrize(
    "options",
    [
        ("--table-type", "int4"),
        ("--table-type", "Q8_0"),
        ("--cluster-ngrams", "--hot-type", "Q8_0"),
    ],
)
def test_quantized_rows_never_get_as_many_bits_again(wide, options):
    repack(wide, "--table-type", "Q4_0", output="small.gguf")
    assert "Q4_0 already" in refusal("repack", "small.gguf", *options)


def test_a_better_table_comes_from_a_table_only_file():
    wide = toy_model("wide.gguf", 2500, width=160)
    assert "--ple table.gguf" in repack(
        wide, "--table-only", "--table-type", "BF16", output="table.gguf"
    )
    assert types_of("table.gguf") == {TABLE: "BF16"}
    repack(wide, "--table-type", "Q4_0", output="small.gguf")
    repack("small.gguf", "--table-type", "iq3", output="twice.gguf")
    repack("small.gguf", "--table-type", "iq3", "--table-from", "table.gguf")
    assert errors(wide, "out.gguf").mean() < 0.9 * errors(wide, "twice.gguf").mean()
    verify("small.gguf", "out.gguf")


def test_an_fp8_scale_is_dropped_for_a_folded_table_and_kept_for_one_that_is_not(synthetic):
    source = synthetic["qwen-fp8"]
    folded = rows_of(source).astype(np.float16)
    write_gguf("folded.gguf", {}, {TABLE: ("F16", folded.shape[::-1], folded.tobytes())})
    write_gguf("bare.gguf", {}, {TABLE: parts_of(source)[1][TABLE]})
    assert "FP8 scale" in repack(source, "--table-only", "--table-type", "BF16", output="ours.gguf")
    for donor, keeps_scale in (("folded.gguf", False), ("bare.gguf", True), ("ours.gguf", True)):
        repack(source, "--table-from", donor, "--table-type", "BF16")
        assert (TABLE_SCALE in types_of("out.gguf")) == keeps_scale
        assert errors(source, "out.gguf").max() < 0.02
        verify(source, "out.gguf")
    repack(source, "--table-from", "folded.gguf", output="plain.gguf")
    assert "FP8 scale is amiss" in refusal("repack", "plain.gguf", "--table-from", "bare.gguf")


def test_another_models_table_is_refused(wide):
    assert "do not resemble" in refusal(
        "repack", wide, "--table-from", toy_model("a.gguf", 1200, width=160, seed=1)
    )
    assert "rows of 8" in refusal("repack", wide, "--table-from", toy_model("b.gguf"))


@pytest.mark.parametrize(
    "options", [("Q8_0",), ("iq3",), ("iq3", "--cluster-ngrams", "--corpus", HELD_OUT)]
)
def test_nan_in_the_table_names_its_row(wide, options):
    table = open_model(wide).tensors[TABLE]
    patch(wide, table.offset + 12_345 * table.row_bytes + 8, np.float32("nan").tobytes())
    assert f"{TABLE}, row 12,345 holds NaN" in refusal("repack", wide, "--table-type", *options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--table-only", "--table-type", "iq3"), "only a stock table"),
        (("--hot-type", "Q8_0"), "Add --cluster-ngrams"),
        (("--hot-gib", 1), "Add --cluster-ngrams"),
        (("--table-type", "TQ1_0"), "cannot encode"),
    ],
)
def test_options_that_do_not_suit_are_refused(wide, options, words):
    assert words in refusal("repack", wide, *options)


def test_decoding_rows_that_share_blocks_is_a_declared_change(synthetic):
    run("repack", synthetic["qwen-fp8"], "--table-type", "iq3", "-o", "small.gguf")
    assert "lossy" in run("repack", "small.gguf", "--table-type", "F32", "-o", "out.gguf").stdout
    run("verify", "small.gguf", "out.gguf", "--skip", "behaviour")
