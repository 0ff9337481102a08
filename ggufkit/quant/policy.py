"""Which type each tensor gets, from the options of `quantize`.

Nothing here reads tensor data, so `plan` can predict exactly the file that would be written.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ggufkit.container.header import TensorShape
from ggufkit.container.model import Structure
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import INTEGER_TYPES, TYPES, TensorType
from ggufkit.decoding import read_text
from ggufkit.errors import InputError, UsageError, unused_option
from ggufkit.llamacpp.kinds import is_adapter
from ggufkit.llamacpp.targets import Target
from ggufkit.llamacpp.tensors import needs_float
from ggufkit.quant import formats
from ggufkit.quant.formats import ENCODABLE, NEED_IMATRIX, TYPE_NAMES, parse_type
from ggufkit.quant.mixes import MIXES, Mix, mixed_types
from ggufkit.units import require_choice

KEEP = "keep"  # in place of a type's name, it leaves a tensor as it is
MIX_CHOICES = ("llama.cpp",)
MODEL_TYPES = tuple(dict.fromkeys((*MIXES, *TYPE_NAMES)))  # all that a whole model may be given
TOKENS, OUTPUT = "token_embd.weight", "output.weight"
EMBEDDINGS = (TOKENS, OUTPUT, TABLE)  # Gemma's per-layer embeddings have the table's name
_EMBEDDING_TYPE = TYPES["Q6_K"]
_WITHOUT_IMATRIX = TYPES["Q4_K"]  # for a tensor that llama-imatrix does not measure
# The preferred types for converting a tensor that the target engine cannot load.
_FOR_CONVERTING = "IQ3_S IQ4_XS IQ4_NL Q4_0 Q4_K Q5_0 Q6_K Q8_0 F16 BF16 F32".split()


def require_tensor_type(name: str) -> None:
    """Raise UsageError unless `name` is `keep` or a type for one tensor, as opposed to a mix."""
    if name.lower() == KEEP:
        return
    if name.upper() in MIXES and name.upper() not in TYPE_NAMES:
        base = MIXES[name.upper()].base.name
        raise UsageError(
            f"{name} is a mix for a whole model", f"For a tensor, name a type, as {base}"
        )
    parse_type(name)


class Rule(NamedTuple):
    """One `--tensor-type REGEX=TYPE`, or one such entry of a `--tensor-type-file`."""

    pattern: re.Pattern[str]
    type: str
    file: Path | None = None  # its file, if any. Files are reused, so such a rule may match nothing

    @classmethod
    def parse(cls, text: str, file: Path | None = None) -> "Rule":
        pattern, _, name = text.rpartition("=")
        origin = f"in {file}," if file else "--tensor-type"
        if not pattern:
            raise UsageError(f"{origin} {text!r} is not REGEX=TYPE", "For example: _exps=iq3")
        require_tensor_type(name)
        try:
            return cls(re.compile(pattern, re.IGNORECASE if file else 0), name, file)
        except re.error as error:
            raise UsageError(f"{origin} {pattern!r} is no regular expression: {error}") from None


def read_rules(path: Path, encoding: str | None = None) -> tuple[Rule, ...]:
    """Read a `--tensor-type-file` as llama-quantize does: REGEX=TYPE, separated by whitespace."""
    remedy = "Give --tensor-type-file a text file with a REGEX=TYPE on each line"
    try:
        entries = read_text(path, encoding).split()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error})", remedy) from None
    if not entries:
        raise InputError(f"{path} is empty", remedy)
    return tuple(Rule.parse(entry, path) for entry in entries)


@dataclass(frozen=True)
class TypeRequest:
    """The tensor types that the command-line options ask for. It is falsy if they ask for none."""

    type: str | None = None  # for the tensors that no rule matches
    rules: tuple[Rule, ...] = ()  # the first match counts
    pure: bool = False  # every matrix gets the base type
    mixes: str | None = None  # `--mix`: the program whose mixes to use; only llama.cpp is known
    output: str | None = None  # `--output-tensor-type`, which outranks the rules
    embedding: str | None = None  # `--token-embedding-type`, likewise
    copied: Mapping[str, str] = field(default_factory=dict)  # `--types-from`; rules outrank it

    def __post_init__(self) -> None:
        for name in filter(None, (self.output, self.embedding)):
            require_tensor_type(name)
        if self.mixes:
            require_choice("mix", self.mixes, MIX_CHOICES)
        if not self.type:
            if self.pure or self.mixes:
                raise unused_option("--pure" if self.pure else "--mix", "a TYPE or --type")
        elif self.type.upper() not in map(str.upper, MODEL_TYPES):
            raise formats.cannot_encode(self.type, MODEL_TYPES)
        elif self.mixes and not self.mix:
            raise UsageError(f"llama-quantize has no mix {self.type}", "Leave out --mix")

    def __bool__(self) -> bool:
        return bool(self.type or self.rules or self.output or self.embedding or self.copied)

    @property
    def mix(self) -> Mix | None:
        """The llama-quantize mix that `type` names, or None for another name, such as `iq3`."""
        return MIXES.get((self.type or "").upper())

    @property
    def label(self) -> str:
        """`type` as it is spelled in the names of output files."""
        if self.mix:
            return self.mix.name
        name = self.type or ""
        return name.upper() if name.upper() in TYPE_NAMES else name.lower()

    def rule_for(self, name: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.pattern.search(name)), None)

    def base(self, width: int = 256) -> TensorType:
        """Return the type for a matrix with rows of `width` values, if no rule applies."""
        return self.mix.base if self.mix else parse_type(self.type or "", width)


class Choice(NamedTuple):
    """The type chosen for one tensor, and the reason if it is not the requested one."""

    tensor: TensorShape
    type: TensorType
    note: str = ""  # the reason, logged after "N tensors". It may have a {width} placeholder
    spared: bool = False  # it keeps its type only because the new one would be no smaller

    @property
    def changes(self) -> bool:
        return self.type != self.tensor.type


def choose_types(
    model: Structure,
    tensors: Iterable[TensorShape],
    request: TypeRequest,
    imatrix: bool = False,
    target: Target | None = None,
) -> Iterator[Choice]:
    """Yield the type that the request gives each of `tensors`, in order. `imatrix` says whether an
    importance matrix is available, which changes some mixes."""
    mix, tensors = request.mix, list(tensors)
    named = {t.name: name for t in tensors if (name := _named_type(t.name, model, request))}
    as_in_a_mix = bool(mix or request.copied)
    convertible = {t.name for t in tensors if _is_convertible(t, model, mixed=as_in_a_mix)}
    mixed = {}
    if mix and not request.pure and not is_adapter(model):
        left = [t for t in tensors if t.name in convertible and t.name not in named]
        mixed = mixed_types(mix, model, left, imatrix)
    for tensor in tensors:
        name = named.get(tensor.name, "")
        if not (name or request.type) or name.lower() == KEEP:
            yield Choice(tensor, tensor.type)
        elif not tensor.type.known:
            yield Choice(tensor, tensor.type, f"copied, as they have a fork's {tensor.type.name}")
        elif tensor.name not in convertible:
            note = "left alone, as llama.cpp needs them in float" if name else ""
            yield Choice(tensor, tensor.type, note)
        elif name:
            yield _choose(tensor, parse_type(name, tensor.shape[0]), target)
        else:
            yield _choose(tensor, mixed.get(tensor.name) or _base_type(tensor, request), target)


def unassigned_tensors(
    model: Structure, tensors: Iterable[TensorShape], request: TypeRequest
) -> list[str]:
    """Return the names of the tensors whose type a size budget may choose: those that can be
    quantized, and that no option gave a type."""
    convertible = (t for t in tensors if t.type.known and _is_convertible(t, model, mixed=False))
    return [t.name for t in convertible if not _named_type(t.name, model, request)]


def _is_convertible(tensor: TensorShape, model: Structure, mixed: bool) -> bool:
    return tensor.type not in INTEGER_TYPES and not needs_float(tensor, model, mixed=mixed)


def _named_type(name: str, model: Structure, request: TypeRequest) -> str | None:
    """Return the type that --tensor-type, --output-tensor-type or --token-embedding-type names for
    this tensor, if any. The options have llama-quantize's precedence."""
    from_rule = rule.type if (rule := request.rule_for(name)) else request.copied.get(name)
    if name == OUTPUT:
        return request.output or from_rule
    if name not in EMBEDDINGS:
        return from_rule
    if name == TOKENS:
        explicit = request.embedding or from_rule
    else:
        explicit = from_rule or request.embedding
    serves_as_output = OUTPUT not in model.tensors and not request.pure
    return explicit or (request.output if serves_as_output and request.output != KEEP else None)


