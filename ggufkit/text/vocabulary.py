"""A GGUF's vocabulary as llama.cpp reads it, with the defaults and corrections of its loader."""

import functools
import re

from ggufkit.container.metadata import Kind
from ggufkit.container.model import Structure
from ggufkit.text.escaping import pattern_of
from ggufkit.text.splitting import SPLITTINGS

SPACE = "\u2581"  # how SentencePiece spells a space
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # values of `token_type`

# These are special whatever type the file gives them.
_MARKERS = """
    </s> <eos> <EOT> _<EOT> [EOS] [EOT] [e~[ <turn|> <end_of_turn> <end_of_utterance> <|end|>
    <|endoftext|> <|end_of_text|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <|ifm|im_end|>
    <|tool_response> <|call|> <|calls|> <|flush|> <|return|> <|start|> <|channel|> <|constrain|>
    <|message|> <\uff5cend\u2581of\u2581sentence\uff5c>
""".split()
# In a vocabulary with one of these, `</s>` closes an HTML tag.
_BESIDE_A_PLAIN_CLOSER = ("<|tool_response>", '<rfl:parameter name="')
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}
_BLANKS = "[ \t\n\v\f\r]+"  # only ASCII's are stripped


class Vocabulary:
    def __init__(self, model: Structure) -> None:
        self.model, self.keys = model, model.keys.under("tokenizer.ggml")
        self.tokens = self.keys.texts("tokens")
        self.family = self.keys.text("model", "none")
        self.pre = self.keys.text("pre", "") or "default"

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens)}

    @functools.cached_property
    def types(self) -> list[int]:
        return (self.keys.integers("token_type", []) + [NORMAL] * len(self))[: len(self)]

    @functools.cached_property
    def scores(self) -> list[float]:
        stored = self.model.metadata.get("tokenizer.ggml.scores")
        whole = stored is not None and stored.item_kind is Kind.I32
        scores = self.keys.integers("scores") if whole else self.keys.numbers("scores", [])
        return [*map(float, scores), *[0.0] * len(self)][: len(self)]

    def __len__(self) -> int:
        return len(self.tokens)

    def id_of(self, role: str) -> int | None:
        """The `bos`, `eos`, `unknown` or `padding` token."""
        token = self.keys.integer(f"{role}_token_id", -1)
        if not 0 <= token < len(self):
            token = _DEFAULT_IDS.get(self.family, {}).get(role, -1)
        return token if 0 <= token < len(self) else None

    @property
    def adds_bos(self) -> bool:
        if self.family == "gemma4":
            return True
        splitting = SPLITTINGS.get(self.pre)
        usual = self.family == "llama" or bool(splitting and splitting.adds_bos)
        return self.keys.flag("add_bos_token", usual)

    @property
    def adds_space(self) -> bool:
        """Whether a space is put before the text, and after each special token."""
        usual = self.family == "llama"
        return self.family in ("llama", "t5") and self.keys.flag("add_space_prefix", usual)

    @functools.cached_property
    def specials(self) -> list[str]:
        """The tokens that are found in the text before anything else is done to it."""
        typed = zip(self.tokens, self.types, strict=True)
        found = {token for token, kind in typed if kind in (UNKNOWN, CONTROL, USER_DEFINED)}
        found |= self.ids.keys() & _MARKERS
        if self.ids.keys() & _BESIDE_A_PLAIN_CLOSER:
            found.discard("</s>")
        return sorted(found - {""}, key=self.ids.__getitem__)

    @functools.cached_property
    def controls(self) -> frozenset[str]:
        """The special tokens that ordinary text never holds, even where it spells them."""
        return frozenset(
            token
            for token in self.specials
            if self.types[self.ids[token]] != USER_DEFINED or token in _MARKERS
        )

    @functools.cached_property
    def halves(self) -> list[tuple[str, str]]:
        """Every two tokens that together spell a third."""
        ids = self.ids
        return [
            (token[:cut], token[cut:])
            for token in ids
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]

    @functools.cached_property
    def unranked(self) -> bool:
        """SentencePiece whose scores put no merge before another."""
        if self.family != "llama":
            return False
        merged = (self.scores[self.ids[left + right]] for left, right in self.halves)
        return len(set(merged)) == 1

    def stripped(self, text: str, plain: bool) -> str:
        """The text without the white space that special tokens swallow. If it is `plain`, it has
        no control tokens to do so."""
        if not self._swallower:
            return text
        kept = self.controls if plain else ()
        return self._swallower.sub(lambda found: found[0] if found[1] in kept else found[1], text)

    @functools.cached_property
    def _swallower(self) -> re.Pattern[str] | None:
        """No key records this, so llama.cpp goes by the model's names."""
        if self.model.architecture in ("nomic-bert-moe", "jina-bert-v3") and "<mask>" in self.ids:
            return re.compile(rf"(?<!{_BLANKS[:-1]}){_BLANKS}(<mask>)")
        if re.search("phi-?3", self.model.keys.text("general.name", "").lower()):
            swallowing = set(self.specials) - {"<unk>", "<s>", "<|endoftext|>"}
            return re.compile(f"({pattern_of(swallowing).pattern}){_BLANKS}")
        return None
