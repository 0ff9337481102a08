"""Running a function in a child process, with hard limits on its time and memory.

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
from dataclasses import dataclass
from typing import IO, Any

from ggufkit import system
from ggufkit.errors import GgufkitError
from ggufkit.units import format_size

_OUT_OF_MEMORY = 3  # a return code


@dataclass(frozen=True)
class Limits:
    """What one call may take."""

    memory: int  # bytes; an earlier call's limit stays if it was higher
    seconds: float  # of CPU time, beyond which it draws on the reserve that all calls share


class OverLimit(Exception):
    """The function was stopped. The message completes a sentence about it."""


class OutOfMemory(OverLimit):
    pass


class Confined:
    """`function`, its arguments and its results must be picklable. It keeps its state between
    calls, raises nothing but `OverLimit` and `MemoryError`, and is gone once it has."""

    def __init__(self, function: Callable[[Any], Any], reserve_seconds: float) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )  # fmt: skip
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self.close = weakref.finalize(self, _end, self._process, self._requests, self._replies)
        self._memory = 0
        self._write((function, reserve_seconds))
        if not self._replies.read(1):
            self.close()
            raise GgufkitError(f"{sys.executable} cannot run ggufkit. Install ggufkit again")

    def send(self, argument: object, limits: Limits) -> None:
        """Start a call. The caller may free `argument` before it waits for the result."""
        self._memory = max(self._memory, limits.memory)
        self._write(Limits(self._memory, limits.seconds), argument)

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

    def _write(self, *values: object) -> None:
        with contextlib.suppress(OSError):  # the child has ended, and reading will tell why
            _dump(self._requests, *values)


def serve() -> None:
    """The child's loop, which ends with EOFError when the parent closes the pipe or dies."""
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    function, full_reserve = pickle.load(requests)
    replies.write(b"\n")
    replies.flush()
    reserve = full_reserve
    while True:
        limits = pickle.load(requests)
        deadline = time.process_time() + reserve + limits.seconds
        system.limit_memory(limits.memory)
        system.limit_time(reserve + limits.seconds)
        try:
            _dump(replies, function(pickle.load(requests)))
        except OverLimit as error:
            _dump(replies, error)
        except MemoryError:
            os._exit(_OUT_OF_MEMORY)
        system.limit_time(0)
        reserve = min(max(deadline - time.process_time(), 0), full_reserve)


def _dump(pipe: IO[bytes], *values: object) -> None:
    for value in values:
        pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _end(process: "subprocess.Popen[bytes]", *pipes: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.close()
