"""`verify` names the place where an exact output is damaged, with its manifest and without."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.table.reader import PagedTable
from tests.helpers import (
    FIXTURE,
    cluster,
    flip,
    parts_of,
    patch,
    run,
    run_json,
    table_files,
    write_gguf,
)


@pytest.fixture(scope="module")
def clustered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clustered")
    source = shutil.copy(FIXTURE, folder / "model.gguf")
    cluster(source, folder / "out.gguf", "--hot-gib", 0.002, "--max-profiled-rows", 100_000)
    return folder


@pytest.fixture(params=["with manifest", "without"])
def output(request, clustered):
    shutil.copytree(clustered, ".", copy_function=os.link, dirs_exist_ok=True)
    if request.param == "without":
        Path("out.manifest.json").unlink()
    return Path("out.gguf")


def failure(output="out.gguf"):
    return run("verify", "model.gguf", output, "--tokens", 16, code=1).stdout


def row_at(trunk, position):
    table = PagedTable(table_files(trunk))
    return int(
        np.argmax(table.index.positions(np.arange(table.rows), table.paging.tail_start) == position)
    )


@pytest.mark.parametrize("part", [0, 1], ids=["hot", "cold"])
def test_a_flipped_byte_in_a_page_names_row_page_and_file(output, part):
    files = table_files(output)
    section, pages = files.paging.parts[part], files.headers[part].tensors[-1]
    row = row_at(output, section.start + 3 * section.rows_per_page + 1)
    flip(pages.path, pages.offset + 3 * 4096 + 70)
    assert f"table row {row:,} differs, in page 3 of {pages.path}" in failure()


def test_a_flipped_byte_in_the_last_unprofiled_row_is_found(output):
    files = table_files(output)
    page, place = divmod(files.paging.stored_rows - 1 - files.paging.hot_rows, 64)
    flip(files.paths[1], 4096 * (page + 1) + 64 * place + 63)
    assert f"differs, in page {page:,} of" in failure()


@pytest.mark.parametrize("array", [0, 1, 2], ids=["marks", "ranks", "slots"])
def test_a_flipped_byte_in_the_index_is_found(output, array):
    tensor = table_files(output).headers[0].tensors[array]
    flip(tensor.path, tensor.offset + 400)
    assert f"the index in {tensor.path} is damaged" in failure()


def test_two_swapped_rows_are_both_named(output):
    pages = table_files(output).headers[0].tensors[-1]
    data = pages.path.read_bytes()[pages.offset :][:128]
    patch(pages.path, pages.offset, data[64:] + data[:64])
    report = failure()
    assert all(f"table row {row_at(output, slot):,} differs" in report for slot in (0, 1))


def test_a_flipped_byte_in_a_dense_tensor_names_its_row(output):
    tensor = open_model(output).tensors["blk.1.ssm_out.weight"]
    flip(output, tensor.offset + 5 * tensor.row_bytes)
    assert "blk.1.ssm_out.weight, row 5 differs" in failure()


def test_a_changed_multiplier_names_the_key(output):
    flip(output, output.read_bytes().index(b"ple.layer_multipliers") + 38)
    assert "[structure.key] out.gguf: qwen4exp.ple.layer_multipliers" in failure()


def test_a_damaged_stub_is_found(output):
    flip(output, open_model(output).tensors[TABLE].offset + 1003, 0x7F)
    assert "not all NaN" in failure()


def test_a_router_that_no_longer_matches_its_experts_is_named(model):
    metadata, tensors = parts_of(model)
    kind, shape, data = tensors["blk.1.ffn_gate_inp.weight"]
    tensors["blk.1.ffn_gate_inp.weight"] = kind, shape, data[2048:] + data[:2048]
    write_gguf("out.gguf", metadata, tensors)
    assert "blk.1.ffn_gate_inp.weight, row 0 differs" in failure()


def test_missing_extra_and_reshaped_tensors_are_named(model):
    metadata, tensors = parts_of(model)
    tensors["extra"] = tensors.pop("blk.0.ssm_a")
    tensors["token_embd.weight"] = ("F16", (2048, 512), tensors["token_embd.weight"][2])
    write_gguf("out.gguf", metadata, tensors)
    report = failure()
    assert "lacks the tensor blk.0.ssm_a" in report and "adds the tensor extra" in report
    assert "token_embd.weight is [2048, 512]" in report


def test_an_unreadable_output_is_a_defect_and_an_unreadable_original_is_not(model):
    Path("out.gguf").write_bytes(model.read_bytes()[:-100])
    assert "[file.truncated]" in failure()
    run("verify", "out.gguf", model, code=2)


def test_other_sharding_order_and_declared_keys_pass(model):
    metadata, tensors = parts_of(model)
    write_gguf("reversed.gguf", metadata, dict(reversed(tensors.items())))
    run("split", model, "--max-size", "11M", "--set", "general.name=Mine", "-o", "cut.gguf")
    shards = sorted(Path().glob("cut-*.gguf"))
    report = run_json("verify", model, "reversed.gguf", *shards, "--tokens", 16)
    assert [each["passed"] for each in report["models"]] == [True, True]
    Path("cut.manifest.json").unlink()
    assert "general.name" in failure(shards[0])
