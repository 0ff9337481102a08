"""Checks of a model's tokenizer: its keys, its tokens and merges, and its chat templates."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterator

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.llamacpp import keys
from ggufkit.llamacpp.architectures import Quirk, architecture_of
from ggufkit.llamacpp.hyperparameters import NO_TOKENIZER
from ggufkit.llamacpp.jinja import syntax_error
from ggufkit.llamacpp.keys import KEY_REMEDY, Fault, KeyType, fault_in, string_or_empty

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_RECONVERT_REMEDY = "Convert the model again, with its own tokenizer files"
_SPECIAL = """bos eos eot eom unknown seperator padding mask fim_pre fim_suf fim_mid fim_pad fim_rep
    fim_sep prefix suffix middle"""  # the special tokens, in llama.cpp's own spelling
_KEYS = {
    keys.STRING: "model pre metaspace.prepend_scheme",
    keys.STRINGS: "tokens merges",
    KeyType("i32[]", items=(Kind.I32,)): "token_type suppress_tokens",
    KeyType("f32[]", items=(Kind.F32, Kind.I32)): "scores",
    keys.U32: " ".join(["token_type_count", *(f"{name}_token_id" for name in _SPECIAL.split())]),
    keys.BOOL: """add_bos_token add_eos_token add_sep_token add_space_prefix clean_spaces
        remove_extra_whitespaces dna_auto_tags normalizer.nfc normalizer.lowercase
        normalizer.strip_accents""",
}
# Values of tokenizer.ggml.model.
_USES_PRE_TOKENIZER = ("gpt2", "hybriddna", "whitespace")
_USES_MERGES = (*_USES_PRE_TOKENIZER, "gemma4")
_BYTE_TOKEN_TYPE = 6  # the token_type of a token such as <0x0A>
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


def pre_tokenizer_of(model: Structure) -> str:
    """Return the pre-tokenizer's name, or "" if there is none or the tokenizer ignores it."""
    uses_one = string_or_empty(model, f"{_PREFIX}model") in _USES_PRE_TOKENIZER
    return string_or_empty(model, f"{_PREFIX}pre") if uses_one else ""


def check_vocabulary(model: Structure) -> tuple[list[Fault], bool]:
    """Return the tokenizer's faults, and whether its keys are present and correctly typed."""
    unreadable = list(_check_keys(model))
    found = [*unreadable, *_check_spelling(model), *_check_templates(model)]
    if not unreadable:
        found += _check_contents(model)
    return found, not unreadable


def _check_keys(model: Structure) -> Iterator[Fault]:
    tokenizer, required = string_or_empty(model, f"{_PREFIX}model"), ["model"]
    if tokenizer not in NO_TOKENIZER:
        required.append("tokens")
    if tokenizer in _USES_MERGES and pre_tokenizer_of(model) != "kimi-k2":
        required.append("merges")
    yield from keys.check_present(model, required, _PREFIX)
    yield from keys.check_types(model, keys.types_by_key(_KEYS), _PREFIX)
    schemes = ("never", "first", "always")
    yield from keys.check_choice(model, f"{_PREFIX}metaspace.prepend_scheme", schemes)


def _check_spelling(model: Structure) -> Iterator[Fault]:
    """Warn of keys that look like misspelled tokenizer keys, which llama.cpp silently ignores."""
    names = (name for name in keys.types_by_key(_KEYS) if not name.endswith("_token_id"))
    known = [_TEMPLATE, *(_PREFIX + name for name in names)]
    for key in model.metadata:
        if key.startswith("tokenizer.") and key not in known and key != f"{_TEMPLATE}s":
            for near in difflib.get_close_matches(key, known, 1, cutoff=0.955):
                cause, remedy = (
                    f"llama.cpp ignores the key {key}",
                    f"Was {near} meant? {KEY_REMEDY}",
                )
                yield fault_in(model, "key.misspelt", cause, remedy, "warning")


def _check_templates(model: Structure) -> Iterator[Fault]:
    """Check that chat templates parse. Only a broken default template stops llama.cpp."""
    for key, value in model.metadata.items():
        if key != _TEMPLATE and not key.startswith(f"{_TEMPLATE}."):
            continue
        remedy = f"Replace it with `ggufkit repack --set {key}=@FILE`"
        if value.kind is not Kind.STRING:
            cause = f"{key} is {value.type_name}, so no chat is laid out by it"
            yield fault_in(model, "key.type", cause, remedy, "warning")
        elif error := syntax_error(value.decode()):
            cause = f"llama.cpp cannot parse {key}: {error}"
            severity = "error" if key == _TEMPLATE else "warning"
            yield fault_in(model, "template.syntax", cause, remedy, severity)


