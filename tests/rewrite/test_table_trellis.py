"""Trellis tables, through every step and gate."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.table.model import companion_bytes
from tests.by_the_document import rows_by_the_document
from tests.helpers import (
    CALIBRATION,
    FIXTURE,
    HELD_OUT,
    cluster,
    contents,
    floats,
    parts_of,
    refusal,
    run,
    run_json,
    table_files,
    toy_model,
    with_changes,
)

NO_RUN = ("--skip", "behaviour")


@pytest.fixture
def wide():
    return toy_model("wide.gguf", 400, width=160)


def values_of(path):
    _, shape, data = parts_of(path)[1][TABLE]
    return np.frombuffer(data, np.float32).reshape(shape[::-1]).copy()


def with_rows(path, rows):
    return with_changes(parts_of(path), tensors={TABLE: floats(rows)}, path="changed.gguf")


def errors(old, new):
    return np.linalg.norm(rows_by_the_document(new) - old, axis=1) / np.linalg.norm(old, axis=1)


def repack(model, *options, output="out.gguf"):
    return run("repack", model, *options, "-o", output).output


@pytest.mark.parametrize(
    ("name", "width", "per_page", "error"),
    [("trellis2", 160, 97, 0.29), ("trellis3", 128, 81, 0.15), ("trellis2", 37, 341, 0.27)],
)
def test_it_needs_no_clustering_and_is_always_paged(name, width, per_page, error):
    toy = toy_model("toy.gguf", 400, width=width)
    said = repack(toy, "--table-type", name)
    assert "a paged model" in said and "is lossy" in said
    assert table_files("out.gguf").paging.hot.rows_per_page == per_page
    assert errors(values_of(toy), "out.gguf").mean() == pytest.approx(error, abs=0.01)
    assert list(run_json("inspect", "out.gguf")["groups"]["table"]["types"]) == [name.upper()]
    run("verify", toy, "out.gguf", *NO_RUN)


def test_it_is_the_cold_type_under_a_finer_one(wide):
    cluster(wide, "out.gguf", "--table-type", "trellis2", "--hot-type", "Q8_0", "--hot-gib", 0.0006)
    found = errors(values_of(wide), "out.gguf")
    assert (found < 0.01).sum() == table_files("out.gguf").paging.hot_rows > 0
    assert found.max() < 0.4
    run("verify", wide, "out.gguf", *NO_RUN)


def test_its_rows_can_come_from_a_better_table(wide):
    repack(wide, "--table-only", output="table.gguf")
    repack(wide, "--table-type", "Q4_0", output="coarse.gguf")
    repack("coarse.gguf", "--table-from", "table.gguf", "--table-type", "trellis3")
    repack(wide, "--table-type", "trellis3", output="direct.gguf")
    assert np.array_equal(rows_by_the_document("out.gguf"), rows_by_the_document("direct.gguf"))
    run("verify", "coarse.gguf", "out.gguf", *NO_RUN)


@pytest.mark.parametrize("kind", ["trellis2", "IQ4_NL", "Q4_0"])
def test_a_new_order_of_encoded_pages_is_exact_and_can_be_undone(wide, kind):
    cluster(wide, "first.gguf", "--table-type", kind, "--max-profiled-rows", 1001)
    assert "is exact" in repack("first.gguf", "--cluster-ngrams", "--corpus", HELD_OUT)
    assert np.array_equal(rows_by_the_document("first.gguf"), rows_by_the_document("out.gguf"))
    run("verify", "first.gguf", "out.gguf", *NO_RUN)
    run("restore", "out.gguf", "-o", "back")
    assert contents("back") == contents(".", "first.*")


@pytest.mark.parametrize("kind", ["F16", "Q2_K", "trellis2"])
def test_it_can_be_the_source_of_another_type(wide, kind):
    repack(wide, "--table-type", "trellis3", output="first.gguf")
    assert "quantized already" in repack("first.gguf", "--table-type", kind)
    run("verify", "first.gguf", "out.gguf", *NO_RUN)


def test_the_bytes_do_not_depend_on_threads(wide):
    for threads in (1, 3):
        repack(wide, "--table-type", "trellis2", "--threads", threads, output=f"t{threads}.gguf")
    one, three = (table_files(f"t{n}.gguf").paths[0].read_bytes() for n in (1, 3))
    assert one == three


def test_llama_cpps_own_files_cannot_have_it(wide):
    assert "only a stock table" in refusal("repack", wide, "--table-only", "--table-type=trellis2")
    assert "trellis2, trellis3" in refusal("repack", wide, "--table-type", "trellis4")
    assert "--table-type trellis2" in refusal("quantize", FIXTURE, "trellis2", "-o", "out.gguf")


def test_zero_huge_and_tiny_rows_pass_the_gates_and_nan_is_refused_by_row(wide):
    rows = values_of(wide)
    rows[:200] *= np.resize(np.float32([0, 1e30, 1e-30, 1e-42, 1e15]), (200, 1))
    changed = with_rows(wide, rows)
    assert "warning" not in repack(changed, "--table-type", "trellis2")
    assert "nan%" not in run("verify", changed, "out.gguf", *NO_RUN).stdout
    rows[4321, 7] = np.nan
    said = refusal("repack", with_rows(wide, rows), "--table-type", "trellis2", "-o", "nan.gguf")
    assert "row 4,321 holds NaN" in said


@pytest.mark.parametrize(
    ("rule", "spoil"),
    [
        ("data.error", lambda rows: np.vstack([rows[:50], 0 * rows[:1], rows[51:]])),
        ("data.error", lambda rows: np.vstack([rows[1::-1], rows[2:]])),
        ("data.slope", lambda rows: 1.15 * rows),
        ("data.noise", lambda rows: rows + 0.2 * np.roll(rows, 1, axis=0)),
        ("data.columns", lambda rows: rows * (np.arange(160) >= 6)),
    ],
    ids=["a zeroed row", "swapped rows", "a scale", "noise", "columns"],
)
def test_verify_sees_rows_that_were_spoilt_before_encoding(wide, rule, spoil):
    repack(with_rows(wide, spoil(values_of(wide))), "--table-type", "trellis3")
    assert rule in run("verify", wide, "out.gguf", *NO_RUN, code=1).stdout


def test_a_real_table_is_run_verified_and_replayed():
    cluster(FIXTURE, "out.gguf", "--table-type", "trellis2", "--corpus", CALIBRATION)
    report = ggufkit.verify(FIXTURE, "out.gguf", text=HELD_OUT, tokens=512)
    assert report.passed and 0 < report.verdicts[0].checks[2].measures["mean_kld"] < 0.1
    assert ggufkit.validate(["out.gguf"]).passed
    assert ggufkit.bench("out.gguf", HELD_OUT, tokens=64).prefill.reads_per_token > 0
    assert open_model(FIXTURE).tensors[TABLE].nbytes > 2 * companion_bytes(
        open_model(Path("out.gguf"))
    )
