"""Tokenize text as llama.cpp does, using Hugging Face's `tokenizers` library.

A GGUF's tokenizer keys are translated to a tokenizer.json, from which that library builds one.
"""

import base64
import functools
import json
import operator
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ggufkit.container.model import Structure
from ggufkit.errors import InputError, UsageError
from ggufkit.text.vocabulary import NORMAL, PRE_TOKENIZERS, SPACE, UNUSED, TokenizerSpec

Tokens = NDArray[np.int32]
Json = dict[str, Any]

PIECE = 1 << 16  # A long text is tokenized in pieces of about this many characters.
# A control token with this Unicode noncharacter inside it is tokenized as plain text. It separates
# a token that a chat message merely quotes from one that the chat template printed.
ESCAPE = "\ufdd0"

# SentencePiece adds a space before every text, but a piece that continues a text must not get one.
# So this private-use character, which merges with nothing, is put first, and its ids are dropped.
_SPACE_GUARD = "\U0010fffd"
# Every pre-tokenizer has a word boundary after a letter or digit, and before white space or a
# Chinese comma or full stop.
_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n\uff0c\u3002])", re.DOTALL)
_NOT_A_BYTE = re.compile("[^!-~\xa1-\xac\xae-\u0143]")  # not in GPT-2's alphabet for bytes


class _Continuation(str):
    """A piece of text after the first of its document, which therefore gets no leading space."""


