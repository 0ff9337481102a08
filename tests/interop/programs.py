"""Running llama.cpp as a user would: printed lines in a shell, and a server on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

from oracles import llama_cpp

EXEC = (sys.executable, "-m", "ggufkit", "exec")
BRIDGE = (*EXEC, "--")
PROMPTS = ["It was a very", "Captain Wentworth had"]
_READY = re.compile(r"listening on|^Pinned ")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def use_software_gpu(monkeypatch):
    """Give the older build, which has a Vulkan backend, Mesa's software device as its GPU."""
    driver = min(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")


def run_line(line):
    """Returns its output. A server, or `pin`, is stopped once it is ready."""
    port = free_port()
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


@contextlib.contextmanager
def server(*launcher):
    """Gives `ask`, `post` and `process`. Its output is in server.log."""
    port = free_port()
    command = [*launcher, "--host", "127.0.0.1", "--port", port, "-np", 2, "-c", 1024]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **request):
        body = json.dumps({"temperature": 0, **request}).encode()
        with opener.open(f"http://127.0.0.1:{port}/{path}", body, timeout=120) as reply:
            return json.load(reply)

    def ask(prompt, **more):
        return post("completion", **{"prompt": prompt, "n_predict": 24, **more})["content"]

    with (
        open("server.log", "w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        try:
            for _ in range(300):
                with contextlib.suppress(OSError):
                    opener.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                time.sleep(0.1)
            yield SimpleNamespace(ask=ask, post=post, process=process)
        finally:
            process.send_signal(signal.SIGINT)
