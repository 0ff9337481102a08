"""The byte-level BPE tokenizer that a GGUF describes, run by the `tokenizers` library."""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ggufkit.container.model import Outline
from ggufkit.errors import InputError, UsageError
from ggufkit.text.splitting import SPLITTINGS, Splitting

Tokens = NDArray[np.int32]

_SPECIAL_KINDS = (2, 3, 4)  # unknown, control and user-defined tokens are matched whole, first
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


class Tokenizer:
    """Gives the ids that llama.cpp gives, with special tokens recognised in the text.

    `file` is a tokenizer.json to use instead of the model's own description.
    """

    def __init__(
        self, model: Outline, file: Path | None = None, threads: int | None = None
    ) -> None:
        self.model, self._file, self._threads = model, file, threads
        self._keys = model.keys.under("tokenizer.ggml")
        self.vocabulary = self._keys.texts("tokens")
        splitting = SPLITTINGS.get(self._keys.text("pre", ""))
        adds_bos = self._keys.flag("add_bos_token", bool(splitting and splitting.adds_bos))
        # What llama.cpp puts before every prompt.
        self.prefix = [self._keys.integer("bos_token_id")] if adds_bos else []

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = self._engine.encode_batch(texts, add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encoded]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._engine.decode([int(each) for each in ids], skip_special_tokens=False))

    def special(self, role: str) -> str:
        """The text of the `bos`, `eos` or `padding` token; empty if there is none."""
        token = self._keys.integer(f"{role}_token_id", -1)
        return self.vocabulary[token] if 0 <= token < len(self.vocabulary) else ""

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

    def _splitting(self) -> Splitting:
        family, name = self._keys.text("model", "none"), self._keys.text("pre", "default")
        if family != "gpt2" or name not in SPLITTINGS:
            unknown = f"pre-tokenizer {name!r}" if family == "gpt2" else f"tokenizer {family!r}"
            raise UsageError(
                f"{self.model.path} uses the {unknown}, which ggufkit does not know. "
                "Pass the model's tokenizer.json with --tokenizer"
            )
        return SPLITTINGS[name]

    def _from_model(self) -> dict[str, Any]:
        splitting = self._splitting()
        ids = {token: i for i, token in enumerate(self.vocabulary)}
        pairs = (merge.partition(" ")[::2] for merge in self._keys.texts("merges"))
        kinds = zip(self.vocabulary, self._keys.integers("token_type", []), strict=False)
        exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in splitting.patterns
        ]
        return {
            "version": "1.0",
            "added_tokens": [
                {"id": ids[token], "content": token, "special": True, **exact}
                for token, kind in kinds
                if kind in _SPECIAL_KINDS and token
            ],
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [*splits, {**_BYTE_LEVEL, "use_regex": False}],
            },
            "decoder": _BYTE_LEVEL,
            "model": {
                "type": "BPE",
                "vocab": ids,
                "merges": [[a, b] for a, b in pairs if a in ids and b in ids and a + b in ids],
                "ignore_merges": splitting.whole_words,
            },
        }
