"""Run the llama.cpp programs in the directory given by `--engine`, and parse their output.

`validate` uses one to test that a model loads. `verify` measures KL divergence with
llama-perplexity when ggufkit's own runner cannot run the model, and gets embeddings and greedy
answers from llama-server.
"""

import contextlib
import logging
import os
import re
import secrets
import shutil
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ggufkit.bridge.library import bridge_environment
from ggufkit.container.atomic import require_room
from ggufkit.errors import InputError, ModelError, OutputError
from ggufkit.llamacpp import flags
from ggufkit.llamacpp.programs import PROGRAM_FOLDERS, require_shared_ggml

# For each kind of file, the program and arguments that load it, run it briefly, and exit. Without a
# file of base probabilities, llama-perplexity exits after its warmup, which suits models that do
# not generate tokens.
LOAD_COMMANDS = {
    "model": ("completion", "-c", "256", "-p", "a", "-n", "1", "-no-cnv"),
    "embedder": ("perplexity", "-b", "512", "--kl-divergence"),
    "reranker": ("perplexity", "-b", "512", "--kl-divergence"),
}
KLD_RESOLUTION = 1e-4  # llama-perplexity keeps the original's probabilities in 16 bits.
_ERROR_LINE = re.compile(r"error|failed|assert|what\(\)|^[\d.]+ E ", re.IGNORECASE)
# A user's settings for their own server, such as TLS or a draft model, must not reach ours. Those
# that place the weights on devices are kept.
_SERVER_SETTING = re.compile(r"LLAMA_ARG_(?!.*(GPU|DEVICE|MOE|TENSOR|SPLIT|FIT))")
_NO_CACHES = {flags.PROMPT_CACHE.variable: "0", flags.CHECKPOINTS.variable: "0"}
_ATTEMPTS = 4
_MIN_SCORED_TOKENS = 100  # llama-perplexity gives no statistics for fewer tokens.
# The header of a --kl-divergence-base file: magic, context length, vocabulary size, chunk count.
_BASE_HEADER = struct.Struct("<8s3i")
_STATISTICS = {
    "mean_kld": r"Mean\s+KLD:\s*(\S+)",
    "kld_error": r"Mean\s+KLD:\s*\S+ \S+\s*(\S+)",
    "p99_kld": r"99\.0%\s+KLD:\s*(\S+)",
    "top1_agreement": r"Same top p:\s*(\S+)",
    "original_perplexity": r"Mean PPL\(base\)\s*:\s*(\S+)",
    "perplexity": r"Mean PPL\(Q\)\s*:\s*(\S+)",
    "perplexity_ratio": r"Mean PPL\(Q\)/PPL\(base\)\s*:\s*(\S+)",
}
log = logging.getLogger(__name__)


