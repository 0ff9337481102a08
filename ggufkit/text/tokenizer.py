"""The tokenizer that a GGUF describes, run by the `tokenizers` library."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ggufkit.container.model import Outline
from ggufkit.errors import InputError
from ggufkit.text.descriptions import describe
from ggufkit.text.seams import Continued, Seams
from ggufkit.text.vocabulary import Vocabulary

Tokens = NDArray[np.int32]

# A private character that joins with no other. Put before a piece that continues a text, it takes
# the space that SentencePiece adds, and its ids are then dropped.
_DECOY = "\U0010fffd"


class Tokenizer:
    """Gives the ids that llama.cpp gives, with special tokens recognised in the text.

    `file` is a tokenizer.json to use instead of the model's own description.
    """

    def __init__(
        self, model: Outline, file: Path | None = None, threads: int | None = None
    ) -> None:
        self.model, self._file, self._threads = model, file, threads
        self._words = Vocabulary(model)
        self.vocabulary = self._words.tokens
        self.seams = Seams(self._words)
        self.prefix: list[int] = []  # what llama.cpp puts before every prompt
        if self._words.adds_bos:
            bos = self._words.id_of("bos")
            self.prefix = [self._words.keys.integer("bos_token_id", bos)]

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text opens a document, unless it is `Continued` from a cut at one of `seams`."""
        decoyed = [isinstance(text, Continued) and self._words.adds_space for text in texts]
        pairs = zip(texts, decoyed, strict=True)
        prepared = [_DECOY * decoy + self._words.stripped(text) for text, decoy in pairs]
        encoded = self._engine.encode_batch(prepared, add_special_tokens=False)
        arrays = [np.array(each.ids, np.int32) for each in encoded]
        if self._last_step:
            arrays = list(map(self._last_step, arrays))
        skipped = len(self.encode(_DECOY)) if any(decoyed) else 0
        return [ids[skipped * decoy :] for ids, decoy in zip(arrays, decoyed, strict=True)]

    def decode(self, ids: Iterable[int]) -> str:
        """The tokens' text, as it continues an earlier one: a space at its start is kept."""
        return str(self._engine.decode([int(each) for each in ids], skip_special_tokens=False))

    def special(self, role: str) -> str:
        """The text of the `bos`, `eos` or `padding` token; empty if there is none."""
        token = self._words.id_of(role)
        return "" if token is None else self.vocabulary[token]

    @functools.cached_property
    def _engine(self) -> Any:
        # Built on first use, so that a corpus of token ids works with any tokenizer.
        description = self._from_file(self._file) if self._file else self._from_model()
        library: Any = tokenizers
        if self._threads:
            library.set_max_threads(self._threads)
        try:
            engine = library.Tokenizer.from_str(json.dumps(description)).compile()
        except Exception as error:  # the library raises nothing narrower
            raise InputError(
                f"the tokenizer in {self._file or self.model.path} cannot be built: {error}. "
                "Pass the model's own tokenizer.json with --tokenizer"
            ) from None
        if self._file:
            self._require_same_vocabulary(engine.get_vocab())
        return engine

    @functools.cached_property
    def _last_step(self) -> Callable[[Tokens], Tokens] | None:
        if self._file or not self._words.unranked:
            return None
        from ggufkit.text.unranked import LeftmostMerges  # brings in numba

        return LeftmostMerges(self._words)

    def _from_file(self, file: Path) -> dict[str, Any]:
        try:
            return {**json.loads(file.read_bytes()), "truncation": None, "padding": None}
        except (ValueError, TypeError):
            message = f"{file} is not a tokenizer.json. Take that file from the model's repository"
            raise InputError(message) from None

    def _require_same_vocabulary(self, ids: dict[str, int]) -> None:
        ours = self.vocabulary
        same = sum(i < len(ours) and ours[i] == token for token, i in ids.items())
        # Converters respell a few added tokens, so demand nearly all.
        if same < 0.95 * len(ids):
            raise InputError(
                f"{self._file} belongs to another model: only {same:,} of its {len(ids):,} tokens "
                f"have the same id in {self.model.path}. Use this model's tokenizer.json"
            )

    def _from_model(self) -> dict[str, Any]:
        return describe(self._words)
