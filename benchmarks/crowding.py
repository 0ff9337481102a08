"""Making a model too large for this machine, by holding the rest of its RAM in a second process."""

import contextlib
import mmap
import subprocess
import sys
import time

from ggufkit import hardware
from ggufkit.units import MIB

_PIECE = 8 * MIB


@contextlib.contextmanager
def crowded():
    """Gives a function that leaves so many bytes available. The memory is freed when this process
    ends, however it does."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:

        def leave(size):
            holder.stdin.write(b"%d\n" % size)
            holder.stdin.flush()
            if not holder.stdout.readline():
                raise RuntimeError("the process that holds memory has ended")

        yield leave


def _take():
    piece = mmap.mmap(-1, _PIECE, flags=mmap.MAP_PRIVATE)
    piece.madvise(mmap.MADV_HUGEPAGE)
    piece[:: mmap.PAGESIZE] = b"x" * (_PIECE // mmap.PAGESIZE)
    return piece


def _hold():
    pieces = []
    for line in sys.stdin:
        for _ in range(5):  # the kernel's figure takes a moment to settle
            while (excess := hardware.available_ram() - int(line)) >= _PIECE:
                pieces.append(_take())
            for _ in range(min(int(-excess / _PIECE), len(pieces))):
                pieces.pop().close()
            time.sleep(0.2)
        print(flush=True)


if __name__ == "__main__":
    _hold()
