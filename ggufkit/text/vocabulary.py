"""Read a GGUF's `tokenizer.ggml.*` keys as llama.cpp does, with its defaults and corrections.

The second half has llama.cpp's pre-tokenizers, the regexes that split text into words for BPE.
"""

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.llamacpp.architectures import architecture_of

SPACE = "\u2581"  # how SentencePiece spells a space
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # values of `token_type`

# llama.cpp treats these as control tokens, whatever type the file gives them.
_ALWAYS_SPECIAL = """
    </s> <eos> <EOT> _<EOT> [EOS] [EOT] [e~[ <turn|> <end_of_turn> <end_of_utterance> <|end|>
    <|endoftext|> <|end_of_text|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <|ifm|im_end|>
    <|tool_response> <|call|> <|calls|> <|flush|> <|return|> <|start|> <|channel|> <|constrain|>
    <|message|> <\uff5cend\u2581of\u2581sentence\uff5c>
""".split()
# In a vocabulary with one of these tokens, `</s>` is an HTML tag and not a special token.
_IMPLY_HTML_S_TAG = ("<|tool_response>", '<rfl:parameter name="')
_DEFAULT_IDS = {  # by `tokenizer.ggml.model`, for a file that lacks these keys
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}
_ASCII_SPACE = "[ \t\n\v\f\r]"  # Special tokens strip no other white space.


class TokenizerSpec:
    """The tokenizer's settings in a model's metadata. `Tokenizer` adds encoding and decoding."""

    def __init__(self, model: Structure) -> None:
        self.model, self.keys = model, model.keys.under("tokenizer.ggml")
        self.vocabulary = self.keys.texts("tokens")
        self.family = self.keys.text("model", "none")  # gpt2, llama, gemma4 or t5
        self.pre = self.keys.text("pre", "") or "default"
        self.prefix: list[int] = []  # BOS if llama.cpp adds it to every prompt, or else nothing
        pre = PRE_TOKENIZERS.get(self.pre)
        bos_by_default = self.family == "llama" or bool(pre and pre.adds_bos)
        if self.family == "gemma4" or self.keys.flag("add_bos_token", bos_by_default):
            self.prefix = [self.keys.integer("bos_token_id", self.id_of("bos"))]

    def id_of(self, role: str) -> int | None:
        """Return the id of the `bos`, `eos`, `unknown` or `padding` token, if there is one."""
        token = self.keys.integer(f"{role}_token_id", -1)
        if not 0 <= token < len(self.vocabulary):
            token = _DEFAULT_IDS.get(self.family, {}).get(role, -1)
        return token if 0 <= token < len(self.vocabulary) else None

    def special(self, role: str) -> str:
        """Return the text of the `bos`, `eos`, `unknown` or `padding` token, or "" for none."""
        token = self.id_of(role)
        return "" if token is None else self.vocabulary[token]

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.vocabulary)}

    @functools.cached_property
    def types(self) -> list[int]:
        size = len(self.vocabulary)
        return (self.keys.integers("token_type", []) + [NORMAL] * size)[:size]

    @functools.cached_property
    def scores(self) -> list[float]:
        stored, size = self.model.metadata.get("tokenizer.ggml.scores"), len(self.vocabulary)
        are_integers = stored is not None and stored.item_kind is Kind.I32
        scores = self.keys.integers("scores") if are_integers else self.keys.numbers("scores", [])
        return (list(map(float, scores)) + [0.0] * size)[:size]

    @functools.cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer adds a space before the text, and after each special token."""
        by_default = self.family == "llama"
        return self.family in ("llama", "t5") and self.keys.flag("add_space_prefix", by_default)

    @functools.cached_property
    def specials(self) -> tuple[str, ...]:
        """The special tokens, which are matched literally before the rest is tokenized."""
        typed = zip(self.vocabulary, self.types, strict=True)
        found = {token for token, kind in typed if kind in (UNKNOWN, CONTROL, USER_DEFINED)}
        found |= self.ids.keys() & _ALWAYS_SPECIAL
        if self.ids.keys() & _IMPLY_HTML_S_TAG:
            found.discard("</s>")
        return tuple(sorted(found - {""}, key=self.ids.__getitem__))

    @functools.cached_property
    def controls(self) -> frozenset[str]:
        """The control tokens: special tokens that are parsed in prompts, but not in plain text."""
        return frozenset(
            token
            for token in self.specials
            if self.types[self.ids[token]] != USER_DEFINED or token in _ALWAYS_SPECIAL
        )

    @functools.cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.controls)})")

    def starts_like_prompt(self, text: str) -> bool:
        """Return whether a text starts with BOS or a token such as <|im_start|>, as a chat does."""
        if not (match := self.control_pattern.match(text)):
            return False
        bos, eos, unknown = map(self.special, ("bos", "eos", "unknown"))
        return match[0] == bos or match[0] not in (eos, unknown)

    @functools.cached_property
    def mergeable_pairs(self) -> list[tuple[str, str]]:
        """Every pair of tokens whose concatenation is also a token."""
        ids = self.ids
        return [
            (token[:cut], token[cut:])
            for token in ids
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]

    @functools.cached_property
    def unranked(self) -> bool:
        """Whether this is a SentencePiece vocabulary in which every merge has the same score."""
        if self.family != "llama":
            return False
        scores = {self.scores[self.ids[left + right]] for left, right in self.mergeable_pairs}
        return len(scores) == 1

    def strip_beside_specials(self, text: str, plain: bool) -> str:
        """Remove the white space next to special tokens that have llama.cpp's lstrip or rstrip.

        With `plain`, control tokens are ordinary text, and strip nothing.
        """
        if not self._strip_pattern:
            return text
        ignored = self.controls if plain else ()
        return self._strip_pattern.sub(lambda match: match[0 if match[1] in ignored else 1], text)

    @functools.cached_property
    def _strip_pattern(self) -> re.Pattern[str] | None:
        """A pattern for a special token (group 1) with the white space it strips, or else None.

        No key records which tokens strip, so llama.cpp infers it from the architecture and name.
        """
        if architecture_of(self.model).mask_takes_spaces and "<mask>" in self.ids:
            return re.compile(rf"(?<!{_ASCII_SPACE}){_ASCII_SPACE}+(<mask>)")
        if re.search("phi-?3", self.model.keys.text("general.name", "").lower()):
            tokens = set(self.specials) - {"<unk>", "<s>", "<|endoftext|>"}
            return re.compile(f"({_any_of(tokens)}){_ASCII_SPACE}+")
        return None


def _any_of(tokens: Iterable[str]) -> str:
    """Return a regex that matches any of the tokens, preferring the longest.

    Grouping the tokens by their first three characters keeps a search fast among thousands.
    """
    groups = itertools.groupby(sorted(tokens, reverse=True), lambda token: token[:3])
    branches = (
        f"{re.escape(start)}(?:{'|'.join(re.escape(token[3:]) for token in group)})"
        for start, group in groups
    )
    return "|".join(branches) or "(?!)"


@dataclass(frozen=True)
class PreTokenizer:
    """The regexes that split text into words for byte-level BPE, applied one after another.

    Where llama.cpp differs from the regex that a model's authors publish, these follow llama.cpp.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # the default of `add_bos_token`


