"""The text that `verify` runs. It is read once, and only if some level needs it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ggufkit.check.findings import PRIVATE_TEXT
from ggufkit.container.model import Model
from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.kernels import Array
from ggufkit.text.corpus import SAMPLE_TEXT, Corpus, as_prompts, first_tokens
from ggufkit.text.tokenizer import Tokenizer

_LEAST_TOKENS = 8
_WINDOWS, _WINDOW_TOKENS = 4, 128


@dataclass(frozen=True)
class Passage:
    original: Model
    corpus: Corpus
    tokens: int  # to run for the behaviour level
    context: int
    public: bool
    job: Job

    @property
    def name(self) -> str | None:
        """What a report may call the text. It is None for the built-in one."""
        if (path := self.corpus.paths[0]) == SAMPLE_TEXT:
            return None
        return path.name if self.public else PRIVATE_TEXT

    def chunks(self) -> Array:
        """The first tokens as [sequence, token], cut as llama-perplexity cuts them."""
        return self._cut(self._ids[: self.tokens], self.context)

    def windows(self) -> Array:
        """A few short sequences from evenly spaced places, as [sequence, token]."""
        windows = self._cut(self._ids, _WINDOW_TOKENS)
        count = min(len(windows), _WINDOWS)
        return windows[np.arange(count) * len(windows) // count]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.original, self.corpus.tokenizer_file)

    @cached_property
    def _ids(self) -> Array:
        wanted = max(self.tokens, _WINDOWS * _WINDOW_TOKENS)
        return first_tokens(self.corpus, self._tokenizer, wanted, self.job)

    def _cut(self, ids: Array, length: int) -> Array:
        """A text shorter than `length` makes one short sequence."""
        if len(ids) < _LEAST_TOKENS:
            path = self.corpus.paths[0]
            raise InputError(f"{path} has only {len(ids)} tokens", "Give a longer --text")
        length = min(length, len(ids))
        sequences = ids[: len(ids) // length * length].reshape(-1, length).copy()
        return as_prompts(sequences, self._tokenizer.prefix)
