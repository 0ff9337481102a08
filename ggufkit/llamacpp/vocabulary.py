"""The tokenizer's keys: their forms, and whether tokens, merges and embeddings agree."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterator

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.errors import Finding
from ggufkit.llamacpp import keys
from ggufkit.llamacpp.hyperparameters import NO_VOCABULARY
from ggufkit.llamacpp.jinja import TEMPLATE
from ggufkit.llamacpp.keys import SET_IT, Form

PREFIX = "tokenizer.ggml."
_CONVERT = "Convert the model again, with its own tokenizer files"
_SPECIAL = """bos eos eot eom unknown seperator padding mask fim_pre fim_suf fim_mid fim_pad fim_rep
    fim_sep prefix suffix middle"""  # llama.cpp's own spelling
_FORMS = keys.forms({
    keys.STRING: "model pre metaspace.prepend_scheme",
    keys.STRINGS: "tokens merges",
    keys.I32S: "token_type suppress_tokens",
    Form("f32[]", items=(Kind.F32, Kind.I32)): "scores",
    keys.U32: " ".join(["token_type_count", *(f"{name}_token_id" for name in _SPECIAL.split())]),
    keys.BOOL: """add_bos_token add_eos_token add_sep_token add_space_prefix clean_spaces
        remove_extra_whitespaces dna_auto_tags normalizer.nfc normalizer.lowercase
        normalizer.strip_accents""",
})  # fmt: skip
_CHOICES = {"metaspace.prepend_scheme": ("never", "first", "always")}
_PRE_TOKENIZED = ("gpt2", "hybriddna", "whitespace")
_MERGED = (*_PRE_TOKENIZED, "gemma4")
_BYTE = 6  # the type of a token such as <0x0A>
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")
# In these architectures the embeddings are padded, or the head predicts something else.
_PADDED = ("dflash", "eagle3", "inkling2", "inkling2_loop")
_OTHER_ROWS = {
    "token_embd.weight": _PADDED,
    "output.weight": (
        *_PADDED, "gemma-embedding2", "moshi", "qwen3tts", "qwen3vl", "wavtokenizer-dec",
    ),
}  # fmt: skip


def pre_tokenizer_of(model: Structure) -> str:
    """Empty if the file names none, or if its kind of tokenizer has no use for one."""
    uses_one = text_of(model, f"{PREFIX}model") in _PRE_TOKENIZED
    return text_of(model, f"{PREFIX}pre") if uses_one else ""


def text_of(model: Structure, key: str) -> str:
    """Empty if the key is absent or no string, which other rules report."""
    value = model.metadata.get(key)
    return value.decode() if value and value.kind is Kind.STRING else ""


def check_form(model: Structure) -> Iterator[Finding]:
    kind, required = text_of(model, f"{PREFIX}model"), ["model"]
    if kind not in NO_VOCABULARY:
        required.append("tokens")
    if kind in _MERGED and pre_tokenizer_of(model) != "kimi-k2":
        required.append("merges")
    yield from keys.missing(model, required, PREFIX)
    yield from keys.malformed(model, _FORMS, PREFIX)
    yield from keys.unlisted(model, _CHOICES, PREFIX)


def check_spelling(model: Structure) -> Iterator[Finding]:
    """llama.cpp passes over a key that it does not know, and falls back on a default."""
    known = [TEMPLATE, *(PREFIX + name for name in _FORMS if not name.endswith("_token_id"))]
    for key in model.metadata:
        if key.startswith("tokenizer.") and key not in known and key != f"{TEMPLATE}s":
            for near in difflib.get_close_matches(key, known, 1, cutoff=0.955):
                cause = f"{model.path}: llama.cpp ignores the key {key}. Was {near} meant?"
                yield Finding("key.misspelt", f"{cause} {SET_IT}", "warning")


def check_contents(model: Structure) -> Iterator[Finding]:
    """Of a vocabulary whose form is sound."""
    own = model.keys.under(PREFIX.rstrip("."))
    if (kind := own.text("model")) in NO_VOCABULARY:
        return
    tokens = own.texts("tokens")
    yield from _check_sizes(model, len(tokens))
    yield from _check_tokens(model, kind, tokens)
    if kind in _MERGED and "merges" in own:
        yield from _check_merges(model, own.texts("merges"), set(tokens))
    if kind in _PRE_TOKENIZED and not pre_tokenizer_of(model):
        cause = f"{model.path} lacks {PREFIX}pre, so llama.cpp may split text unlike the original"
        yield Finding("vocabulary.pre-tokenizer", f"{cause}. {SET_IT}", "warning")


def _check_sizes(model: Structure, count: int) -> Iterator[Finding]:
    def finding(name: str, size: int, severity: str) -> Finding:
        cause = f"{name} is for {size:,} tokens, of {count:,}"
        return Finding("vocabulary.size", f"{model.path}: {cause}. {_CONVERT}", severity)

    for name, exempt in _OTHER_ROWS.items():
        if name in model.tensors and model.architecture not in exempt:
            if (rows := math.prod(model.tensors[name].shape[1:])) != count:
                yield finding(name, rows, "error")
    for key in (f"{PREFIX}token_type", f"{PREFIX}scores", f"{model.architecture}.engram.token_map"):
        if key in model.metadata and (size := model.metadata[key].count) != count:
            yield finding(key, size, "error" if size < count else "warning")
    for key, value in model.metadata.items():
        if re.fullmatch(r"(tokenizer\.ggml|\w+\.ple)\.\w+_token_id", key) and keys.U32.fits(value):
            if (token := value.decode()) >= count:
                cause = f"{model.path}: {key} is {token:,}, beyond the vocabulary"
                yield Finding("vocabulary.id", f"{cause}. {SET_IT}", "warning")


def _check_tokens(model: Structure, kind: str, tokens: list[str]) -> Iterator[Finding]:
    def finding(cause: str, severity: str = "error", remedy: str = _CONVERT) -> Finding:
        return Finding("vocabulary.tokens", f"{model.path}: {cause}. {remedy}", severity)

    # llama.cpp reads a token up to its first zero byte, and gives each empty one a name.
    counts = Counter(token.partition("\0")[0] for token in tokens)
    for token, count in counts.items():
        if token and count > 1:
            yield finding(f"{PREFIX}tokens holds {token[:80]!r} {count} times")
    types = model.keys.integers(f"{PREFIX}token_type", [])
    for token, token_type in zip(tokens, types, strict=False):
        if token_type == _BYTE and (kind == "bert" or 0 < len(token.encode(errors="replace")) < 3):
            yield finding(f"{PREFIX}token_type marks {token!r} as a byte, which it cannot be")
    if kind == "llama" and not all(f"<0x{byte:02X}>" in counts for byte in range(256)):
        cause = "its SentencePiece vocabulary lacks byte tokens, so llama.cpp aborts on "
        if _SPACE in counts:
            yield finding(f"{cause}a character that has no token", "warning")
        else:
            yield finding(f"{cause}a space. Is {PREFIX}model right?", remedy=SET_IT)
    if re.search("phi-?3", text_of(model, "general.name").lower()):
        for token in _PHI3_TOKENS:
            if token not in counts:
                cause = f"general.name calls it Phi-3, so llama.cpp needs the token {token}"
                yield finding(cause, remedy=SET_IT)


def _check_merges(model: Structure, merges: list[str], tokens: set[str]) -> Iterator[Finding]:
    """A merge is two tokens and a space between them, though the first may start with one."""
    bad = [m for m in merges if " " not in m[1:] or m[0] + m[1:].replace(" ", "", 1) not in tokens]
    if bad or not merges:
        cause = f"{PREFIX}merges is empty"
        if bad:
            cause = f"{len(bad):,} of {PREFIX}merges make no token, such as {bad[0][:80]!r}"
        message = f"{model.path}: {cause}, so text is split unlike the original. {_CONVERT}"
        yield Finding("vocabulary.merges", message, "warning")
