"""The tokenizer that a GGUF describes, run by the `tokenizers` library."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ggufkit.container.model import Structure
from ggufkit.errors import InputError
from ggufkit.text.descriptions import describe
from ggufkit.text.escaping import ESCAPE, pattern_of
from ggufkit.text.seams import Continued, Seams
from ggufkit.text.vocabulary import Vocabulary

Tokens = NDArray[np.int32]

# A private character that joins with no other. Put before a piece that continues a text, it takes
# the space that SentencePiece adds, and its ids are then dropped.
_DECOY = "\U0010fffd"


class Tokenizer:
    """Gives the ids that llama.cpp gives, with control tokens recognised in all but plain text.

    `file` is a tokenizer.json to use instead of the model's own description.
    """

    def __init__(
        self, model: Structure, file: Path | None = None, threads: int | None = None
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

    def encode_all(self, texts: Sequence[str], plain: bool = False) -> list[Tokens]:
        """Each text opens a document, unless it is `Continued` from a cut at one of `seams`.

        In `plain` text, the spelling of a control token is only text, as it is to llama-imatrix.
        """
        if plain:
            return self._encoded(texts, plain)
        usual = iter(self._encoded([text for text in texts if ESCAPE not in text], plain))
        return [self._with_escapes(text) if ESCAPE in text else next(usual) for text in texts]

    def _with_escapes(self, text: str) -> Tokens:
        """What lies between the control tokens that are not escaped is plain text."""
        parts = self._control_pattern.split(self._words.stripped(text, plain=False))
        between = [part.replace(ESCAPE, "") for part in parts[::2]]
        between[0] = Continued(between[0]) if isinstance(text, Continued) else between[0]
        arrays = self._encoded(between, plain=True)
        for i, token in enumerate(parts[1::2]):
            arrays[i] = np.append(arrays[i], np.int32(self._words.ids[token]))
        return np.concatenate(arrays)

    def _encoded(self, texts: Sequence[str], plain: bool) -> list[Tokens]:
        if not texts:
            return []
        decoyed = [isinstance(text, Continued) and self._words.adds_space for text in texts]
        prepared = [
            (_DECOY if decoy else "") + self._words.stripped(text, plain)
            for text, decoy in zip(texts, decoyed, strict=True)
        ]
        encoded = self._engine.encode_batch(
            prepared, add_special_tokens=False, encode_special_tokens=plain
        )
        arrays = [np.array(each.ids, np.int32) for each in encoded]
        if self._last_step:
            arrays = list(map(self._last_step, arrays))
        skipped = len(self.encode(_DECOY)) if any(decoyed) else 0
        return [ids[skipped * decoy :] for ids, decoy in zip(arrays, decoyed, strict=True)]

    def decode(self, ids: Iterable[int]) -> str:
        """The tokens' text, as it continues an earlier one: a space at its start is kept."""
        return str(self._engine.decode([int(each) for each in ids], skip_special_tokens=False))

    def special(self, role: str) -> str:
        """The text of the `bos`, `eos`, `unknown` or `padding` token; empty if there is none."""
        token = self._words.id_of(role)
        return "" if token is None else self.vocabulary[token]

    def id_of(self, role: str) -> int | None:
        return self._words.id_of(role)

    @property
    def controls(self) -> frozenset[str]:
        return self._words.controls

    @property
    def control_ids(self) -> set[int]:
        return {self._words.ids[token] for token in self.controls}

    def opens_with_control(self, text: str) -> bool:
        """Whether it starts as a prompt that is already laid out does, with BOS or a turn."""
        match = self._control_pattern.match(text)
        others = {self.special("eos"), self.special("unknown")} - {self.special("bos")}
        return match is not None and match[0] not in others

    @functools.cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({pattern_of(self.controls).pattern})")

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
                f"the tokenizer in {self._file or self.model.path} cannot be built: {error}",
                "Pass the model's own tokenizer.json with --tokenizer",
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
                f"have the same id in {self.model.path}",
                "Use this model's tokenizer.json",
            )

    def _from_model(self) -> dict[str, Any]:
        return describe(self._words)