class ToolFolder:
    """Finds and runs llama.cpp's programs in a release, install prefix or source directory."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads

    def require(self, name: str) -> str:
        """Return the path of the program llama-`name`, or raise InputError if it is missing."""
        places = os.pathsep.join(str((self._folder / each).absolute()) for each in PROGRAM_FOLDERS)
        if not (found := shutil.which(f"llama-{name}", path=places)):
            raise InputError(
                f"--engine {self._folder} has no llama-{name}",
                "Name the folder that holds llama.cpp's programs",
            )
        return found

    def run(self, model: Path, paged: bool, name: str, *arguments: object) -> str:
        """Run llama-`name` on a model, preloading the bridge if `paged`, and return its output."""
        command = self._command(model, paged, name, *arguments)
        done = subprocess.run(
            command,
            env={**os.environ, **(bridge_environment() if paged else {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            cause = f"{first_error(done.stdout)} (exit code {done.returncode})"
            raise ModelError("engine.refused", f"{command[0]} cannot run {model}: {cause}")
        return done.stdout

    @contextlib.contextmanager
    def serve(self, model: Path, paged: bool, *arguments: object) -> Iterator[Callable[..., Any]]:
        """Start llama-server on a free loopback port, and yield `post(endpoint, **request)`, which
        returns the JSON reply. It has one slot, since batching makes results depend on timing."""
        import httpx2

        log.info("running %s in llama-server", model)
        with socket.create_server(("127.0.0.1", 0)) as unused:
            host, port = unused.getsockname()
        listening = "--host", host, "--port", port, "--parallel", 1
        command = self._command(model, paged, "server", *listening, *arguments)
        key = secrets.token_hex()  # It keeps this machine's other users out.
        variables = {k: v for k, v in os.environ.items() if not _SERVER_SETTING.match(k)}
        variables |= {"LLAMA_API_KEY": key, **_NO_CACHES, **(bridge_environment() if paged else {})}

        def post(endpoint: str, **request: object) -> Any:
            while process.poll() is None:
                # While the model loads, the server first does not listen, and then answers 503.
                with contextlib.suppress(httpx2.TransportError):
                    if (reply := client.post(endpoint, json=request)).is_success:
                        return reply.json()
                    if reply.status_code != httpx2.codes.SERVICE_UNAVAILABLE:
                        cause = f"llama-server answered {reply.status_code} for {model}"
                        raise ModelError("engine.refused", f"{cause}: {reply.text[:300]}")
                time.sleep(0.05)
            output.seek(0)
            cause = f"{first_error(output.read())} (exit code {process.returncode})"
            raise ModelError("engine.refused", f"{command[0]} cannot run {model}: {cause}")

        url, headers = f"http://{host}:{port}", {"Authorization": f"Bearer {key}"}
        with (
            tempfile.TemporaryFile("w+", errors="replace") as output,
            httpx2.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as client,
            subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            ) as process,
        ):
            try:
                yield post
            finally:
                process.kill()

    def _command(self, model: Path, paged: bool, name: str, *arguments: object) -> list[str]:
        argv = self.require(name), "-m", model.absolute(), "-t", self._threads, *arguments
        command = [*map(str, argv), "--no-repack"]  # Repacking would need RAM for all weights.
        if paged:
            require_shared_ggml(command)
        return command


class Perplexity:
    """Measure the KL divergence between models with llama-perplexity.

    `save_base` stores the original model's probabilities in a temporary directory, and `compare`
    scores another model against them. `source` names the text in messages, `tokens` is how much of
    it to use, and `vocabulary` is the vocabulary size.
    """

    def __init__(
        self, tools: ToolFolder, text: str, source: Path, tokens: int, context: int, vocabulary: int
    ) -> None:
        self._tools, self._source, self._tokens = tools, source, tokens
        self._context, self._scored = min(context, tokens), 0
        require_room(
            Path(tempfile.gettempdir()),
            vocabulary * tokens,  # Half of the tokens get an f16 for each entry of the vocabulary.
            "keeping the original's probabilities",
            "Set TMPDIR to a folder that has room, or lower --tokens",
        )
        self._scratch = tempfile.TemporaryDirectory(prefix="ggufkit-")
        self._text, self._base = Path(self._scratch.name, "text"), Path(self._scratch.name, "base")
        self._text.write_bytes(text.encode())

    def close(self) -> None:
        self._scratch.cleanup()

    def save_base(self, model: Path, paged: bool) -> None:
        def run() -> str:
            chunks = self._tokens // self._context
            return self._run(model, paged, "-f", self._text, "--chunks", chunks)

        output = run()
        # llama-perplexity needs two full contexts of text, so retry a short text with less context.
        if short := re.search(r"tokenizes to only (\d+)", output):
            self._context = int(short[1]) // 2
            self._count_scored(2, self._context)
            output = run()
        if not (self._base.exists() and self._base.stat().st_size >= _BASE_HEADER.size):
            raise ModelError("engine.refused", f"llama-perplexity failed: {first_error(output)}")
        with self._base.open("rb") as file:
            _, context, vocabulary, chunks = _BASE_HEADER.unpack(file.read(_BASE_HEADER.size))
        self._scored = self._count_scored(chunks, context)
        if self._base.stat().st_size < 2 * vocabulary * self._scored:
            raise OutputError(
                f"{self._base.parent} has no room for the original's probabilities",
                "Set TMPDIR to a folder that has, or lower --tokens",
            )

    def compare(self, model: Path, paged: bool, table: Path | None = None) -> dict[str, Any]:
        """Return KL divergence and perplexity statistics. `table` is a file to pass with --ple."""
        table_flag = ("--ple", table.absolute()) if table else ()
        # On a busy machine, llama-perplexity can exit before its log thread has printed the end.
        for _ in range(_ATTEMPTS):
            output = self._run(model, paged, "--kl-divergence", *table_flag)
            matches = {name: re.search(pattern, output) for name, pattern in _STATISTICS.items()}
            if all(matches.values()):
                break
        statistics = {name: float(match[1]) for name, match in matches.items() if match}
        if len(statistics) < len(_STATISTICS) or "inconsistent vocabulary" in output:
            cause = first_error(output)
            raise ModelError("engine.refused", f"llama-perplexity did not score it: {cause}")
        statistics["top1_agreement"] /= 100
        return {"tokens": self._scored, "context": self._context, **statistics}

    def _run(self, model: Path, paged: bool, *arguments: object) -> str:
        log.info("running %s in llama-perplexity", model)
        # Limit the batch to one chunk. Otherwise the logits of 2,048 tokens are kept in memory.
        sizes = "-c", self._context, "-b", min(self._context, 2048)
        base = "--kl-divergence-base", self._base
        return self._tools.run(model, paged, "perplexity", *sizes, *base, *arguments)

    def _count_scored(self, chunks: int, context: int) -> int:
        """Count the scored tokens, which are each chunk's second half. Raise if too few."""
        if (scored := chunks * max(context - 1 - context // 2, 0)) < _MIN_SCORED_TOKENS:
            raise InputError(
                f"only {scored} tokens of {self._source} would be scored, and llama-perplexity "
                f"needs {_MIN_SCORED_TOKENS}",
                "Give a longer --text, or more --tokens",
            )
        return scored


def first_error(output: str) -> str:
    """Return the line with the first error, since later errors are its consequences."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["it said nothing"]
    return re.sub(r"^[\d.]+ [EW] ", "", next(filter(_ERROR_LINE.search, lines), lines[-1]))
