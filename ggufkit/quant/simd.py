"""SIMD vectors of 16 float32 or int32 lanes, for use inside numba kernels.

Vectors support Python's operators and mix with scalars. `>>` is a logical shift, and there is no
unary minus: write `0.0 - x`. LLVM compiles each operation for the host CPU, to anything from four
NEON instructions to one of AVX-512. There are no bounds checks.

The first part of this module registers the vector types with numba. A function marked `@_operation`
does not compute its result: it emits the LLVM instructions for a call in a kernel, given the IR
builder `b` and the call's arguments `a`. Its docstring shows how a kernel calls it.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from llvmlite import ir
from llvmlite.binding import get_process_triple
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_jitable, register_model

LANES = 16
Lanes = Any  # a vector, as seen by the type checker
F = TypeVar("F", bound=Callable[..., Any])
_I8, _I16, _I32, _I64, _F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()


def inlined(function: F, allocates: bool = False) -> F:
    """Mark a helper that is inlined into kernels, and may take and return vectors. It may create or
    return arrays only if `allocates` is true, which turns on numba's reference counting."""
    decorate = register_jitable(forceinline=True, error_model="numpy", _nrt=allocates)
    return cast(F, decorate(function))


class _Vector(types.Type):  # type: ignore[misc]
    """The numba type of a SIMD vector."""


FLOATS, INTS, MASK = _Vector("floats"), _Vector("ints"), _Vector("mask")
_ELEMENTS = {FLOATS: _F32, INTS: _I32, MASK: ir.IntType(1)}


def _vector_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


register_model(_Vector)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _vector_of(_ELEMENTS[kind]))
)


@dataclass
class _Arguments:
    """The arguments of one call of a vector operation, with helpers for emitting LLVM IR."""

    context: Any
    builder: Any
    arg_types: Any  # numba types
    values: Any  # LLVM values

    def vector(self, i: int, kind: Any) -> Any:
        """Return argument i as a vector of FLOATS or INTS. A scalar is broadcast to every lane."""
        value, b = self.values[i], self.builder
        if self.arg_types[i] == INTS and kind == FLOATS:
            return b.sitofp(value, _vector_of(_F32))
        if isinstance(self.arg_types[i], _Vector):
            return value
        scalar_type = types.float32 if kind == FLOATS else types.int32
        scalar = self.context.cast(b, value, self.arg_types[i], scalar_type)
        first = b.insert_element(_vector_of(_ELEMENTS[kind])(ir.Undefined), scalar, _I32(0))
        return self.shuffle(first, first, [0] * LANES)

    def index(self, i: int) -> Any:
        return self.context.cast(self.builder, self.values[i], self.arg_types[i], types.int64)

    def address(self, i: int, at: Any, pointee: Any = None) -> Any:
        """Emit the IR for `&array[at]`, where the array is argument i. If `pointee` is given, cast
        the pointer to point to that LLVM type."""
        array_struct = self.context.make_array(self.arg_types[i])
        array = array_struct(self.context, self.builder, self.values[i])
        item = self.builder.gep(array.data, [at])
        return self.builder.bitcast(item, pointee.as_pointer()) if pointee else item

    def element_type(self, i: int) -> Any:
        return self.context.get_data_type(self.arg_types[i].dtype)

    def shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(lanes))

    def unpack(self, vector: Any) -> list[Any]:
        return [self.builder.extract_element(vector, _I32(lane)) for lane in range(LANES)]

    def pack(self, items: list[Any]) -> Any:
        vector = _vector_of(items[0].type)(ir.Undefined)
        for lane, item in enumerate(items):
            vector = self.builder.insert_element(vector, item, _I32(lane))
        return vector

    def widened(self, vector: Any, signed: bool) -> Any:
        if vector.type.element in (_F32, _I32):
            return vector
        return (self.builder.sext if signed else self.builder.zext)(vector, _vector_of(_I32))


Emit = Callable[[Any, _Arguments], Any]  # given the IR builder and the arguments


