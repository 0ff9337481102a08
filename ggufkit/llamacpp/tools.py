"""Run the llama.cpp programs that `--engine DIR` names, and read what they print.

`validate` has one of them load a model. `verify` takes its figures from llama-perplexity when the
reference runner cannot run the model.
"""

import logging
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ggufkit.bridge.library import bridge_environment
from ggufkit.container.atomic import require_room
from ggufkit.errors import InputError, ModelError, OutputError
from ggufkit.llamacpp.programs import require_preloadable

# For each kind of file, the program and arguments that load it, run it briefly, and end. Given no
# probabilities to compare with, llama-perplexity ends after warming up, and so it suits the kinds
# that predict no token.
LOAD_COMMANDS = {
    "model": ("completion", "-c", "256", "-p", "a", "-n", "1", "-no-cnv"),
    "embedder": ("perplexity", "-b", "512", "--kl-divergence"),
    "reranker": ("perplexity", "-b", "512", "--kl-divergence"),
}
KLD_RESOLUTION = 1e-4  # llama-perplexity keeps the original's probabilities in 16 bits.
_SUBFOLDERS = (".", "bin", "build/bin")  # Those of a release, an installation and a source tree.
_ERROR_LINE = re.compile(r"error|failed|assert|what\(\)|^[\d.]+ E ", re.IGNORECASE)
_LEAST_SCORED = 100  # llama-perplexity gives no statistics for fewer tokens.
_BASE_HEADER = struct.Struct("<8s3i")  # A magic word, the context, the vocabulary and the chunks.
_FIGURES = {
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
    """Find and run llama.cpp's programs in a folder, an installation or a source tree."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads

    def require(self, name: str) -> str:
        """Return the path of the program llama-`name`, or refuse a folder that lacks it."""
        places = os.pathsep.join(str((self._folder / each).absolute()) for each in _SUBFOLDERS)
        if not (found := shutil.which(f"llama-{name}", path=places)):
            raise InputError(
                f"--engine {self._folder} has no llama-{name}",
                "Name the folder that holds llama.cpp's programs",
            )
        return found

    def run(self, model: Path, paged: bool, name: str, *arguments: object) -> str:
        """Run a program on a model, through the bridge if it is paged, and return its output."""
        words = self.require(name), "-m", model.absolute(), "-t", self._threads, *arguments
        command = [*map(str, words), "--no-repack"]  # Repacking would need RAM for all weights.
        if paged:
            require_preloadable(command)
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
            cause = f"{_first_error(done.stdout)} (exit code {done.returncode})"
            raise ModelError("engine.refused", f"{command[0]} cannot run {model}: {cause}")
        return done.stdout


class Perplexity:
    """Run llama-perplexity on a text, to save one model's probabilities and score others on them.

    `source` is the text's name for messages, and `vocabulary` the number of tokens in the model."""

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

        printed = run()
        if short := re.search(r"tokenizes to only (\d+)", printed):  # It wants two whole contexts.
            self._context = int(short[1]) // 2
            self._count_scored(2, self._context)
            printed = run()
        if not (self._base.exists() and self._base.stat().st_size >= _BASE_HEADER.size):
            raise ModelError("engine.refused", f"llama-perplexity failed: {_first_error(printed)}")
        with self._base.open("rb") as file:
            _, context, vocabulary, chunks = _BASE_HEADER.unpack(file.read(_BASE_HEADER.size))
        self._scored = self._count_scored(chunks, context)
        if self._base.stat().st_size < 2 * vocabulary * self._scored:
            raise OutputError(
                f"{self._base.parent} has no room for the original's probabilities",
                "Set TMPDIR to a folder that has, or lower --tokens",
            )

    def compare(self, model: Path, paged: bool, table: Path | None = None) -> dict[str, Any]:
        """Return a model's divergence from the base. `table` is a file to pass with --ple."""
        own_table = ("--ple", table.absolute()) if table else ()
        printed = self._run(model, paged, "--kl-divergence", *own_table)
        matches = {name: re.search(pattern, printed) for name, pattern in _FIGURES.items()}
        figures = {name: float(match[1]) for name, match in matches.items() if match}
        if len(figures) < len(_FIGURES) or "inconsistent vocabulary" in printed:
            cause = _first_error(printed)
            raise ModelError("engine.refused", f"llama-perplexity did not score it: {cause}")
        figures["top1_agreement"] /= 100
        return {"tokens": self._scored, "context": self._context, **figures}

    def _run(self, model: Path, paged: bool, *arguments: object) -> str:
        log.info("running %s in llama-perplexity", model)
        # With a larger batch than one chunk, it would hold the logits of 2,048 tokens at once.
        sizes = "-c", self._context, "-b", min(self._context, 2048)
        base = "--kl-divergence-base", self._base
        return self._tools.run(model, paged, "perplexity", *sizes, *base, *arguments)

    def _count_scored(self, chunks: int, context: int) -> int:
        """Return how many tokens it scores, in each chunk's second half, and refuse too few."""
        if (scored := chunks * max(context - 1 - context // 2, 0)) < _LEAST_SCORED:
            raise InputError(
                f"only {scored} tokens of {self._source} would be scored, and llama-perplexity "
                f"needs {_LEAST_SCORED}",
                "Give a longer --text, or more --tokens",
            )
        return scored


def _first_error(output: str) -> str:
    """Return the line with the first error, since later errors are its consequences."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["it said nothing"]
    return re.sub(r"^[\d.]+ [EW] ", "", next(filter(_ERROR_LINE.search, lines), lines[-1]))
