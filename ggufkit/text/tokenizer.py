"""Tokenize text as llama.cpp does, by describing a GGUF's tokenizer to the `tokenizers` library."""

import base64
import functools
import json
import operator
import re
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

PIECE = 1 << 16  # characters of a long text that are tokenized together
# A control token with this noncharacter inside is read as plain text. That tells a token which a
# chat's message merely spells from one that the chat template printed.
ESCAPE = "\ufdd0"

# A private character that merges with no other. Put before a piece that continues a text, it takes
# the space that SentencePiece adds, and its ids are then dropped.
_DUMMY = "\U0010fffd"
# Every pre-tokenizer ends a word here: after a letter or digit, and before white space or a
# Chinese comma or full stop.
_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n\uff0c\u3002])", re.DOTALL)
_NOT_A_BYTE = re.compile("[^!-~\xa1-\xac\xae-\u0143]")  # none of GPT-2's 256 letters for bytes


class _Continuation(str):
    """A piece of text that does not start its document, and so gets no space put before it."""


class Tokenizer(TokenizerSpec):
    """A model's tokenizer. `file` is a tokenizer.json to use instead of the model's own rules."""

    def __init__(
        self, model: Structure, file: Path | None = None, threads: int | None = None
    ) -> None:
        super().__init__(model)
        self._file, self._threads = file, threads
        self._splits_words = self.family not in ("llama", "gemma4")

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str], plain: bool = False) -> list[Tokens]:
        """Return the ids of each text, which is a whole document or a result of `read_pieces`.

        In `plain` text, the spelling of a control token is only text, as it is to llama-imatrix.
        """
        if plain:
            return self._encode(texts, plain)
        usual = iter(self._encode([text for text in texts if ESCAPE not in text], plain))
        return [self._encode_escaped(text) if ESCAPE in text else next(usual) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the tokens' text. A space at its start is kept, as if it continued a text."""
        return str(self._library.decode([int(each) for each in ids], skip_special_tokens=False))

    def read_pieces(self, stream: IO[str], size: int = PIECE) -> Iterator[str]:
        """Cut a text into pieces of about `size` characters that give the tokens of the whole."""
        rest, piece = "", str
        while len(text := rest + stream.read(size)) == len(rest) + size:
            end = self._last_cut(text)
            yield piece(text[:end])
            rest, piece = text[end:], _Continuation
        if text:
            yield piece(text)

    def _last_cut(self, text: str) -> int:
        """Return the last offset that no token can span.

        If there is none, return the text's length. Such a blind cut may change the tokens there.
        """
        end = len(text)
        while end := self._possible_cut_before(text, end):
            inside_token = text[end - 1 : end + 1].replace(" ", SPACE) in self._adjacent_characters
            # What follows a special token may gain a space, or lose some.
            if not inside_token and not text.endswith(self.specials, 0, end):
                return end
        return len(text)

    def _possible_cut_before(self, text: str, end: int) -> int:
        if self._splits_words:
            match = _LAST_WORD_END.match(text, 0, end)
            return match.end() if match else 0
        end -= 1
        while end > 0 and text[end - 1].isspace():  # a special token may strip it
            end -= 1
        return end

    @functools.cached_property
    def _adjacent_characters(self) -> set[str]:
        """Return the pairs of characters that are neighbours in a token that could span a cut."""
        tokens = self.specials if self._splits_words else self.vocabulary
        spelt = (token.replace(" ", SPACE) for token in tokens)
        return {pair for token in spelt for pair in map(operator.add, token, token[1:])}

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
        dummies = [isinstance(text, _Continuation) and self.adds_space for text in texts]
        prepared = [
            (_DUMMY if dummy else "") + self.strip_beside_specials(text, plain)
            for text, dummy in zip(texts, dummies, strict=True)
        ]
        encoded = self._library.encode_batch(
            prepared, add_special_tokens=False, encode_special_tokens=plain
        )
        arrays = [np.array(each.ids, np.int32) for each in encoded]
        if self._merge_leftmost:
            arrays = list(map(self._merge_leftmost, arrays))
        skipped = len(self.encode(_DUMMY)) if any(dummies) else 0
        return [ids[skipped:] if dummy else ids for ids, dummy in zip(arrays, dummies, strict=True)]

    @functools.cached_property
    def _merge_leftmost(self) -> Callable[[Tokens], Tokens] | None:
        if self._file or not self.unranked:
            return None
        from ggufkit.text.unranked import LeftmostMerges  # brings in numba

        return LeftmostMerges(self)

    @functools.cached_property
    def _library(self) -> Any:
        """Build the library's tokenizer on first use, as a corpus of token ids needs none."""
        description = _read_tokenizer_json(self._file) if self._file else to_tokenizer_json(self)
        module: Any = tokenizers
        if self._threads:
            module.set_max_threads(self._threads)
        try:
            built = module.Tokenizer.from_str(json.dumps(description)).compile()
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


def _read_tokenizer_json(file: Path) -> Json:
    try:
        return {**json.loads(file.read_bytes()), "truncation": None, "padding": None}
    except (ValueError, TypeError):
        remedy = "Take that file from the model's repository"
        raise InputError(f"{file} is not a tokenizer.json", remedy) from None


def to_tokenizer_json(spec: TokenizerSpec) -> Json:
    """Describe a GGUF's tokenizer in the form of a tokenizer.json."""
    families = {"gpt2": _byte_bpe, "llama": _sentencepiece, "gemma4": _gemma4, "t5": _unigram}
    if spec.family not in families:
        raise _unknown(spec, f"tokenizer {spec.family!r}")
    if spec.keys.text("metaspace.prepend_scheme", "never") == "first":
        raise _unknown(spec, "metaspace scheme 'first'")
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": spec.ids[token], "content": token, "special": token in spec.controls, **exact}
        for token in spec.specials
    ]
    return {"version": "1.0", "added_tokens": added, **families[spec.family](spec)}


