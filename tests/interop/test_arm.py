"""The kernels and the bridge's table reader on ARM64, under qemu."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import oracles
from ggufkit.bridge.compiling import SOURCES, built_for
from oracles import arm
from tests.by_the_document import rows_by_the_document
from tests.helpers import cluster, flip, table_files, toy_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "tests",
    ["quant/test_simd.py", "quant/test_codec.py", "quant/test_trellis.py", "quant/test_gptq.py",
     "table/test_order.py", "table/test_checksums.py", "check/test_block_stats.py"],
)  # fmt: skip
def test_the_kernels_pass_their_tests(tests):
    """They hold each decoder to the gguf package, and each encoder to its type's error."""
    options = ("-q", "-p", "no:cacheprovider", "-m", "not long")
    path = oracles.REPOSITORY / "tests" / tests
    output = oracles.run(*arm.python("-m", "pytest", *options, path))
    assert " passed" in output


@pytest.mark.parametrize("kind", ["F32", "trellis2", "trellis3"])
def test_the_table_reader_serves_every_row_and_checks_each_page(kind):
    parts = ("linux/system", "table/paged_table", "table/format")
    sources = (oracles.REPOSITORY / "tests/bridge/gather.c", *(SOURCES / f"{n}.c" for n in parts))
    program = arm.compile_c(Path("gather").absolute(), f"-I{SOURCES}", *sources)
    toy = toy_model("toy.gguf", width=160, rows_per_head=300)
    files = table_files(cluster(toy, "out.gguf", *("--table-type", kind) * (kind != "F32")))
    command = arm.command(program, *files.paths, files.id, "rows")
    oracles.run(*command)
    rows = np.fromfile("rows", np.float32).reshape(2, -1, files.paging.width)[0]
    assert np.array_equal(rows, rows_by_the_document("out.gguf"))
    flip(files.paths[1], files.headers[1].tensors[0].offset + 5)
    assert "fails its checksum" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_shipped_bridge_loads():
    script = f"import ctypes; print(ctypes.CDLL('{built_for('linux-aarch64')}').ggml_mul_mat_id)"
    assert "_FuncPtr" in oracles.run(*arm.python("-c", script))
