"""Ollama 0.24 from conda-forge, run with a port and folders of its own. It needs `micromamba`."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx2

from oracles import CACHE, run

VERSION = "0.24.0"
PREFIX = CACHE / "ollama"


def program() -> Path:
    path = PREFIX / "bin" / "ollama"
    if not path.exists():
        run("micromamba", "create", "-y", "-p", PREFIX, "-c", "conda-forge",
            f"ollama={VERSION}=cpu*")  # fmt: skip
    return path


@dataclass(frozen=True)
class Server:
    environment: dict[str, str]  # a whole environment, in which `ollama` talks to this server
    store: Path  # its OLLAMA_MODELS
    log: Path

    def cli(self, *words: object, cwd: Path | None = None) -> str:
        """Run `ollama` with these arguments, and return its stdout. Raise if it fails."""
        done = subprocess.run(
            [program(), *map(str, words)], env=self.environment, cwd=cwd, text=True,
            stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=600,
        )  # fmt: skip
        if done.returncode:
            raise RuntimeError(f"ollama {words[0]} failed: {done.stderr[-500:]}")
        return done.stdout

    def post(self, endpoint: str, **request: object) -> dict:
        """Send a request to /api/ENDPOINT, and return the reply. Raise if it is an error."""
        url = f"http://{self.environment['OLLAMA_HOST']}/api/{endpoint}"
        reply = httpx2.post(url, json={"stream": False, **request}, timeout=600, trust_env=False)
        if reply.is_error:
            raise RuntimeError(f"Ollama answered {reply.status_code}: {reply.text}")
        return reply.json()

    def chat(self, name: str, question: str, tokens: int = 32) -> str:
        """Return the model's greedy answer to one question."""
        messages = [{"role": "user", "content": question}]
        options = {"temperature": 0, "num_predict": tokens}
        reply = self.post("chat", model=name, messages=messages, options=options)
        return reply["message"]["content"]

    def prompt(self, name: str, messages: list[dict], **request: object) -> str:
        """Return the prompt that Ollama builds for a chat."""
        reply = self.post("chat", model=name, messages=messages, _debug_render_only=True, **request)
        return reply["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Server]:
    """Run a server whose store, home folder and log lie in `folder`."""
    folder = Path(folder).resolve()
    (folder / "home").mkdir(parents=True, exist_ok=True)
    with socket.socket() as dead_end, (folder / "log").open("w") as log:
        dead_end.bind(("127.0.0.1", 0))  # As a proxy that never listens, it fails every pull.
        proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("OLLAMA_") and not name.upper().endswith("_PROXY")
        } | {
            "PATH": f"{program().parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder / "home"),
            "OLLAMA_HOST": f"127.0.0.1:{_free_port()}",
            "OLLAMA_MODELS": str(folder / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        offline = environment | {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy}
        process = subprocess.Popen([program(), "serve"], env=offline, stdout=log, stderr=log)
        try:
            server = Server(environment, folder / "models", folder / "log")
            _wait_for(server, process)
            yield server
        finally:
            process.terminate()  # It stops its runners too.
            process.wait(60)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_for(server: Server, process: subprocess.Popen) -> None:
    url, deadline = f"http://{server.environment['OLLAMA_HOST']}", time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx2.TransportError):
            httpx2.get(url, timeout=120, trust_env=False)
            return
        time.sleep(0.05)
    raise RuntimeError(f"Ollama did not start:\n{server.log.read_text()[-3000:]}")