def _byte_bpe(spec: TokenizerSpec) -> Json:
    """Describe GPT-2's scheme, which cuts text into words and merges each word's bytes."""
    if not (pre := PRE_TOKENIZERS.get(spec.pre)):
        raise _unknown(spec, f"pre-tokenizer {spec.pre!r}")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [*map(_split, pre.patterns), {**byte_level, "use_regex": False}]
    # Command-R has tokens in plain text, which no word can equal. The library would read them as
    # their bytes, and mix them up with the tokens that spell those bytes.
    ids = {token: i for token, i in spec.ids.items() if not _NOT_A_BYTE.search(token)}
    ids |= {token: spec.ids[token] for token in spec.specials}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": _bpe(ids, _listed_merges(spec, ids), ignore_merges=pre.whole_words),
        "decoder": byte_level,
    }


def _sentencepiece(spec: TokenizerSpec) -> Json:
    """Describe SentencePiece, which merges the two neighbours that spell the best-scored token."""
    # Among equal scores llama.cpp takes the leftmost pair, which a list cannot say. Trained scores
    # tie only among runs of one character, and there the pair with the longer left half is
    # leftmost. Where all scores tie, `LeftmostMerges` does the merging instead.
    pairs = [] if spec.unranked else spec.mergeable_pairs
    merges = sorted(pairs, key=lambda pair: (-spec.scores[spec.ids["".join(pair)]], -len(pair[0])))
    # Where no token spans two words, merging word by word gives the same ids sooner.
    spans_words = any(SPACE in token.lstrip(SPACE) for token in spec.vocabulary)
    return {
        **_spell_spaces(spec.adds_space),
        "pre_tokenizer": None if spans_words else _split(f"{SPACE}*[^{SPACE}]+"),
        "model": _bpe(spec.ids, merges, byte_fallback=True),
    }


def _gemma4(spec: TokenizerSpec) -> Json:
    """Describe Gemma 4's scheme: SentencePiece's spelling, with listed merges within a line."""
    return {
        **_spell_spaces(spec.adds_space),
        "pre_tokenizer": _split(r"\n+"),
        "model": _bpe(spec.ids, _listed_merges(spec, spec.ids), byte_fallback=True),
    }


def _unigram(spec: TokenizerSpec) -> Json:
    """Describe T5's scheme, which takes the tokens whose scores add up to the most."""
    steps = []
    if spec.keys.flag("normalizer.nfc", False):
        steps.append({"type": "NFC"})
    if rules := bytes(n % 256 for n in spec.keys.integers("precompiled_charsmap", [])):
        encoded = base64.b64encode(rules).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    if collapses_spaces := spec.keys.flag("remove_extra_whitespaces", False):
        steps += [_replace({"Regex": " +"}, " "), _replace({"Regex": r"\A | \z"}, "")]
    # The library would find a control token in plain text too, unless its score rules that out.
    never = -1000.0 + min(spec.scores, default=0)
    scored = [
        [token, never if token in spec.controls else score * (kind in (NORMAL, UNUSED))]
        for token, score, kind in zip(spec.vocabulary, spec.scores, spec.types, strict=True)
    ]
    return {
        **_spell_spaces(collapses_spaces or spec.adds_space, *steps),
        "model": {"type": "Unigram", "unk_id": spec.id_of("unknown"), "vocab": scored},
    }


def _listed_merges(spec: TokenizerSpec, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in spec.keys.texts("merges"))
    return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]


def _spell_spaces(prepend: bool, *earlier_steps: Json) -> Json:
    """Return the normalizer that spells spaces as SentencePiece does, and its decoder."""
    prefix = [{"type": "Prepend", "prepend": SPACE}] if prepend else []
    reading = [*earlier_steps, *prefix, _replace({"String": " "}, SPACE)]
    writing = [_replace({"String": SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return {
        "normalizer": {"type": "Sequence", "normalizers": reading},
        "decoder": {"type": "Sequence", "decoders": writing},
    }


def _bpe(ids: dict[str, int], merges: list[tuple[str, str]], **options: bool) -> Json:
    return {"type": "BPE", "vocab": ids, "merges": merges, **options}


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _unknown(spec: TokenizerSpec, what: str) -> UsageError:
    return UsageError(
        f"{spec.model.path} uses the {what}, which ggufkit does not know",
        "Pass the model's tokenizer.json with --tokenizer",
    )