def _register(key: Any, result: Any, emit: Emit, *overloads: tuple[Any, ...]) -> None:
    """Make `key`, a function or operator, callable in kernels. `emit` generates its code, and
    `result` is as in `_operation`. Any `overloads` restrict its argument types."""

    def typer(self: Any, arg_types: Any, keywords: Any) -> Any:
        arg_types = tuple(map(types.unliteral, arg_types))
        kind = result if isinstance(result, types.Type) else result(arg_types)
        return kind and signature(kind, *arg_types)

    def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
        value = emit(builder, _Arguments(context, builder, called.args, values))
        return context.get_dummy_value() if value is None else value

    template = type("Operation", (AbstractTemplate,), {"key": key, "generic": typer})
    infer_global(key, types.Function(template))
    for overload in overloads or [(types.VarArg(types.Any),)]:
        lower_builtin(key, *overload)(lower)


def _operation(result: Any) -> Callable[[Emit], Callable[..., Any]]:
    """Turn a function that emits LLVM IR into an operation that kernels can call. `result` is the
    operation's numba type, or a function that derives it from the argument types."""

    def define(emit: Emit) -> Callable[..., Any]:
        _register(emit, result, emit)
        return emit

    return define


def _promoted_type(arg_types: Any) -> Any:
    return FLOATS if any(k == FLOATS or isinstance(k, types.Float) for k in arg_types) else INTS


def _loaded_type(arg_types: Any) -> Any:
    return FLOATS if arg_types[0].dtype == types.float32 else INTS


def _define_operator(name: str, for_floats: str = "", for_ints: str = "", symbol: str = "") -> None:
    """Overload `operator.<name>` for vectors. Arithmetic takes the names of the IR builder's
    methods, and also gets an in-place form. A comparison takes its `symbol`, and gives a MASK."""

    def result(arg_types: Any) -> Any:
        if any(isinstance(kind, _Vector) for kind in arg_types):
            return MASK if symbol or MASK in arg_types else _promoted_type(arg_types)
        return None

    def emit(b: Any, a: _Arguments) -> Any:
        kind = _promoted_type(a.arg_types)
        x, y = a.vector(0, kind), a.vector(1, kind)
        if symbol:
            return (b.fcmp_ordered if kind == FLOATS else b.icmp_signed)(symbol, x, y)
        if kind == FLOATS:
            return getattr(b, for_floats)(x, y, flags=["contract"])
        return getattr(b, for_ints)(x, y)

    overloads = (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)
    for key in (name,) if symbol else (name, f"i{name.rstrip('_')}"):
        _register(getattr(operator, key), result, emit, *overloads)


_define_operator("add", "fadd", "add")
_define_operator("sub", "fsub", "sub")
_define_operator("mul", "fmul", "mul")
_define_operator("truediv", "fdiv")
_define_operator("and_", for_ints="and_")
_define_operator("or_", for_ints="or_")
_define_operator("xor", for_ints="xor")
_define_operator("lshift", for_ints="shl")
_define_operator("rshift", for_ints="lshr")
_define_operator("lt", symbol="<")
_define_operator("gt", symbol=">")
_define_operator("eq", symbol="==")


# ---- Making and converting ----


@_operation(INTS)
def lane_numbers(b: Any, a: _Arguments) -> Any:
    """lane_numbers() is the vector 0, 1, ... 15."""
    return _vector_of(_I32)(list(range(LANES)))


@_operation(FLOATS)
def floats(b: Any, a: _Arguments) -> Any:
    """floats(x) converts a scalar or vector to float32. A scalar is broadcast to every lane."""
    return a.vector(0, FLOATS)


@_operation(INTS)
def ints(b: Any, a: _Arguments) -> Any:
    """ints(x) converts a scalar or vector to int32. Floats are truncated, and must be in range."""
    if a.arg_types[0] == FLOATS:
        return b.fptosi(a.values[0], _vector_of(_I32))
    return a.vector(0, INTS)