def _base_type(tensor: TensorShape, request: TypeRequest) -> TensorType:
    """Return the request's base type, raised to Q6_K for embeddings except in a mix or --pure."""
    kind = request.base(tensor.shape[0])
    raised = tensor.name in EMBEDDINGS and not request.mix and not request.pure
    return _EMBEDDING_TYPE if raised and kind.bits < _EMBEDDING_TYPE.bits else kind


def _choose(tensor: TensorShape, wanted: TensorType, target: Target | None) -> Choice:
    """Choose `wanted`, or its fallback if the row width does not fit. Keep the tensor's current
    type if that choice would not make it smaller, unless a float type was requested or the target
    engine cannot load the current type."""
    old, kind = tensor.type, formats.with_fallback(wanted, tensor.shape[0])
    fallback_no_smaller = kind not in (wanted, old) and kind.bits >= old.bits
    no_gain = formats.saves_nothing(old, kind) or fallback_no_smaller
    if no_gain and (not target or target.accepts(old)):
        note = f"keep their {old.name}, as {kind.name} would be no smaller"
        return Choice(tensor, old, note, spared=True)
    if kind == wanted:
        return Choice(tensor, kind)
    cause = f"{wanted.name} needs rows in multiples of {wanted.block}, not {{width}}"
    return Choice(tensor, kind, f"fall back to {kind.name}: {cause}")


