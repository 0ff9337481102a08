"""Each family of tokenizers, described to the `tokenizers` library as a tokenizer.json would."""

import base64
import re
from collections.abc import Callable, Iterable
from typing import Any

from ggufkit.errors import UsageError
from ggufkit.text.splitting import SPLITTINGS
from ggufkit.text.vocabulary import NORMAL, SPACE, UNUSED, Vocabulary

Json = dict[str, Any]

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_NO_BYTE = re.compile("[^!-~\xa1-\xac\xae-\u0143]")  # none of GPT-2's 256 letters for bytes


def describe(vocabulary: Vocabulary) -> Json:
    if vocabulary.family not in _FAMILIES:
        raise _unknown(vocabulary, f"tokenizer {vocabulary.family!r}")
    if vocabulary.keys.text("metaspace.prepend_scheme", "never") == "first":
        raise _unknown(vocabulary, "metaspace scheme 'first'")
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    controls = vocabulary.controls
    added = [
        {"id": vocabulary.ids[token], "content": token, "special": token in controls, **exact}
        for token in vocabulary.specials
    ]
    return {"version": "1.0", "added_tokens": added, **_FAMILIES[vocabulary.family](vocabulary)}


def _byte_pairs(vocabulary: Vocabulary) -> Json:
    """GPT-2's scheme: cut the text into words, then merge each word's bytes in a listed order."""
    if not (splitting := SPLITTINGS.get(vocabulary.pre)):
        raise _unknown(vocabulary, f"pre-tokenizer {vocabulary.pre!r}")
    steps = [*map(_split, splitting.patterns), {**_BYTE_LEVEL, "use_regex": False}]
    # Command-R has tokens in plain text, which no word can equal. The library would read them as
    # their bytes, and mix them up with the tokens that spell those bytes.
    ids = {token: i for token, i in vocabulary.ids.items() if not _NO_BYTE.search(token)}
    ids |= {token: vocabulary.ids[token] for token in vocabulary.specials}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": _merging(ids, _listed(vocabulary, ids), ignore_merges=splitting.whole_words),
        "decoder": _BYTE_LEVEL,
    }


def _sentencepiece(vocabulary: Vocabulary) -> Json:
    """Merge whichever two neighbours spell the token of the highest score. A character that is no
    token becomes its bytes."""
    merges = [] if vocabulary.unranked else _by_score(vocabulary)  # or else: LeftmostMerges
    # Where no token spans two words, merging word by word gives the same ids sooner.
    spanning = any(SPACE in token.lstrip(SPACE) for token in vocabulary.tokens)
    return {
        **_with_spaces_spelt(vocabulary),
        "pre_tokenizer": None if spanning else _split(f"{SPACE}*[^{SPACE}]+"),
        "model": _merging(vocabulary.ids, merges, byte_fallback=True),
    }


def _character_pairs(vocabulary: Vocabulary) -> Json:
    """Gemma 4: SentencePiece's spelling, with listed merges that stay within a line."""
    return {
        **_with_spaces_spelt(vocabulary),
        "pre_tokenizer": _split(r"\n+"),
        "model": _merging(vocabulary.ids, _listed(vocabulary, vocabulary.ids), byte_fallback=True),
    }


def _unigram(vocabulary: Vocabulary) -> Json:
    """T5's scheme: normalize the text, then take the tokens whose scores add up to the most."""
    steps = []
    if vocabulary.keys.flag("normalizer.nfc", False):
        steps.append({"type": "NFC"})
    if rules := bytes(n % 256 for n in vocabulary.keys.integers("precompiled_charsmap", [])):
        encoded = base64.b64encode(rules).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    tidy = vocabulary.keys.flag("remove_extra_whitespaces", False)
    if tidy:
        steps += [_replace({"Regex": " +"}, " "), _replace({"Regex": r"\A | \z"}, "")]
    # The library would find a control token in plain text too, unless its score rules that out.
    never = -1000.0 + min(vocabulary.scores, default=0)
    rows = zip(vocabulary.tokens, vocabulary.scores, vocabulary.types, strict=True)
    scored = [
        [token, never if token in vocabulary.controls else score * (kind in (NORMAL, UNUSED))]
        for token, score, kind in rows
    ]
    return {
        **_with_spaces_spelt(vocabulary, steps, prefixed=tidy),
        "model": {
            "type": "Unigram",
            "unk_id": vocabulary.id_of("unknown"),
            "vocab": scored,
        },
    }


_FAMILIES: dict[str, Callable[[Vocabulary], Json]] = {
    "gpt2": _byte_pairs,
    "llama": _sentencepiece,
    "gemma4": _character_pairs,
    "t5": _unigram,
}


def _listed(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in vocabulary.keys.texts("merges"))
    return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]


def _by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Every way to make a token of two others, best score first.

    Among equal scores llama.cpp takes the leftmost pair, which a list cannot say. Trained scores
    tie only among runs of one character, and there the pair with the longer left half is leftmost.
    """
    ids, scores = vocabulary.ids, vocabulary.scores
    return sorted(vocabulary.halves, key=lambda p: (-scores[ids[p[0] + p[1]]], -len(p[0])))


def _merging(ids: dict[str, int], merges: list[tuple[str, str]], **options: bool) -> Json:
    return {"type": "BPE", "vocab": ids, "merges": merges, **options}


def _with_spaces_spelt(
    vocabulary: Vocabulary, first: Iterable[Json] = (), prefixed: bool = False
) -> Json:
    prefix = [{"type": "Prepend", "prepend": SPACE}] * (prefixed or vocabulary.adds_space)
    reading = [*first, *prefix, _replace({"String": " "}, SPACE)]
    writing = [_replace({"String": SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return {
        "normalizer": {"type": "Sequence", "normalizers": reading},
        "decoder": {"type": "Sequence", "decoders": writing},
    }


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _unknown(vocabulary: Vocabulary, what: str) -> UsageError:
    return UsageError(
        f"{vocabulary.model.path} uses the {what}, which ggufkit does not know",
        "Pass the model's tokenizer.json with --tokenizer",
    )