@_operation(lambda arg_types: INTS if arg_types[0] == FLOATS else FLOATS)
def reinterpret(b: Any, a: _Arguments) -> Any:
    """reinterpret(x) casts the bits of floats to integers, or of integers to floats."""
    return b.bitcast(a.values[0], _vector_of(_I32 if a.arg_types[0] == FLOATS else _F32))


# ---- Lane by lane ----


@_operation(lambda arg_types: _promoted_type(arg_types[1:]))
def select(b: Any, a: _Arguments) -> Any:
    """select(mask, if_true, if_false) picks each lane from one of two vectors."""
    kind = _promoted_type(a.arg_types[1:])
    return b.select(a.values[0], a.vector(1, kind), a.vector(2, kind))


def _float_function(name: str) -> Callable[..., Any]:
    def emit(b: Any, a: _Arguments) -> Any:
        prototype = ir.FunctionType(_vector_of(_F32), [_vector_of(_F32)])
        function = cgutils.get_or_insert_function(b.module, prototype, f"llvm.{name}.v16f32")
        return b.call(function, a.values)

    return _operation(FLOATS)(emit)


absolute, rounded, square_root = map(_float_function, ("fabs", "rint", "sqrt"))


@inlined
def minimum(x: Lanes, y: Lanes) -> Lanes:
    """Return the smaller value of each lane, or `y` where `x` is NaN."""
    return select(x < y, x, y)


@inlined
def maximum(x: Lanes, y: Lanes) -> Lanes:
    return select(x > y, x, y)


