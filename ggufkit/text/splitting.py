"""How each family of tokenizers cuts text into words, by llama.cpp's name for the family.

A family's patterns apply one after another. Where llama.cpp departs from the pattern that a model
publishes, these follow llama.cpp.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # one space or sign goes with the word after it
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(letters: str, digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    """A capital starts a new word. To llama.cpp, only ASCII's letters have a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    return (
        rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}|{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# llama.cpp makes all white space ASCII before it matches these, so that no range holds any.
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
    rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTION}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_LLAMA3 = (_words(r"\p{L}", r"\p{N}{1,3}"),)
_THREE_DIGITS = "[0-9][0-9][0-9]"

_FAMILIES = {
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan", "solar-open", "grok-2"):
        Splitting((_words(r"\p{L}", r"\p{N}"),)),
    ("qwen35",): Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"):
        Splitting(_LLAMA3, whole_words=True, adds_bos=True),
    ("glm4", "glm5"): Splitting(_LLAMA3, whole_words=True),
    ("dbrx", "chatglm-bpe", "smaug-bpe"): Splitting(_LLAMA3),  # dbrx: Granite 4 and Phi-4
    ("gpt-4o", "llama4", "kanana2", "minimax-m2"):  # gpt-4o: gpt-oss and Phi-4-mini
        Splitting((_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
    ("tekken", "pixtral"):
        Splitting((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
    ("kimi-k2",): Splitting((_KIMI,)),
    ("smollm", "refact", "starcoder", "command-r"): Splitting((r"\p{N}", _GPT2)),  # and Granite 3
    ("gpt-2", "phi-2", "granite-docling", "mpt", "olmo", "gigachat"): Splitting((_GPT2,)),
    ("falcon",): Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)),
    ("default",): Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
    ("deepseek-v3", "joyai-llm", "hunyuan-dense"): Splitting(_DEEPSEEK_V3),
    ("deepseek-coder",): Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    ("deepseek-llm",): Splitting((
        r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", rf"\s?[{_DEEPSEEK_PUNCTUATION}]+", r"\s+$",
        _EAST_ASIAN, r"\p{N}+",
    )),
}  # fmt: skip
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names}
