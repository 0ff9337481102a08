"""Run a function in a child process, with hard limits on its time and memory.

Nothing inside an interpreter can stop `"a" * 10**10` or a loop in C, so the system has to.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from typing import IO, Any

from ggufkit import system
from ggufkit.errors import GgufkitError
from ggufkit.units import format_size

_OUT_OF_MEMORY = 3  # the child's exit code


class OverLimit(Exception):
    """The confined function was stopped. The message says why, as in "it needs over 1 GiB"."""


class OutOfMemory(OverLimit):
    """The confined function was stopped by its limit on memory."""


class Confined:
    """A child process that calls one function on request, and ends when a call meets a limit.

    The function keeps its state between calls, and may raise only `OverLimit` and `MemoryError`.
    It must be picklable, as must its arguments and results.
    """

    def __init__(self, function: Callable[..., Any], reserve_seconds: float) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self.close = weakref.finalize(self, _kill, self._process, self._requests, self._replies)
        self._memory = 0
        _write(self._requests, (function, reserve_seconds))
        if not self._replies.read(1):
            self.close()
            raise GgufkitError(f"{sys.executable} cannot run ggufkit", "Install ggufkit again")

    def start_call(self, *arguments: object, memory: int, seconds: float) -> None:
        """Start a call, so that the caller can free the arguments before it waits for the result.

        The call may use `memory` bytes, or an earlier call's limit if that was higher. CPU time
        beyond `seconds` comes out of a reserve that all calls share.
        """
        self._memory = max(self._memory, memory)
        _write(self._requests, (self._memory, seconds), arguments)

    def result(self) -> Any:
        try:
            result = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            causes = {
                system.OUT_OF_TIME: OverLimit("it does not finish in time"),
                _OUT_OF_MEMORY: OutOfMemory(f"it needs over {format_size(self._memory)} of memory"),
            }
            result = causes.get(self._process.wait(), OverLimit("it crashes the interpreter"))
        if isinstance(result, OverLimit):
            self.close()
            raise result
        return result


def serve() -> None:
    """Answer calls in the child, until the parent closes the pipe or dies, which gives EOFError."""
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    function, full_reserve = pickle.load(requests)
    replies.write(b"\n")  # tells the parent that the imports have worked
    replies.flush()
    reserve = full_reserve
    while True:
        memory, seconds = pickle.load(requests)
        deadline = time.process_time() + reserve + seconds
        system.limit_memory(memory)
        system.limit_time(reserve + seconds)
        try:
            _write(replies, function(*pickle.load(requests)))
        except OverLimit as error:
            _write(replies, error)
        except MemoryError:
            os._exit(_OUT_OF_MEMORY)
        system.limit_time(0)
        reserve = min(max(deadline - time.process_time(), 0), full_reserve)


def _write(pipe: IO[bytes], *values: object) -> None:
    with contextlib.suppress(OSError):  # the other process has ended, as the next read will show
        for value in values:
            pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
        pipe.flush()


def _kill(process: "subprocess.Popen[bytes]", *pipes: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.close()
