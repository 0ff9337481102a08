import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ggufkit.kernels import kernel
from ggufkit.quant import simd as v
from ggufkit.quant import tiles
from tests.helpers import FIXTURE, run

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16)


@kernel
def widen(halves, out):
    for i in range(0, len(halves), v.LANES):
        v.store(out, i, v.portable_from_half(v.load(halves, i)))


@kernel
def narrow(values, out):
    for i in range(0, len(values), v.LANES):
        v.store(out, i, v.portable_to_half(v.load(values, i)))


@kernel
def allocate(count):
    return tiles.aligned(count, np.float32)


def assert_same(ours, numpys):
    assert np.array_equal(ours, numpys, equal_nan=True)
    assert np.array_equal(np.signbit(ours), np.signbit(numpys))


def test_every_half_widens_as_in_numpy():
    widen(EVERY_HALF, floats := np.empty(len(EVERY_HALF), np.float32))
    assert_same(floats, EVERY_HALF.view(np.float16).astype(np.float32))


def test_every_tie_its_neighbours_and_random_floats_narrow_as_in_numpy():
    with np.errstate(all="ignore"):
        exact = EVERY_HALF.view(np.float16).astype(np.float32)
        ties = np.append((exact + np.roll(exact, 1)) / 2, np.full(16, 65520, np.float32))
        beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        random = np.frombuffer(np.random.default_rng(0).bytes(1 << 22), np.float32)
        values = np.concatenate([exact, ties, *beside, random])
        narrow(values, halves := np.empty(len(values), np.uint16))
        assert_same(halves.view(np.float16), values.astype(np.float16))


def test_buffers_start_on_a_cache_line():
    buffers = {count: allocate(count) for count in range(16, 1024, 16)}
    for count, buffer in buffers.items():
        assert len(buffer) == count and buffer.ctypes.data % 64 == 0


@pytest.mark.long
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names an x86 processor")
def test_a_processor_without_half_floats_quantizes_and_validates():
    old = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
    old["NUMBA_CACHE_DIR"] = str(Path("cache").resolve())
    for argv in (("quantize", FIXTURE, "Q8_0", "-o", "out.gguf"), ("validate", "out.gguf")):
        subprocess.run([sys.executable, "-m", "ggufkit", *argv], env=os.environ | old, check=True)
    run("verify", FIXTURE, "out.gguf", "--skip", "behaviour")
