"""Starting the user's program so that it behaves as if it had been started directly."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ggufkit import system
from ggufkit.bridge.library import READY_VARIABLE, loads_bridge
from ggufkit.errors import BridgeError
from ggufkit.llamacpp.flags import SUBCOMMANDS

_POLL_SECONDS = 0.05


def replace_process(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Run `command` with extra variables. It gets stdin and Ctrl-C, and its status becomes ours."""
    program = shutil.which(command[0])
    if not program:
        remedy = "Install llama.cpp, or give the program's full path"
        if subcommands := SUBCOMMANDS.get(command[0]):
            remedy += f". If you have the one program `llama`, run `llama {subcommands[0]}`"
        raise BridgeError(f"{command[0]} was not found, or is not executable", remedy)
    if sys.platform == "win32":
        sys.exit(_run_as_child([program, *command[1:]], variables))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, as a child then would.
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, list(command), {**os.environ, **variables})


if sys.platform == "win32":
    from ggufkit import windows

    def _run_as_child(argv: list[str], variables: Mapping[str, str]) -> int:
        """Windows cannot replace a process, so wait for the program, and return its status.

        A build of the wrong kind ignores the bridge with no word. So until the bridge has reported,
        the program is watched, and is stopped if it maps a model.
        """
        for number in (signal.SIGINT, signal.SIGBREAK):  # The console sends these to both.
            signal.signal(number, signal.SIG_IGN)
        windows.end_children_with_this_process()
        name = f"ggufkit-{secrets.token_hex()}"
        with windows.event(name) as ready:
            process = subprocess.Popen(argv, env={**os.environ, **variables, READY_VARIABLE: name})
            while loads_bridge(variables) and not windows.wait_for(ready, _POLL_SECONDS):
                is_late = process.poll() is not None or _maps_a_model(process.pid)
                if is_late and not windows.wait_for(ready, 0):
                    process.kill()
                    process.wait()
                    raise BridgeError(
                        f"{argv[0]} did not load the bridge (exit code {process.returncode})",
                        "Unless it printed an error of its own, use an x64 build from llama.cpp's "
                        "GitHub releases, or one built with -DGGML_BACKEND_DL=ON. A standard "
                        "model also runs with --stream off",
                    )
        status = process.wait()
        return status - (1 << 32) if status >> 31 else status  # `sys.exit` takes a signed one.

    def _maps_a_model(pid: int) -> bool:
        import psutil

        with contextlib.suppress(psutil.Error, OSError):
            paths = {m.path for each in system.process_tree(pid) for m in each.memory_maps()}
            return any(path.lower().endswith(".gguf") for path in paths)
        return False
