"""Run a function in a subprocess, with hard limits on its CPU time and memory.

Python cannot interrupt `"a" * 10**10` or a loop in C code, so the operating system enforces the
limits. Calls and results are pickled through the subprocess's stdin and stdout.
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

_OUT_OF_MEMORY_EXIT_CODE = 3


class OverLimit(Exception):
    """A confined call was stopped. The message is a clause, such as "it needs over 1 GiB"."""


class OutOfMemory(OverLimit):
    """A confined call was stopped by its memory limit."""


def server_command(module: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that call a module's `serve` in a new Python, which
    imports from the same places as this one."""
    command = [sys.executable, "-P", "-c", f"from {module} import serve; serve()"]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


class Confined:
    """A subprocess that calls one function on request, and exits when a call exceeds a limit.

    The function may be an object that keeps state between calls. It may raise only `OverLimit` and
    `MemoryError`, and it, its arguments and its results must be picklable. `reserve_seconds` is
    spare CPU time: a slow call draws on it, and a quick call refills it.
    """

    def __init__(self, function: Callable[..., Any], reserve_seconds: float) -> None:
        command, environment = server_command(__name__)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self.close = weakref.finalize(self, _kill, self._process)
        self._memory = 0
        _write(self._requests, (function, reserve_seconds))
        if not self._replies.read(1):
            self.close()
            raise GgufkitError(f"{sys.executable} cannot run ggufkit", "Install ggufkit again")

    def start_call(self, *arguments: object, memory: int, seconds: float) -> None:
        """Start a call without waiting, so that the caller can free its copy of the arguments.

        The call may use `memory` bytes, or an earlier call's limit if that was higher. It may take
        `seconds` of CPU time, plus whatever is left of the reserve.
        """
        self._memory = max(self._memory, memory)
        _write(self._requests, (self._memory, seconds), arguments)

    def result(self) -> Any:
        """Wait for the call's return value. Raise `OverLimit` if the subprocess was stopped."""
        try:
            result = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            needs = f"it needs over {format_size(self._memory)} of memory"
            errors = {
                system.TIMEOUT_RETURNCODE: OverLimit("it does not finish in time"),
                _OUT_OF_MEMORY_EXIT_CODE: OutOfMemory(needs),
            }
            result = errors.get(self._process.wait(), OverLimit("it crashes the interpreter"))
        if isinstance(result, OverLimit):
            self.close()
            raise result
        return result


def serve() -> None:
    """Run the subprocess's loop of calls. It ends with EOFError when the parent closes stdin."""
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
            os._exit(_OUT_OF_MEMORY_EXIT_CODE)
        system.limit_time(0)
        reserve = min(max(deadline - time.process_time(), 0), full_reserve)


def _write(pipe: IO[bytes], *values: object) -> None:
    with contextlib.suppress(OSError):  # the other process has ended, as the next read will show
        for value in values:
            pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
        pipe.flush()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), process:  # Leaving `process` closes its pipes, and waits.
        process.kill()