@inlined
def clamp(x: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return minimum(maximum(x, low), high)


@inlined
def keep_best(candidate: Lanes, cost: Lanes, best: Lanes, best_cost: Lanes) -> tuple[Lanes, Lanes]:
    """Return (candidate, cost) in the lanes where its cost is lower, and else (best, best_cost)."""
    return select(cost < best_cost, candidate, best), minimum(cost, best_cost)


# ---- Across lanes ----


def _lane_swap(distance: int) -> Callable[..., Any]:
    lanes = [lane ^ distance for lane in range(LANES)]
    define = _operation(lambda arg_types: arg_types[0])
    return define(lambda b, a: a.shuffle(a.values[0], a.values[0], lanes))


# Lane i gets the value of lane i ^ 1, i ^ 2, i ^ 4 or i ^ 8.
swap_1, swap_2, swap_4, swap_8 = map(_lane_swap, (1, 2, 4, 8))


@inlined
def sum_of_8(x: Lanes) -> Lanes:
    """Sum lanes 0-7 and lanes 8-15 separately, and broadcast each sum to its eight lanes."""
    x += swap_1(x)
    x += swap_2(x)
    return x + swap_4(x)


@inlined
def max_of_8(x: Lanes) -> Lanes:
    x = maximum(x, swap_1(x))
    x = maximum(x, swap_2(x))
    return maximum(x, swap_4(x))


@_operation(types.float32)
def _first_lane(b: Any, a: _Arguments) -> Any:
    return a.unpack(a.values[0])[0]


@inlined
def total(x: Lanes) -> Any:
    """Return the sum of all lanes, as a scalar."""
    return _first_lane(sum_of_8(x + swap_8(x)))


# ---- Memory. Arrays must be contiguous. They are indexed as if flat, in elements. ----


@_operation(_loaded_type)
def load(b: Any, a: _Arguments) -> Any:
    """load(array, at) reads 16 elements. Narrow integers are widened."""
    vector = b.load(a.address(0, a.index(1), _vector_of(a.element_type(0))), align=1)
    return a.widened(vector, getattr(a.arg_types[0].dtype, "signed", False))


@_operation(types.void)
def store(b: Any, a: _Arguments) -> Any:
    """store(array, at, vector) writes 16 elements. Integers are truncated to the array's width."""
    kind = _vector_of(a.element_type(0))
    vector = a.values[2] if a.values[2].type == kind else b.trunc(a.values[2], kind)
    b.store(vector, a.address(0, a.index(1), kind), align=1)


@_operation(_loaded_type)
def gather(b: Any, a: _Arguments) -> Any:
    """gather(array, indices) reads `array[index]` for each lane, as a float or unsigned integer."""
    offsets = (b.zext(offset, _I64) for offset in a.unpack(a.values[1]))
    return a.widened(a.pack([b.load(a.address(0, offset)) for offset in offsets]), False)


@_operation(INTS)
def look_up(b: Any, a: _Arguments) -> Any:
    """look_up(table, codes) reads `table[code]` for each lane, from 16 signed bytes. On x86 it
    emits PSHUFB explicitly, because LLVM does not always recognize the pattern."""
    table = b.load(a.address(0, _I64(0), _vector_of(_I8)), align=1)
    codes = b.trunc(a.values[1], _vector_of(_I8))
    if "+ssse3" in a.context.codegen().magic_tuple()[2].split(","):
        kind = ir.FunctionType(_vector_of(_I8), [_vector_of(_I8)] * 2)
        shuffle = cgutils.get_or_insert_function(b.module, kind, "llvm.x86.ssse3.pshuf.b.128")
        return a.widened(b.call(shuffle, [table, codes]), True)
    return a.widened(a.pack([b.extract_element(table, code) for code in a.unpack(codes)]), True)


@_operation(FLOATS)
def load_quads(b: Any, a: _Arguments) -> Any:
    """load_quads(array, i, j, k, l) joins four rows of an [n, 4] float array into one vector."""
    quad = ir.VectorType(_F32, 4)
    rows = [b.load(a.address(0, b.shl(a.index(i), _I64(2)), quad), align=1) for i in (1, 2, 3, 4)]
    halves = [a.shuffle(rows[i], rows[i + 1], list(range(8))) for i in (0, 2)]
    return a.shuffle(halves[0], halves[1], list(range(LANES)))


@_operation(types.UniTuple(INTS, 4))
def gather_quads(b: Any, a: _Arguments) -> Any:
    """gather_quads(array, rows) reads one row of an [n, 4] int32 array for each lane. It returns
    four vectors, one for each column."""
    quad = ir.VectorType(_I32, 4)
    offsets = (b.shl(b.zext(row, _I64), _I64(2)) for row in a.unpack(a.values[1]))
    rows = [b.load(a.address(0, offset, quad), align=1) for offset in offsets]
    # The transpose is done within each group of four lanes, which is fast on every CPU.
    halves = [a.shuffle(rows[i], rows[i + 4], list(range(8))) for i in (0, 1, 2, 3, 8, 9, 10, 11)]
    four = [a.shuffle(halves[i], halves[i + 4], list(range(LANES))) for i in range(4)]
    low = [i // 4 * 4 + i % 4 // 2 + i % 2 * LANES for i in range(LANES)]  # as x86's UNPCKLPS
    interleaves = low, [lane + 2 for lane in low]
    for _ in range(2):
        four = [a.shuffle(four[i], four[i + 2], lanes) for i in range(2) for lanes in interleaves]
    return cgutils.pack_array(b, four)


def _scalar_loader(kind: Any) -> Callable[..., Any]:
    def emit(b: Any, a: _Arguments) -> Any:
        return b.zext(b.load(a.address(0, a.index(1), kind), align=1), _I64)

    return _operation(types.int64)(emit)


def _scatterer(kind: Any) -> Callable[..., Any]:
    def emit(b: Any, a: _Arguments) -> Any:
        for offset, item in zip(a.unpack(a.values[2]), a.unpack(a.values[3]), strict=True):
            address = a.address(0, b.add(a.index(1), b.zext(offset, _I64)), kind)
            b.store(item if kind == _I32 else b.trunc(item, kind), address, align=1)

    return _operation(types.void)(emit)


# u16_at(data, at) reads one unsigned scalar from a byte array, at byte offset `at`.
u8_at, u16_at, u32_at = map(_scalar_loader, (_I8, _I16, _I32))
# put_u16(data, base, offsets, numbers) scatters each lane's number to byte `base + offset`.
put_u8, put_u16, put_u32 = map(_scatterer, (_I8, _I16, _I32))


@_operation(types.void)
def transpose(b: Any, a: _Arguments) -> Any:
    """transpose(target, to, source, start, stride) transposes 16 x 16 floats. Row r is read at
    `source[start + r * stride]`, and the result is written contiguously at `target[to]`."""
    offsets = (b.add(a.index(3), b.mul(a.index(4), _I64(row))) for row in range(LANES))
    rows = [b.load(a.address(2, offset, _vector_of(_F32)), align=1) for offset in offsets]
    low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    interleaves = low, [lane + 8 for lane in low]
    for _ in range(4):  # Interleaving row i with row i + 8, four times over, is a transpose.
        rows = [a.shuffle(rows[i], rows[i + 8], lanes) for i in range(8) for lanes in interleaves]
    for i, row in enumerate(rows):
        b.store(row, a.address(0, b.add(a.index(1), _I64(i * LANES)), _vector_of(_F32)), align=1)


# ---- F16, held in the low 16 bits of an integer: 1 of sign, 5 of exponent, 10 of fraction ----

_EXTRA_BITS = 13  # the fraction bits that F32 has and F16 lacks
_BIAS_GAP = 112  # F32's exponent bias minus F16's
_HALF_INFINITY, _HALF_NAN, _F32_INFINITY = 0x7C00, 0x7E00, 0x7F800000
_MIN_NORMAL_HALF = 2.0**-14


@_operation(FLOATS)
def _native_from_half(b: Any, a: _Arguments) -> Any:
    bits = b.trunc(a.vector(0, INTS), _vector_of(_I16))
    return b.fpext(b.bitcast(bits, _vector_of(ir.HalfType())), _vector_of(_F32))


@_operation(INTS)
def _native_to_half(b: Any, a: _Arguments) -> Any:
    halves = b.fptrunc(a.values[0], _vector_of(ir.HalfType()))
    return b.zext(b.bitcast(halves, _vector_of(_I16)), _vector_of(_I32))


@inlined
def portable_from_half(bits: Lanes) -> Lanes:
    magnitude = ints(bits) & 0x7FFF
    # Multiplying corrects the exponent, of subnormals too.
    finite = reinterpret(reinterpret(magnitude << _EXTRA_BITS) * 2.0**_BIAS_GAP)
    not_finite = (magnitude << _EXTRA_BITS) | _F32_INFINITY
    unsigned = select(magnitude < _HALF_INFINITY, finite, not_finite)
    return reinterpret(unsigned | ((ints(bits) & 0x8000) << 16))


@inlined
def portable_to_half(x: Lanes) -> Lanes:
    """Convert to F16 bits without F16 instructions, rounding to nearest with ties to even."""
    magnitude, bits = absolute(x), reinterpret(absolute(x))
    nearly_half = (1 << (_EXTRA_BITS - 1)) - 1
    is_odd = (bits >> _EXTRA_BITS) & 1
    normal = ((bits + nearly_half + is_odd) >> _EXTRA_BITS) - (_BIAS_GAP << 10)
    # F32s near 0.5 are spaced by 2^-24, as F16 subnormals are, so this addition does the rounding.
    subnormal = reinterpret(magnitude + 0.5) & 0x7FF
    unsigned = select(magnitude < _MIN_NORMAL_HALF, subnormal, minimum(normal, _HALF_INFINITY))
    return select(bits > _F32_INFINITY, _HALF_NAN, unsigned) | ((reinterpret(x) >> 16) & 0x8000)


def _has_half_instructions() -> bool:
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    arm = get_process_triple().startswith(("aarch64", "arm64"))
    return arm or {"+avx", "+f16c"} <= set(features.split(","))


# On a CPU without F16 instructions, the native forms would call functions that numba does not link.
from_half = _native_from_half if _has_half_instructions() else portable_from_half
to_half = _native_to_half if _has_half_instructions() else portable_to_half