class Tokenizer(TokenizerSpec):
    """Encodes and decodes text for a GGUF model. `file` is a tokenizer.json to use instead."""

    def __init__(
        self, model: Structure, file: Path | None = None, threads: int | None = None
    ) -> None:
        super().__init__(model)
        self._file, self._threads = file, threads
        self._splits_words = self.family not in ("llama", "gemma4")

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str], plain: bool = False) -> list[Tokens]:
        """Return the ids of each text, which is a whole document or a piece from `read_pieces`.

        With `plain`, control tokens such as </s> are not parsed but tokenized as ordinary text, as
        llama-imatrix does.
        """
        if plain:
            return self._encode(texts, plain)
        unescaped = iter(self._encode([text for text in texts if ESCAPE not in text], plain))
        return [self._encode_escaped(text) if ESCAPE in text else next(unescaped) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of token ids. A leading space is kept, as if they continued a text."""
        return str(self._backend.decode([int(each) for each in ids], skip_special_tokens=False))

    def read_pieces(self, stream: IO[str], size: int = PIECE) -> Iterator[str]:
        """Yield a long text in pieces of about `size` characters, cut only between tokens.

        Encoding the pieces with `encode_all` gives the same ids as encoding the whole text.
        """
        rest, piece = "", str
        while len(text := rest + stream.read(size)) == len(rest) + size:
            end = self._last_safe_cut(text)
            yield piece(text[:end])
            rest, piece = text[end:], _Continuation
        if text:
            yield piece(text)

    def _last_safe_cut(self, text: str) -> int:
        """Return the last offset in `text` that no token can span.

        If there is none, return the text's length, although a cut there may change the tokens.
        """
        end = len(text)
        while end := self._possible_cut_before(text, end):
            inside_token = text[end - 1 : end + 1].replace(" ", SPACE) in self._joined_pairs
            # Do not cut after a special token, which may add or strip spaces after itself.
            if not inside_token and not text.endswith(self.specials, 0, end):
                return end
        return len(text)

    def _possible_cut_before(self, text: str, end: int) -> int:
        """Return the last offset before `end` that is worth testing as a cut, or 0 for none."""
        if self._splits_words:
            match = _LAST_WORD_END.match(text, 0, end)
            return match.end() if match else 0
        end -= 1
        while end > 0 and text[end - 1].isspace():  # A special token may strip this space.
            end -= 1
        return end

    @functools.cached_property
    def _joined_pairs(self) -> set[str]:
        """The pairs of characters that are adjacent inside some token, and so must not be cut.

        With a pre-tokenizer only special tokens count, since no other token spans two words.
        """
        tokens = self.specials if self._splits_words else self.vocabulary
        spelled = (token.replace(" ", SPACE) for token in tokens)
        return {pair for token in spelled for pair in map(operator.add, token, token[1:])}

    def _encode_escaped(self, text: str) -> Tokens:
        """Split a text at its unescaped control tokens, and encode the rest as plain text."""
        parts = self.control_pattern.split(self.strip_beside_specials(text, plain=False))
        between = [part.replace(ESCAPE, "") for part in parts[::2]]
        if isinstance(text, _Continuation):
            between[0] = _Continuation(between[0])
        arrays = self._encode(between, plain=True)
        for i, token in enumerate(parts[1::2]):
            arrays[i] = np.append(arrays[i], np.int32(self.ids[token]))
        return np.concatenate(arrays)

    def _encode(self, texts: Sequence[str], plain: bool) -> list[Tokens]:
        if not texts:
            return []
        guarded = [isinstance(text, _Continuation) and self.adds_space for text in texts]
        prepared = [
            (_SPACE_GUARD if guard else "") + self.strip_beside_specials(text, plain)
            for text, guard in zip(texts, guarded, strict=True)
        ]
        encoded = self._backend.encode_batch(
            prepared, add_special_tokens=False, encode_special_tokens=plain
        )
        arrays = [np.array(each.ids, np.int32) for each in encoded]
        if self._merge_leftmost:
            arrays = list(map(self._merge_leftmost, arrays))
        skipped = len(self.encode(_SPACE_GUARD)) if any(guarded) else 0
        return [ids[skipped:] if guard else ids for ids, guard in zip(arrays, guarded, strict=True)]

    @functools.cached_property
    def _merge_leftmost(self) -> Callable[[Tokens], Tokens] | None:
        if self._file or not self.unranked:
            return None
        from ggufkit.text.unranked import leftmost_merger  # This imports numba.

        return leftmost_merger(self)

    @functools.cached_property
    def _backend(self) -> Any:
        """The `tokenizers` object, built on first use since a corpus of token ids needs none."""
        description = _read_tokenizer_json(self._file) if self._file else to_tokenizer_json(self)
        try:
            built = _compile(json.dumps(description), self._threads)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(
                f"the tokenizer in {self._file or self.model.path} cannot be built: {error}",
                "Pass the model's own tokenizer.json with --tokenizer",
            ) from None
        if self._file:
            ours, theirs = self.vocabulary, built.get_vocab()
            same = sum(i < len(ours) and ours[i] == token for token, i in theirs.items())
            if same < 0.95 * len(theirs):  # converters respell a few added tokens
                raise InputError(
                    f"{self._file} belongs to another model: only {same:,} of its "
                    f"{len(theirs):,} tokens have the same id in {self.model.path}",
                    "Use this model's tokenizer.json",
                )
        return built


def _compile(description: str, threads: int | None) -> Any:
    module: Any = tokenizers
    if module.__version__.startswith("0."):
        return _OlderBackend(module.Tokenizer.from_str(description), threads)
    if threads:
        module.set_max_threads(threads)
    return module.Tokenizer.from_str(description).compile()


class _OlderBackend:
    """Gives tokenizers 0.23 the methods of 1.0. transformers, which converting needs, pins it."""

    def __init__(self, backend: Any, threads: int | None) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self.decode, self.get_vocab = backend.decode, backend.get_vocab
        if threads:
            os.environ.setdefault("RAYON_NUM_THREADS", str(threads))

    def encode_batch(self, texts: list[str], encode_special_tokens: bool, **options: bool) -> Any:
        with self._lock:
            self._backend.encode_special_tokens = encode_special_tokens
            return self._backend.encode_batch_fast(texts, **options)


def _read_tokenizer_json(file: Path) -> Json:
    try:
        return {**json.loads(file.read_bytes()), "truncation": None, "padding": None}
    except (ValueError, TypeError):
        remedy = "Take that file from the model's repository"
        raise InputError(f"{file} is not a tokenizer.json", remedy) from None


def to_tokenizer_json(spec: TokenizerSpec) -> Json:
    """Translate a GGUF's tokenizer keys to the contents of a Hugging Face tokenizer.json."""
    families = {"gpt2": _byte_bpe, "llama": _sentencepiece, "gemma4": _gemma4, "t5": _unigram}
    if spec.family not in families:
        raise _unsupported(spec, f"tokenizer {spec.family!r}")
    if spec.keys.text("metaspace.prepend_scheme", "never") == "first":
        raise _unsupported(spec, "metaspace scheme 'first'")
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": spec.ids[token], "content": token, "special": token in spec.controls, **exact}
        for token in spec.specials
    ]
    return {"version": "1.0", "added_tokens": added, **families[spec.family](spec)}