def without_imatrix(choice: Choice, target: Target | None) -> Choice:
    """Choose Q4_K instead of a type that needs an imatrix, for a tensor that can have none."""
    safe = _choose(choice.tensor, _WITHOUT_IMATRIX, target)
    return safe._replace(
        note=f"get {safe.type.name}, as llama-imatrix measures nothing outside the blocks"
    )


def needs_imatrix(choice: Choice, request: TypeRequest) -> bool:
    """Tell whether llama-quantize would refuse to make this choice without an imatrix."""
    kind = choice.type.name
    needy = kind in NEED_IMATRIX or (kind, request.label) == ("Q2_K", "Q2_K_S")
    return needy and choice.changes and choice.tensor.name not in EMBEDDINGS


def type_for_target(tensor: TensorShape, target: Target) -> TensorType:
    """Return a type for the tensor that the target engine can load. That is its current type if
    possible, or else the smallest with more bits, so that converting adds little to its error."""
    if target.accepts(tensor.type):
        return tensor.type
    width = tensor.shape[0] if tensor.shape else 1
    usable = [kind for kind in ENCODABLE if target.accepts(kind) and kind.fits(width)]
    usable = [kind for kind in usable if kind.name not in NEED_IMATRIX]
    if not tensor.type.known or not usable:
        raise UsageError(
            f"{tensor.name} is {tensor.type.name}, and ggufkit cannot turn it into anything that "
            f"{target.name} loads",
            "Start from an F16 release",
        )
    usable = [kind for kind in usable if kind.name in _FOR_CONVERTING] or usable
    return next((kind for kind in usable if kind.bits > tensor.type.bits), usable[-1])