_CONTRACTION = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"  # one space or symbol joins the word after it
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(letters: str, digits: str) -> str:
    """Return Llama 3's word regex, for a given class of letters and pattern of digits."""
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_WORD_PREFIX}[{letters}]+|{digits}|{symbols}|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    """Return a word regex in which a capital starts a word. llama.cpp knows only ASCII's cases."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    return (
        rf"{_WORD_PREFIX}{upper}*{lower}+{ending}|{_WORD_PREFIX}{upper}+{lower}*{ending}|{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# llama.cpp replaces non-ASCII white space before matching, so these ranges must not include any.
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff&&\\S]+"
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_HAN = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef"
    "\U0002f800-\U0002fa1f"
)
_KIMI = (
    rf"[{_HAN}]+|{_WORD_PREFIX}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTION}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_LLAMA3 = (_words(r"\p{L}", r"\p{N}{1,3}"),)
_THREE_DIGITS = "[0-9][0-9][0-9]"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    rf"\s?[{_DEEPSEEK_PUNCTUATION}]+",
    r"\s+$",
    _EAST_ASIAN,
    r"\p{N}+",
)
_QWEN2 = (_words(r"\p{L}", r"\p{N}"),)
_GPT4O = (_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)
_TEKKEN = (_cased_words("", r"\p{N}"),)

# Each key is a space-separated list of values of `tokenizer.ggml.pre`.
_PRE_TOKENIZERS = {
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2": PreTokenizer(_QWEN2),
    "qwen35": PreTokenizer((_words(r"\p{L}\p{M}", r"\p{N}"),)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": PreTokenizer(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "glm4 glm5": PreTokenizer(_LLAMA3, whole_words=True),
    "dbrx chatglm-bpe smaug-bpe": PreTokenizer(_LLAMA3),  # dbrx: Granite 4 and Phi-4
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(_GPT4O),  # gpt-4o: gpt-oss and Phi-4-mini
    "tekken pixtral": PreTokenizer(_TEKKEN, whole_words=True, adds_bos=True),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "smollm refact starcoder command-r": PreTokenizer((r"\p{N}", _GPT2)),  # and Granite 3
    "gpt-2 phi-2 granite-docling mpt olmo gigachat": PreTokenizer((_GPT2,)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
    "deepseek-v3 joyai-llm hunyuan-dense": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
}
PRE_TOKENIZERS = {name: row for names, row in _PRE_TOKENIZERS.items() for name in names.split()}