def _byte_bpe(spec: TokenizerSpec) -> Json:
    """Describe GPT-2's byte-level BPE, which splits text into words and merges their bytes."""
    if not (pre := PRE_TOKENIZERS.get(spec.pre)):
        raise _unsupported(spec, f"pre-tokenizer {spec.pre!r}")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [*map(_split, pre.patterns), {**byte_level, "use_regex": False}]
    # Command-R has tokens that are not written in GPT-2's byte alphabet, so they never match. They
    # are left out, since the library would confuse each with the token that has the same bytes.
    ids = {token: i for token, i in spec.ids.items() if not _NOT_A_BYTE.search(token)}
    ids |= {token: spec.ids[token] for token in spec.specials}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": _bpe(ids, _listed_merges(spec, ids), ignore_merges=pre.whole_words),
        "decoder": byte_level,
    }


def _sentencepiece(spec: TokenizerSpec) -> Json:
    """Describe SentencePiece, which merges the adjacent pair that gives the best-scored token."""
    # llama.cpp breaks ties in score by merging the leftmost pair, which a ranked list of merges
    # cannot express. But trained scores tie only among runs of one character, where the pair with
    # the longer left half is the leftmost. If all scores tie, `unranked.py` does the merging.
    pairs = [] if spec.unranked else spec.mergeable_pairs
    merges = sorted(pairs, key=lambda pair: (-spec.scores[spec.ids["".join(pair)]], -len(pair[0])))
    # Where no token spans two words, merging word by word gives the same ids faster.
    spans_words = any(SPACE in token.lstrip(SPACE) for token in spec.vocabulary)
    return {
        **_space_handling(spec.adds_space),
        "pre_tokenizer": None if spans_words else _split(f"{SPACE}*[^{SPACE}]+"),
        "model": _bpe(spec.ids, merges, byte_fallback=True),
    }


def _gemma4(spec: TokenizerSpec) -> Json:
    """Describe Gemma 4's BPE, which has SentencePiece's spaces and merges within each line."""
    return {
        **_space_handling(spec.adds_space),
        "pre_tokenizer": _split(r"\n+"),
        "model": _bpe(spec.ids, _listed_merges(spec, spec.ids), byte_fallback=True),
    }


def _unigram(spec: TokenizerSpec) -> Json:
    """Describe T5's Unigram model, which picks the segmentation with the highest total score.

    The library normalizes by grapheme, so its ids may differ from llama.cpp's around a zero-width
    joiner (U+200D).
    """
    steps = []
    if spec.keys.flag("normalizer.nfc", False):
        steps.append({"type": "NFC"})
    if rules := bytes(n % 256 for n in spec.keys.integers("precompiled_charsmap", [])):
        encoded = base64.b64encode(rules).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    if collapses_spaces := spec.keys.flag("remove_extra_whitespaces", False):
        steps += [_replace({"Regex": " +"}, " "), _replace({"Regex": r"\A | \z"}, "")]
    # The Unigram model would match a control token in plain text, so those get a prohibitive score.
    # User-defined and byte tokens score 0.
    never = -1000.0 + min(spec.scores, default=0)
    scored = [
        [token, never if token in spec.controls else score * (kind in (NORMAL, UNUSED))]
        for token, score, kind in zip(spec.vocabulary, spec.scores, spec.types, strict=True)
    ]
    return {
        **_space_handling(collapses_spaces or spec.adds_space, *steps),
        "model": {"type": "Unigram", "unk_id": spec.id_of("unknown"), "vocab": scored},
    }


def _listed_merges(spec: TokenizerSpec, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in spec.keys.texts("merges"))
    return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]


def _space_handling(prepend: bool, *earlier_steps: Json) -> Json:
    """Return a normalizer that replaces spaces with U+2581, and a decoder that restores them."""
    prefix = [{"type": "Prepend", "prepend": SPACE}] if prepend else []
    normalizers = [*earlier_steps, *prefix, _replace({"String": " "}, SPACE)]
    decoders = [_replace({"String": SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _bpe(ids: dict[str, int], merges: list[tuple[str, str]], **options: bool) -> Json:
    return {"type": "BPE", "vocab": ids, "merges": merges, **options}


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _unsupported(spec: TokenizerSpec, what: str) -> UsageError:
    return UsageError(
        f"{spec.model.path} uses the {what}, which ggufkit does not know",
        "Pass the model's tokenizer.json with --tokenizer",
    )
