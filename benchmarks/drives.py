"""Drives for the benchmarks: the bandwidth of a real one, and a slow one made with FUSE."""

import concurrent.futures
import contextlib
import mmap
import os
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.common import WORK
from ggufkit.units import MIB
from oracles import run


def bandwidth(path, reads=1024):
    """Bytes a second, of direct reads of 4 MiB from all over the file, two at a time."""

    def read(seed):
        places = np.random.default_rng(seed).integers(path.stat().st_size // size, size=reads // 2)
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            return sum(os.preadv(fd, [buffer], place * size) for place in places)

    size, fd, began = 4 * MIB, os.open(path, os.O_RDONLY | os.O_DIRECT), time.perf_counter()
    total = sum(concurrent.futures.ThreadPoolExecutor(2).map(read, range(2)))
    os.close(fd)
    return total / (time.perf_counter() - began)


@contextlib.contextmanager
def throttled(latency_us, depth, mb_s=0):
    """Gives WORK again, on a slow drive. It needs libfuse3-dev and the right to mount."""
    program, mount = WORK / "throttle", WORK.with_name("bench-mount")
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True)
    run("cc", "-O2", Path(__file__).with_name("throttle.c"), "-o", program, *flags.split())
    mount.mkdir(exist_ok=True)
    with subprocess.Popen([program, WORK, mount, *map(str, (latency_us, depth, mb_s))]) as process:
        try:
            while not os.path.ismount(mount) and process.poll() is None:
                time.sleep(0.05)
            yield mount
        finally:
            process.terminate()
    mount.rmdir()
