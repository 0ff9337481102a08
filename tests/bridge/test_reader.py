"""The C reader by itself, under AddressSanitizer and UBSan."""

import graphlib
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ggufkit.bridge import compiling
from ggufkit.bridge.compiling import SOURCES
from tests.bridge.programs import STRICT, compiled, sanitized
from tests.by_the_document import rows_by_the_document
from tests.helpers import FIXTURES, cluster, flip, patch, run, table_files, toy_model

pytestmark = pytest.mark.posix


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    sources = "linux/system", "table/paged_table", "table/format"
    flags = sanitized("address,undefined")
    return compiled("gather", tmp_path_factory.mktemp("reader"), *sources, flags=flags)


def gather(program, files, *extra):
    """Return the rows and (hot hits, pages read), or the reader's error message."""
    command = [program, *files.paths, files.id, "rows", *extra]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode in (0, 3), done.stderr
    if done.returncode:
        return done.stderr
    forward, backward = np.fromfile("rows", np.float32).reshape(2, -1, files.paging.width)
    assert forward.tobytes() == backward[::-1].tobytes()
    return forward, tuple(map(int, done.stdout.split()))


@pytest.mark.parametrize("platform", ["linux-x86_64", "win-amd64"])
def test_the_whole_bridge_compiles_without_warnings(platform):
    compiler = compiling.zig_for(platform) if platform.startswith("win") else ["cc", "-O0"]
    compiling.compile_bridge([*compiler, *STRICT, "-Wconversion"], platform, Path("built"))


def test_only_a_systems_own_folder_includes_the_systems_headers():
    portable = re.compile(r"std[a-z]+|string|math|errno|pthread|cpuid")
    including = {
        path.parent.name
        for path in SOURCES.rglob("*.[ch]")
        for header in re.findall(r"#include <(.*)\.h>", path.read_text())
        if not portable.fullmatch(header)
    }
    assert including == {"linux", "windows"}


def test_the_bridges_modules_include_each_other_in_no_cycle():
    needs = {}
    for path in SOURCES.rglob("*.[ch]"):
        names = re.findall(r'#include "(.*)\.h"', path.read_text())
        own = path.with_suffix("")
        needs.setdefault(own, set()).update({(path.parent / n).resolve() for n in names} - {own})
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert SOURCES / "wrappers" in order and len(order) == len(needs)


@pytest.mark.parametrize("hot_gib", [0, 0.0003, 1])
def test_every_row_is_served_and_each_cold_page_is_read_once(program, toy, hot_gib):
    files = table_files(cluster(toy, "out.gguf", "--hot-gib", hot_gib, "--max-profiled-rows", 9999))
    rows, (hot_hits, pages) = gather(program, files)
    assert np.array_equal(rows, rows_by_the_document("out.gguf"))
    assert pages == files.paging.cold.pages
    assert hot_hits == 2 * min(files.paging.hot_rows, files.paging.rows)


@pytest.mark.parametrize("part", [0, 1], ids=["hot", "cold"])
def test_missing_short_and_foreign_files_are_named(program, paged, part):
    files = table_files(paged)
    path = files.paths[part]
    os.truncate(path, path.stat().st_size - 1)
    assert f"{path} is cut off" in gather(program, files)
    other = table_files(cluster(toy_model("other.gguf", seed=1), "second.gguf"))
    other.paths[part].replace(path)
    assert f"{path} is not the table file" in gather(program, files)
    path.unlink()
    assert f"{path} cannot be opened" in gather(program, files)


def test_a_file_that_shrinks_after_opening_fails_by_name(program, paged):
    files = table_files(paged)
    assert f"{files.paths[1]} is cut off" in gather(program, files, "8192", "")


@pytest.mark.parametrize("array", [0, 1, 2], ids=["marks", "ranks", "slots"])
def test_a_damaged_index_is_refused(program, paged, array):
    files = table_files(paged)
    flip(files.paths[0], files.headers[0].tensors[array].offset + 8, 1)
    assert "damaged index" in gather(program, files)


