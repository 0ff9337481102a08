"""Behaviour as the user's llama-perplexity measures it, for models that the runner cannot run."""

import logging
import math
import re
import struct
import tempfile
from pathlib import Path

from ggufkit.check.engine import Engine, complaint_in
from ggufkit.check.scores import Divergence
from ggufkit.container.atomic import require_room
from ggufkit.container.model import Model
from ggufkit.container.tensors import is_table_only
from ggufkit.decoding import is_text, open_text
from ggufkit.errors import InputError, ModelError, OutputError, UsageError
from ggufkit.text import records
from ggufkit.text.corpus import STDIN, Corpus

_CHARACTERS_PER_TOKEN = 32  # more than any text has
_LEAST_SCORED = 100  # tokens; llama-perplexity gives no statistics for fewer
_RESOLUTION = 1e-4  # of a KL divergence: the original's probabilities are kept in 16 bits
_HEADER = struct.Struct("<8s3i")  # of that file: a mark, the context, the vocabulary, the chunks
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


class ByEngine:
    name = "llama-perplexity"

    def __init__(
        self, engine: Engine, original: Model, corpus: Corpus, tokens: int, context: int
    ) -> None:
        self._engine, self._original, self._tokens = engine, original, tokens
        self._context, self._source = min(context, tokens), corpus.paths[0]
        plain = _plain_text(corpus, _CHARACTERS_PER_TOKEN * 2 * tokens)
        vocabulary = original.metadata.get("tokenizer.ggml.tokens")
        require_room(  # for an f16 for each token of the vocabulary, in half of the places
            Path(tempfile.gettempdir()), (vocabulary.count if vocabulary else 0) * tokens,
            "keeping the original's probabilities",
            "Set TMPDIR to a folder that has room, or lower --tokens",
        )  # fmt: skip
        self._scratch = tempfile.TemporaryDirectory(prefix="ggufkit-")
        self._text, self._base = (Path(self._scratch.name, each) for each in ("text", "base"))
        self._text.write_bytes(plain.encode())
        self._scored = 0

    def close(self) -> None:
        self._scratch.cleanup()

    def run_original(self) -> None:
        said = self._write_base()
        if short := re.search(r"tokenizes to only (\d+)", said):  # it wants two whole contexts
            self._context = int(short[1]) // 2
            self._require_enough(2 * _scored_in(self._context))
            said = self._write_base()
        if not (self._base.exists() and self._base.stat().st_size >= _HEADER.size):
            raise ModelError("engine.refused", f"llama-perplexity failed: {complaint_in(said)}")
        with self._base.open("rb") as file:
            _, context, vocabulary, chunks = _HEADER.unpack(file.read(_HEADER.size))
        self._scored = chunks * _scored_in(context)
        self._require_enough(self._scored)
        if self._base.stat().st_size < 2 * vocabulary * self._scored:
            raise OutputError(
                f"{self._base.parent} has no room for the original's probabilities",
                "Set TMPDIR to a folder that has, or lower --tokens",
            )

    def measure(self, output: Model) -> Divergence:
        if is_table_only(output):
            said = self._run(self._original, "--kl-divergence", "--ple", output.path.absolute())
        else:
            said = self._run(output, "--kl-divergence")
        figures = {name: re.search(pattern, said) for name, pattern in _FIGURES.items()}
        measures = {name: float(match[1]) for name, match in figures.items() if match}
        if len(measures) < len(_FIGURES) or "inconsistent vocabulary" in said:
            cause = complaint_in(said)
            raise ModelError("engine.refused", f"llama-perplexity did not score it: {cause}")
        measures["top1_agreement"] /= 100
        sizes = {"tokens": self._scored, "context": self._context}
        unseen: dict[str, object] = {"first_diverging_layer": None, "layer_errors": []}
        same = math.isclose(measures["mean_kld"], 0, abs_tol=_RESOLUTION)
        return Divergence(same, sizes | measures | unseen)

    def _write_base(self) -> str:
        chunks = self._tokens // self._context
        return self._run(self._original, "-f", self._text, "--chunks", chunks)

    def _run(self, model: Model, *words: object) -> str:
        log.info("running %s in llama-perplexity", model.path)
        # One chunk at a time, or it holds the logits of 2,048 tokens at once.
        sizes = "-c", self._context, "-b", min(self._context, 2048)
        return self._engine.run(
            model, "perplexity", *sizes, "--kl-divergence-base", self._base, *words
        )

    def _require_enough(self, scored: int) -> None:
        if scored < _LEAST_SCORED:
            raise InputError(
                f"only {scored} tokens of {self._source} would be scored, and llama-perplexity "
                f"needs {_LEAST_SCORED}",
                "Give a longer --text, or more --tokens",
            )


def _scored_in(context: int) -> int:
    return max(context - 1 - context // 2, 0)


def _plain_text(corpus: Corpus, characters: int) -> str:
    """llama-perplexity tokenizes by itself, and knows neither records nor chats."""
    path = corpus.paths[0]
    if corpus.field or corpus.tokenizer_file:
        raise UsageError("--field and --tokenizer do not reach llama-perplexity", "Leave them out")
    if path != STDIN and not path.is_dir():
        with path.open("rb") as raw:
            if is_text(raw.peek(), corpus.encoding):
                text = open_text(raw, path, corpus.encoding).read(characters)
                if not records.looks_like_records(text, None):
                    return text
    raise InputError(
        f"llama-perplexity reads one file of plain text, and {path} is none", "Give one"
    )