def _check_contents(model: Structure) -> Iterator[Fault]:
    if (tokenizer := model.keys.text(f"{_PREFIX}model")) in NO_TOKENIZER:
        return
    tokens = model.keys.texts(f"{_PREFIX}tokens")
    yield from _check_sizes(model, len(tokens))
    yield from _check_tokens(model, tokenizer, tokens)
    if tokenizer in _USES_MERGES and f"{_PREFIX}merges" in model.metadata:
        yield from _check_merges(model, set(tokens))
    if tokenizer in _USES_PRE_TOKENIZER and not pre_tokenizer_of(model):
        cause = f"{model.path} lacks {_PREFIX}pre, so llama.cpp may split text unlike the original"
        yield Fault("vocabulary.pre-tokenizer", cause, severity="warning")


def _check_sizes(model: Structure, count: int) -> Iterator[Fault]:
    """Check the matrices, arrays and special ids that must agree with the number of tokens."""

    def wrong_size(name: str, size: int, severity: str) -> Fault:
        cause = f"{name} is for {size:,} tokens, of {count:,}"
        return fault_in(model, "vocabulary.size", cause, _RECONVERT_REMEDY, severity)

    for name, exemptions in (
        ("token_embd.weight", Quirk.PADDED_VOCABULARY),
        ("output.weight", Quirk.PADDED_VOCABULARY | Quirk.OTHER_OUTPUT),
    ):
        if name in model.tensors and not architecture_of(model).quirks & exemptions:
            if (rows := math.prod(model.tensors[name].shape[1:])) != count:
                yield wrong_size(name, rows, "error")
    token_map = f"{model.architecture}.engram.token_map"
    for key in (f"{_PREFIX}token_type", f"{_PREFIX}scores", token_map):
        if key in model.metadata and (size := model.metadata[key].count) != count:
            yield wrong_size(key, size, "error" if size < count else "warning")
    for key in model.metadata:
        if re.fullmatch(r"(tokenizer\.ggml|\w+\.ple)\.\w+_token_id", key):
            if (token := keys.u32_or_none(model, key)) is not None and token >= count:
                cause = f"{key} is {token:,}, beyond the vocabulary"
                yield fault_in(model, "vocabulary.id", cause, severity="warning")


def _check_tokens(model: Structure, tokenizer: str, tokens: list[str]) -> Iterator[Fault]:
    def bad_tokens(cause: str, remedy: str = _RECONVERT_REMEDY, severity: str = "error") -> Fault:
        return fault_in(model, "vocabulary.tokens", cause, remedy, severity)

    # llama.cpp truncates a token at its first NUL. It renames empty tokens, so those may repeat.
    counts = Counter(token.partition("\0")[0] for token in tokens)
    for token, count in counts.items():
        if token and count > 1:
            yield bad_tokens(f"{_PREFIX}tokens holds {token[:80]!r} {count} times")
    types = model.keys.integers(f"{_PREFIX}token_type", [])
    for token, token_type in zip(tokens, types, strict=False):
        if token_type == _BYTE_TOKEN_TYPE and (
            tokenizer == "bert" or 0 < len(token.encode(errors="replace")) < 3
        ):
            yield bad_tokens(f"{_PREFIX}token_type marks {token!r} as a byte, which it cannot be")
    if tokenizer == "llama" and not all(f"<0x{byte:02X}>" in counts for byte in range(256)):
        cause = "its SentencePiece vocabulary lacks byte tokens, so llama.cpp aborts on"
        if _SPACE in counts:
            yield bad_tokens(f"{cause} a character that has no token", severity="warning")
        else:
            yield bad_tokens(f"{cause} a space. Is {_PREFIX}model right?", KEY_REMEDY)
    if re.search("phi-?3", string_or_empty(model, "general.name").lower()):
        for token in _PHI3_TOKENS:
            if token not in counts:
                cause = f"general.name calls it Phi-3, so llama.cpp needs the token {token}"
                yield bad_tokens(cause, KEY_REMEDY)


def _check_merges(model: Structure, tokens: set[str]) -> Iterator[Fault]:
    """Warn if there are no BPE merges, or if a merge produces no token of the vocabulary."""
    merges = model.keys.texts(f"{_PREFIX}merges")
    # A merge is "left right". The left token may itself start with a space.
    bad = [m for m in merges if " " not in m[1:] or m[0] + m[1:].replace(" ", "", 1) not in tokens]
    if bad or not merges:
        cause = f"{_PREFIX}merges is empty"
        if bad:
            cause = f"{len(bad):,} of {_PREFIX}merges make no token, such as {bad[0][:80]!r}"
        cause += ", so text is split unlike the original"
        yield fault_in(model, "vocabulary.merges", cause, _RECONVERT_REMEDY, "warning")