def test_a_version_1_table_is_served(program):
    trunk = FIXTURES / "v1" / "paged-00001-of-00002.gguf"
    assert table_files(trunk).paging.version == 1
    assert np.array_equal(gather(program, table_files(trunk))[0], rows_by_the_document(trunk))


@pytest.mark.parametrize("kind", ["trellis2", "trellis3"])
@pytest.mark.parametrize("width", [7, 37, 128, 160])
def test_trellis_rows_are_the_same_floats_as_in_numpy(program, kind, width):
    """Random bytes reach every state and scale, NaN and subnormal ones too."""
    types = ("--table-type", kind, "--hot-gib", 0.00005)
    files = table_files(cluster(toy_model("toy.gguf", 400, width=width), "first.gguf", *types))
    for pages in (header.tensors[-1] for header in files.headers):
        assert pages.nbytes
        patch(pages.path, pages.offset, np.random.default_rng(0).bytes(pages.nbytes))
    run("repack", "first.gguf", "--set", "a=b", "--trust-source", "-o", "out.gguf")
    rows, expected = gather(program, table_files("out.gguf"))[0], rows_by_the_document("out.gguf")
    assert np.array_equal(rows, expected, equal_nan=True) and 0 < np.isnan(rows).mean() < 0.01


def test_a_flipped_bit_in_any_page_is_named(program):
    toy = toy_model("toy.gguf", 400, width=64)
    files = table_files(cluster(toy, "out.gguf", "--table-type", "trellis2", "--hot-gib", 0.00007))
    random = np.random.default_rng(0)
    for pages in (header.tensors[-1] for header in files.headers):
        assert pages.shape[1] > 5
        for page in range(pages.shape[1]):
            byte = {0: 0, 1: 4095}.get(page, random.integers(4096))
            bit = pages.offset + 4096 * page + byte, 1 << page % 8
            flip(pages.path, *bit)
            assert f"page {page} of {pages.path} fails its checksum" in gather(program, files)
            flip(pages.path, *bit)


def test_a_page_that_is_zeroed_or_in_anothers_place_is_named(program, paged):
    files = table_files(paged)
    for data in (files.paths[1].read_bytes()[4096:8192], bytes(4096)):
        patch(files.paths[1], 4 * 4096, data)
        assert f"page 3 of {files.paths[1]} fails" in gather(program, files)


def test_a_page_that_changes_after_opening_is_named(program, paged):
    files = table_files(paged)
    assert f"page 2 of {files.paths[1]} fails" in gather(program, files, str(3 * 4096), "other")


def test_damage_to_the_checksums_is_not_blamed_on_a_page(program, paged):
    files = table_files(paged)
    flip(files.paths[0], files.headers[0].tensors[3].end - 1)
    assert f"{files.paths[0]} has a damaged list of page checksums" in gather(program, files)


@pytest.mark.parametrize("kind", ["F32", "trellis2"])
def test_no_damage_to_either_file_gives_wrong_rows(program, kind):
    options = ("--table-type", kind, "--hot-gib", 0.0001 if kind == "F32" else 0.00005)
    files = table_files(cluster(toy_model("toy.gguf", 400), "out.gguf", *options))
    expected, _ = gather(program, files)
    random, whole = np.random.default_rng(0), [path.read_bytes() for path in files.paths]
    refused = 0
    for _ in range(int(os.environ.get("FUZZ_RUNS", 150))):
        part = random.integers(2)
        header = files.headers[part]
        offset = random.integers(header.file_size - 8 if random.random() < 0.3 else header.size)
        patch(header.path, offset, random.choice([b"\xff" * 8, b"\0", b"\1", random.bytes(2)]))
        result = gather(program, files)
        refused += isinstance(result, str)
        assert isinstance(result, str) or np.array_equal(result[0], expected)
        header.path.write_bytes(whole[part])
    assert refused > 50
