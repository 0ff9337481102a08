"""Which type each tensor gets. It is pure, so `plan` forecasts the very file that is written."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ggufkit.container.floats import is_adapter, needs_float
from ggufkit.container.header import TensorShape
from ggufkit.container.model import Outline
from ggufkit.container.roles import TABLE
from ggufkit.container.types import INTEGER_TYPES, TYPES, TensorType
from ggufkit.errors import UsageError
from ggufkit.quant.formats import ENCODABLE, NEED_IMATRIX, PLAIN, encodable, fitting
from ggufkit.quant.mixes import mixed_types
from ggufkit.quant.request import KEEP, TypeRequest
from ggufkit.store.targets import Target

TOKENS, OUTPUT = "token_embd.weight", "output.weight"
EMBEDDINGS = (TOKENS, OUTPUT, TABLE)  # the last as Gemma uses it
_EMBEDDING_TYPE = TYPES["Q6_K"]
_NO_SMALLER = "would be no smaller"
_MOST_QUANTIZED_BITS = 10  # a type with more is a float one


class Choice(NamedTuple):
    tensor: TensorShape
    type: TensorType
    note: str = ""  # why it is not the type asked for, to follow "3 tensors". It may hold {width}

    @property
    def changes(self) -> bool:
        return self.type != self.tensor.type

    @property
    def spared(self) -> bool:
        """Whether it keeps its type only because the new one would be no smaller."""
        return self.note.endswith(_NO_SMALLER)

    @property
    def in_vain(self) -> bool:
        """Whether it loses a second time, and gets no smaller for it."""
        old, new = self.tensor.type, self.type
        return self.changes and new.quantized and old.bits <= new.bits


def choose_types(
    model: Outline, tensors: Iterable[TensorShape], request: TypeRequest, imatrix: bool = False
) -> Iterator[Choice]:
    """A choice for each of `tensors`, in order."""
    mix, tensors = request.mix, list(tensors)
    named = {t.name: name for t in tensors if (name := _named_type(t.name, model, request))}
    free = {
        t.name
        for t in tensors
        if t.type not in INTEGER_TYPES and not needs_float(t, model, mixed=bool(mix))
    }
    mixed = {}
    if mix and not request.pure and not is_adapter(model):
        left = [t for t in tensors if t.name in free and t.name not in named]
        mixed = mixed_types(mix, model, left, imatrix)
    for tensor in tensors:
        name = named.get(tensor.name)
        if not (name or request.type) or (name or "").lower() == KEEP:
            yield Choice(tensor, tensor.type)
        elif not tensor.type.known:
            yield Choice(tensor, tensor.type, f"copied, as they have a fork's {tensor.type.name}")
        elif tensor.name not in free:
            note = "left alone, as llama.cpp needs them in float" if name else ""
            yield Choice(tensor, tensor.type, note)
        elif name:
            yield _fitted(tensor, encodable(name, tensor.shape[0]), thrifty=not mix)
        else:
            yield _by_default(tensor, request, mixed.get(tensor.name))


def left_open(model: Outline, tensors: Iterable[TensorShape], request: TypeRequest) -> list[str]:
    """The tensors whose type a budget may choose: those that can have one, and were given none."""
    return [
        t.name
        for t in tensors
        if t.type.known and t.type not in INTEGER_TYPES and not needs_float(t, model)
        if not _named_type(t.name, model, request)
    ]


def _named_type(name: str, model: Outline, request: TypeRequest) -> str | None:
    """The options rank as in llama-quantize."""
    ruled = next((rule.type for rule in request.rules if rule.pattern.search(name)), None)
    if name == OUTPUT:
        return request.output or ruled
    if name not in EMBEDDINGS:
        return ruled
    own = (request.embedding or ruled) if name == TOKENS else (ruled or request.embedding)
    serves_as_output = OUTPUT not in model.tensors and not request.pure
    return own or (request.output if serves_as_output and request.output != KEEP else None)


def _by_default(tensor: TensorShape, request: TypeRequest, mixed: TensorType | None) -> Choice:
    kind = mixed or request.base(tensor.shape[0])
    raised = tensor.name in EMBEDDINGS and kind.bits < _EMBEDDING_TYPE.bits
    if raised and not request.mix and not request.pure:
        choice = _fitted(tensor, _EMBEDDING_TYPE, thrifty=True)
        return choice._replace(type=tensor.type) if choice.type.bits >= tensor.type.bits else choice
    choice = _fitted(tensor, kind, thrifty=not request.mix)
    plain = not request.mix and request.label.upper() in PLAIN
    no_gain = choice.changes and tensor.type.bits <= min(choice.type.bits, _MOST_QUANTIZED_BITS)
    if no_gain and kind.quantized and not plain:
        note = f"keep their {tensor.type.name}, as {choice.type.name} {_NO_SMALLER}"
        return Choice(tensor, tensor.type, note)
    return choice


def _fitted(tensor: TensorShape, wanted: TensorType, thrifty: bool) -> Choice:
    """If `thrifty`, a fallback must be smaller than what is there."""
    if wanted.fits(width := tensor.shape[0]):
        return Choice(tensor, wanted)
    kind = fitting(wanted, width)
    if thrifty and kind.bits >= tensor.type.bits:
        kind = tensor.type
    cause = f"{wanted.name} needs rows in multiples of {wanted.block}, not {{width}}"
    return Choice(tensor, kind, f"fall back to {kind.name}: {cause}")


def needs_imatrix(choice: Choice, request: TypeRequest) -> bool:
    """Where llama-quantize would refuse to go on without one."""
    lean = choice.type.name == "Q2_K" and request.label == "Q2_K_S"
    needy = lean or choice.type.name in NEED_IMATRIX
    return needy and choice.changes and choice.tensor.name not in EMBEDDINGS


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
