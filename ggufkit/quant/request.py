"""What types were asked for, checked for sense but not yet against a model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ggufkit.container.types import TensorType
from ggufkit.decoding import read_text
from ggufkit.errors import InputError, UsageError, unused
from ggufkit.given import require_choice
from ggufkit.quant.formats import NAMES, cannot_encode, encodable
from ggufkit.quant.mixes import MIXES, Mix

KEEP = "keep"  # in place of a type
MIX_CHOICES = ("llama.cpp",)
MODEL_TYPES = tuple(dict.fromkeys((*MIXES, *NAMES)))  # all that a whole model may be given


def is_model_type(name: str) -> bool:
    return name.upper() in map(str.upper, MODEL_TYPES)


def require_tensor_type(name: str) -> None:
    if name.lower() == KEEP:
        return
    if name.upper() in MIXES and name.upper() not in NAMES:
        base = MIXES[name.upper()].base.name
        raise UsageError(f"{name} is a mix for a whole model. For a tensor, name a type, as {base}")
    encodable(name)


class Rule(NamedTuple):
    pattern: re.Pattern[str]
    type: str
    file: Path | None = None  # that it came from, and that may serve other models too

    @classmethod
    def parse(cls, text: str, file: Path | None = None) -> "Rule":
        pattern, _, name = text.rpartition("=")
        origin = f"in {file}," if file else "--tensor-type"
        if not pattern:
            raise UsageError(f"{origin} {text!r} is not REGEX=TYPE. For example: _exps=iq3")
        require_tensor_type(name)
        try:
            return cls(re.compile(pattern, re.IGNORECASE if file else 0), name, file)
        except re.error as error:
            raise UsageError(f"{origin} {pattern!r} is no regular expression: {error}") from None


def read_rules(path: Path, encoding: str | None = None) -> tuple[Rule, ...]:
    """As llama-quantize reads them: REGEX=TYPE, with any white space between."""
    remedy = "Give --tensor-type-file a text file with a REGEX=TYPE on each line"
    try:
        words = read_text(path, encoding).split()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error}). {remedy}") from None
    if not words:
        raise InputError(f"{path} is empty. {remedy}")
    return tuple(Rule.parse(word, path) for word in words)


@dataclass(frozen=True)
class TypeRequest:
    type: str | None = None  # for the tensors that no rule matches
    rules: tuple[Rule, ...] = ()  # the first match counts
    pure: bool = False  # every matrix gets the base type
    mixes: str | None = None  # whose mixes the names stand for; there is only the default
    output: str | None = None  # these two go before the rules
    embedding: str | None = None

    def __post_init__(self) -> None:
        for name in filter(None, (self.output, self.embedding)):
            require_tensor_type(name)
        if self.mixes:
            require_choice("mix", self.mixes, MIX_CHOICES)
        if not self.type:
            if self.pure or self.mixes:
                raise unused("--pure" if self.pure else "--mix", "a TYPE or --type")
        elif not is_model_type(self.type):
            raise cannot_encode(self.type, MODEL_TYPES)
        elif self.mixes and not self.mix:
            raise UsageError(f"llama-quantize has no mix {self.type}. Leave out --mix")

    def __bool__(self) -> bool:
        return bool(self.type or self.rules or self.output or self.embedding)

    @property
    def mix(self) -> Mix | None:
        """None for the names that llama-quantize lacks, each of which is one plain type."""
        return MIXES.get((self.type or "").upper())

    @property
    def label(self) -> str:
        """`type` as files are named."""
        name = self.type or ""
        return (
            self.mix.name if self.mix else name.upper() if name.upper() in NAMES else name.lower()
        )

    def rule_for(self, name: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.pattern.search(name)), None)

    def base(self, width: int = 256) -> TensorType:
        return self.mix.base if self.mix else encodable(self.type or "", width)
