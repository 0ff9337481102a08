"""Running printed command lines as a user would: in a shell, with llama.cpp on the path."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from oracles import llama_cpp

_READY = re.compile(r"listening on|^Pinned ")


def run_line(line):
    """Returns its output. A server, or `pin`, is stopped once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = (Path(sys.executable).parent, llama_cpp.tool("server").parent, os.environ["PATH"])
    environment = os.environ | {"PATH": ":".join(map(str, folders)), "LLAMA_ARG_PORT": str(port)}
    with subprocess.Popen(
        ["bash", "-c", line], env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, text=True, errors="replace", start_new_session=True,
    ) as process:  # fmt: skip
        watchdog = threading.Timer(300, os.killpg, (process.pid, signal.SIGKILL))
        watchdog.start()
        output, stopped = "", False
        for printed in process.stdout:
            output += printed
            if not stopped and _READY.search(printed):
                stopped = True
                os.killpg(process.pid, signal.SIGKILL)  # llama-server may miss an early SIGTERM
        watchdog.cancel()
    assert stopped or process.returncode == 0, f"{line}\n{output[-3000:]}"
    return output
