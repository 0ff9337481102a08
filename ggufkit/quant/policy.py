"""Which type each tensor gets. It is pure, so `plan` forecasts the very file that is written."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ggufkit.container.header import TensorShape
from ggufkit.container.roles import TABLE, needs_float
from ggufkit.container.types import INTEGER_TYPES, TYPES, TensorType
from ggufkit.errors import UsageError, unused
from ggufkit.quant.formats import ENCODABLE, PLAIN, encodable, fitting
from ggufkit.store.targets import Target

EMBEDDINGS = ("token_embd.weight", "output.weight", TABLE)  # the last as Gemma uses it
_EMBEDDING_TYPE = TYPES["Q6_K"]


class Rule(NamedTuple):
    pattern: re.Pattern[str]
    type: str

    @classmethod
    def parse(cls, text: str) -> "Rule":
        pattern, _, name = text.rpartition("=")
        if not pattern:
            raise UsageError(f"--tensor-type {text!r} is not REGEX=TYPE. For example: _exps=iq3")
        encodable(name)
        try:
            return cls(re.compile(pattern), name)
        except re.error as error:
            message = f"--tensor-type {pattern!r} is no regular expression: {error}"
            raise UsageError(message) from None


@dataclass(frozen=True)
class TypeRequest:
    type: str | None = None  # for the tensors that no rule matches
    rules: tuple[Rule, ...] = ()  # the first match counts
    pure: bool = False  # embeddings get no extra bits

    def __post_init__(self) -> None:
        if self.type:
            encodable(self.type)
        elif self.pure:
            raise unused("--pure", "--type")

    def __bool__(self) -> bool:
        return bool(self.type or self.rules)


class Choice(NamedTuple):
    tensor: TensorShape
    type: TensorType
    note: str = ""  # why it is not the type that was asked for, to follow "3 tensors"


def choose_types(tensors: Iterable[TensorShape], request: TypeRequest) -> Iterator[Choice]:
    """A choice for every tensor, in order. A hashed table has options of its own: leave it out."""
    for tensor in tensors:
        ruled = next((r.type for r in request.rules if r.pattern.search(tensor.name)), None)
        if not (name := ruled or request.type):
            yield Choice(tensor, tensor.type)
        elif not tensor.type.known:
            yield Choice(tensor, tensor.type, f"copied, as they have a fork's {tensor.type.name}")
        elif needs_float(tensor) or tensor.type in INTEGER_TYPES:
            note = "left alone, as llama.cpp needs them in float" if ruled else ""
            yield Choice(tensor, tensor.type, note)
        else:
            yield _for_matrix(tensor, name, literally=bool(ruled) or request.pure)


def _for_matrix(tensor: TensorShape, name: str, literally: bool) -> Choice:
    width = tensor.shape[0]
    asked = wanted = encodable(name, width)
    if not literally and tensor.name in EMBEDDINGS and wanted.bits < _EMBEDDING_TYPE.bits:
        wanted = _EMBEDDING_TYPE
    kind = fitting(wanted, width)
    if kind != asked and kind.bits >= tensor.type.bits:
        kind = tensor.type  # a substitute must not make a tensor both larger and worse
    if wanted.fits(width):
        return Choice(tensor, kind)
    cause = f"{wanted.name} needs rows in multiples of {wanted.block}, not {width}"
    return Choice(tensor, kind, f"fall back to {kind.name}: {cause}")


def type_for_target(tensor: TensorShape, target: Target) -> TensorType:
    """Its own if the engine loads that. Otherwise the smallest type with more bits, so that
    converting adds less error than there was."""
    if target.accepts(tensor.type):
        return tensor.type
    width = tensor.shape[0] if tensor.shape else 1
    usable = [kind for kind in ENCODABLE if target.accepts(kind) and kind.fits(width)]
    if not tensor.type.known or not usable:
        raise UsageError(
            f"{tensor.name} is {tensor.type.name}, and ggufkit cannot turn it into anything that "
            f"{target.name} loads. Start from an F16 release"
        )
    usable = [kind for kind in usable if kind.name in PLAIN] or usable
    return next((kind for kind in usable if kind.bits > tensor.type.bits), usable[-1])
