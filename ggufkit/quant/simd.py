"""Vectors of 16 floats or integers, for use inside numba kernels.

They take the usual operators, and mix with scalars. LLVM turns each operation into what the
processor has, from four NEON instructions to one of AVX-512. Nothing here checks an index.

The first part of this module teaches numba the vector types. Most operations after it are functions
that emit LLVM instructions, given the IR builder `b` and the arguments `a` of a kernel's call.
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


def step(function: F, allocates: bool = False) -> F:
    """Mark a function as a part of kernels, which is inlined and may take and return vectors.
    It skips numba's reference counting, so only one that `allocates` may make or return arrays."""
    compile_step = register_jitable(forceinline=True, error_model="numpy", _nrt=allocates)
    return cast(F, compile_step(function))


class _Vector(types.Type):  # type: ignore[misc]
    pass


FLOATS, INTS, MASK = _Vector("floats"), _Vector("ints"), _Vector("mask")
_ELEMENTS = {FLOATS: _F32, INTS: _I32, MASK: ir.IntType(1)}


def _of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


register_model(_Vector)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _of(_ELEMENTS[kind]))
)


@dataclass
class _Arguments:
    """The arguments of one call of an operation, with helpers that emit their conversions."""

    context: Any
    builder: Any
    kinds: Any  # their numba types
    values: Any  # their LLVM values

    def vector(self, i: int, kind: Any) -> Any:
        """Return argument i as a vector of FLOATS or INTS. A scalar goes into every lane."""
        value, b = self.values[i], self.builder
        if self.kinds[i] == INTS and kind == FLOATS:
            return b.sitofp(value, _of(_F32))
        if isinstance(self.kinds[i], _Vector):
            return value
        scalar = self.context.cast(
            b, value, self.kinds[i], types.float32 if kind == FLOATS else types.int32
        )
        first = b.insert_element(_of(_ELEMENTS[kind])(ir.Undefined), scalar, _I32(0))
        return self.shuffle(first, first, [0] * LANES)

    def index(self, i: int) -> Any:
        return self.context.cast(self.builder, self.values[i], self.kinds[i], types.int64)

    def address(self, i: int, at: Any, pointee: Any = None) -> Any:
        """Return a pointer to element `at` of the array that is argument i."""
        array = self.context.make_array(self.kinds[i])(self.context, self.builder, self.values[i])
        item = self.builder.gep(array.data, [at])
        return self.builder.bitcast(item, pointee.as_pointer()) if pointee else item

    def element(self, i: int) -> Any:
        return self.context.get_data_type(self.kinds[i].dtype)

    def shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(lanes))

    def lanes(self, vector: Any) -> list[Any]:
        return [self.builder.extract_element(vector, _I32(lane)) for lane in range(LANES)]

    def joined(self, items: list[Any]) -> Any:
        vector = _of(items[0].type)(ir.Undefined)
        for lane, item in enumerate(items):
            vector = self.builder.insert_element(vector, item, _I32(lane))
        return vector

    def widened(self, vector: Any, signed: bool) -> Any:
        if vector.type.element in (_F32, _I32):
            return vector
        return (self.builder.sext if signed else self.builder.zext)(vector, _of(_I32))


Emit = Callable[[Any, _Arguments], Any]  # given the IR builder and the arguments


def _register(key: Any, result: Any, emit: Emit, *shapes: tuple[Any, ...]) -> None:
    """Tell numba the result type and the code for calls of `key` with these argument types."""

    def typer(self: Any, kinds: Any, keywords: Any) -> Any:
        kinds = tuple(map(types.unliteral, kinds))
        kind = result if isinstance(result, types.Type) else result(kinds)
        return kind and signature(kind, *kinds)

    def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
        value = emit(builder, _Arguments(context, builder, called.args, values))
        return context.get_dummy_value() if value is None else value

    template = type("Operation", (AbstractTemplate,), {"key": key, "generic": typer})
    infer_global(key, types.Function(template))
    for shape in shapes or [(types.VarArg(types.Any),)]:
        lower_builtin(key, *shape)(lower)


def _operation(result: Any) -> Callable[[Emit], Callable[..., Any]]:
    """Define an operation. `result` is its type, or a function from argument types to that."""

    def define(emit: Emit) -> Callable[..., Any]:
        _register(emit, result, emit)
        return emit

    return define


def _common(kinds: Any) -> Any:
    return FLOATS if any(k == FLOATS or isinstance(k, types.Float) for k in kinds) else INTS


def _like_array(kinds: Any) -> Any:
    return FLOATS if kinds[0].dtype == types.float32 else INTS


def _define_operator(name: str, for_floats: str = "", for_ints: str = "", symbol: str = "") -> None:
    """Define one of Python's operators, by the IR builder's methods or a comparison's symbol."""

    def result(kinds: Any) -> Any:
        if any(isinstance(kind, _Vector) for kind in kinds):
            return MASK if symbol or MASK in kinds else _common(kinds)
        return None

    def emit(b: Any, a: _Arguments) -> Any:
        kind = _common(a.kinds)
        x, y = a.vector(0, kind), a.vector(1, kind)
        if symbol:
            return (b.fcmp_ordered if kind == FLOATS else b.icmp_signed)(symbol, x, y)
        if kind == FLOATS:
            return getattr(b, for_floats)(x, y, flags=["contract"])
        return getattr(b, for_ints)(x, y)

    shapes = (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)
    for key in (name,) if symbol else (name, f"i{name.rstrip('_')}"):
        _register(getattr(operator, key), result, emit, *shapes)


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
    return _of(_I32)(list(range(LANES)))


@_operation(FLOATS)
def floats(b: Any, a: _Arguments) -> Any:
    return a.vector(0, FLOATS)


@_operation(INTS)
def ints(b: Any, a: _Arguments) -> Any:
    """Convert a scalar or vector to integers. Floats are truncated, and must be in range."""
    return b.fptosi(a.values[0], _of(_I32)) if a.kinds[0] == FLOATS else a.vector(0, INTS)


@_operation(lambda kinds: INTS if kinds[0] == FLOATS else FLOATS)
def reinterpret(b: Any, a: _Arguments) -> Any:
    return b.bitcast(a.values[0], _of(_I32 if a.kinds[0] == FLOATS else _F32))


# ---- Lane by lane ----


@_operation(lambda kinds: _common(kinds[1:]))
def select(b: Any, a: _Arguments) -> Any:
    """select(mask, if_true, if_false) picks each lane from one of two vectors."""
    kind = _common(a.kinds[1:])
    return b.select(a.values[0], a.vector(1, kind), a.vector(2, kind))


def _float_function(name: str) -> Callable[..., Any]:
    def emit(b: Any, a: _Arguments) -> Any:
        prototype = ir.FunctionType(_of(_F32), [_of(_F32)])
        function = cgutils.get_or_insert_function(b.module, prototype, f"llvm.{name}.v16f32")
        return b.call(function, a.values)

    return _operation(FLOATS)(emit)


absolute, rounded, square_root = map(_float_function, ("fabs", "rint", "sqrt"))


@step
def minimum(x: Lanes, y: Lanes) -> Lanes:
    """Return the smaller value of each lane, or `y` where `x` is NaN."""
    return select(x < y, x, y)


@step
def maximum(x: Lanes, y: Lanes) -> Lanes:
    return select(x > y, x, y)


@step
def clamp(x: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return minimum(maximum(x, low), high)


# ---- Across lanes ----


def _exchange(distance: int) -> Callable[..., Any]:
    lanes = [lane ^ distance for lane in range(LANES)]
    return _operation(lambda kinds: kinds[0])(
        lambda b, a: a.shuffle(a.values[0], a.values[0], lanes)
    )


# Lane i gets the value of lane i ^ 1, i ^ 2, i ^ 4 or i ^ 8.
swap_1, swap_2, swap_4, swap_8 = map(_exchange, (1, 2, 4, 8))


@step
def sum_of_8(x: Lanes) -> Lanes:
    """Give each lane the sum of its half of the vector."""
    x += swap_1(x)
    x += swap_2(x)
    return x + swap_4(x)


@step
def max_of_8(x: Lanes) -> Lanes:
    x = maximum(x, swap_1(x))
    x = maximum(x, swap_2(x))
    return maximum(x, swap_4(x))


@_operation(types.float32)
def _first_lane(b: Any, a: _Arguments) -> Any:
    return a.lanes(a.values[0])[0]


@step
def total(x: Lanes) -> Any:
    return _first_lane(sum_of_8(x + swap_8(x)))


# ---- Memory. Arrays are contiguous vectors, and places count their elements. ----


@_operation(_like_array)
def load(b: Any, a: _Arguments) -> Any:
    """load(array, at) reads 16 elements. Narrow integers are widened."""
    vector = b.load(a.address(0, a.index(1), _of(a.element(0))), align=1)
    return a.widened(vector, getattr(a.kinds[0].dtype, "signed", False))


@_operation(types.void)
def store(b: Any, a: _Arguments) -> Any:
    """store(array, at, vector) writes 16 elements. Integers are cut to the array's width."""
    kind = _of(a.element(0))
    vector = a.values[2] if a.values[2].type == kind else b.trunc(a.values[2], kind)
    b.store(vector, a.address(0, a.index(1), kind), align=1)


@_operation(_like_array)
def gather(b: Any, a: _Arguments) -> Any:
    """gather(array, places) reads one float or unsigned integer for each lane."""
    places = (b.zext(place, _I64) for place in a.lanes(a.values[1]))
    return a.widened(a.joined([b.load(a.address(0, place)) for place in places]), False)


@_operation(INTS)
def look_up(b: Any, a: _Arguments) -> Any:
    """look_up(table, codes) indexes a table of 16 signed bytes. That is one byte shuffle, which
    LLVM does not always see for x86."""
    table = b.load(a.address(0, _I64(0), _of(_I8)), align=1)
    codes = b.trunc(a.values[1], _of(_I8))
    if "+ssse3" in a.context.codegen().magic_tuple()[2].split(","):
        kind = ir.FunctionType(_of(_I8), [_of(_I8)] * 2)
        shuffle = cgutils.get_or_insert_function(b.module, kind, "llvm.x86.ssse3.pshuf.b.128")
        return a.widened(b.call(shuffle, [table, codes]), True)
    return a.widened(a.joined([b.extract_element(table, code) for code in a.lanes(codes)]), True)


@_operation(FLOATS)
def load_quads(b: Any, a: _Arguments) -> Any:
    """load_quads(array, i, j, k, l) reads four rows of a float array that is four wide."""
    quad = ir.VectorType(_F32, 4)
    rows = [b.load(a.address(0, b.shl(a.index(i), _I64(2)), quad), align=1) for i in (1, 2, 3, 4)]
    halves = [a.shuffle(rows[i], rows[i + 1], list(range(8))) for i in (0, 2)]
    return a.shuffle(halves[0], halves[1], list(range(LANES)))


@_operation(types.UniTuple(INTS, 4))
def gather_quads(b: Any, a: _Arguments) -> Any:
    """gather_quads(array, rows) reads a row of four 32-bit integers for each lane, as 4 vectors."""
    quad = ir.VectorType(_I32, 4)
    places = (b.shl(b.zext(row, _I64), _I64(2)) for row in a.lanes(a.values[1]))
    rows = [b.load(a.address(0, place, quad), align=1) for place in places]
    # Each quarter of the four vectors is transposed by itself, which every processor does quickly.
    halves = [a.shuffle(rows[i], rows[i + 4], list(range(8))) for i in (0, 1, 2, 3, 8, 9, 10, 11)]
    four = [a.shuffle(halves[i], halves[i + 4], list(range(LANES))) for i in range(4)]
    zips = [[i // 4 * 4 + i % 4 // 2 + at + i % 2 * LANES for i in range(LANES)] for at in (0, 2)]
    for _ in range(2):
        four = [a.shuffle(four[i], four[i + 2], lanes) for i in range(2) for lanes in zips]
    return cgutils.pack_array(b, four)


def _reader(kind: Any) -> Callable[..., Any]:
    def emit(b: Any, a: _Arguments) -> Any:
        return b.zext(b.load(a.address(0, a.index(1), kind), align=1), _I64)

    return _operation(types.int64)(emit)


def _writer(kind: Any) -> Callable[..., Any]:
    def emit(b: Any, a: _Arguments) -> Any:
        for place, item in zip(a.lanes(a.values[2]), a.lanes(a.values[3]), strict=True):
            address = a.address(0, b.add(a.index(1), b.zext(place, _I64)), kind)
            b.store(item if kind == _I32 else b.trunc(item, kind), address, align=1)

    return _operation(types.void)(emit)


# u16_at(data, at) reads one unsigned number from a byte array.
u8_at, u16_at, u32_at = map(_reader, (_I8, _I16, _I32))
# put_u16(data, base, places, numbers) writes each lane's number to a byte array, at base + place.
put_u8, put_u16, put_u32 = map(_writer, (_I8, _I16, _I32))


@_operation(types.void)
def transpose(b: Any, a: _Arguments) -> Any:
    """transpose(target, to, source, start, stride) transposes 16 rows of 16 floats."""
    places = (b.add(a.index(3), b.mul(a.index(4), _I64(row))) for row in range(LANES))
    rows = [b.load(a.address(2, place, _of(_F32)), align=1) for place in places]
    zips = [[half + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for half in (0, 8)]
    for _ in range(4):
        rows = [a.shuffle(rows[i], rows[i + 8], lanes) for i in range(8) for lanes in zips]
    for i, row in enumerate(rows):
        b.store(row, a.address(0, b.add(a.index(1), _I64(i * LANES)), _of(_F32)), align=1)


# ---- Half floats. One is the low 16 bits of an integer: 1 of sign, 5 of exponent, 10 of fraction.

_SPARE_BITS = 13  # of an F32's fraction
_BIAS_GAP = 112  # between the two exponents
_HALF_INFINITY, _HALF_NAN, _F32_INFINITY = 0x7C00, 0x7E00, 0x7F800000
_LEAST_NORMAL_HALF = 2.0**-14


@_operation(FLOATS)
def _native_from_half(b: Any, a: _Arguments) -> Any:
    return b.fpext(b.bitcast(b.trunc(a.vector(0, INTS), _of(_I16)), _of(ir.HalfType())), _of(_F32))


@_operation(INTS)
def _native_to_half(b: Any, a: _Arguments) -> Any:
    return b.zext(b.bitcast(b.fptrunc(a.values[0], _of(ir.HalfType())), _of(_I16)), _of(_I32))


@step
def portable_from_half(bits: Lanes) -> Lanes:
    size = ints(bits) & 0x7FFF
    # Multiplying corrects the exponent, of subnormals too.
    finite = reinterpret(reinterpret(size << _SPARE_BITS) * 2.0**_BIAS_GAP)
    unsigned = select(size < _HALF_INFINITY, finite, size << _SPARE_BITS | _F32_INFINITY)
    return reinterpret(unsigned | (ints(bits) & 0x8000) << 16)


@step
def portable_to_half(x: Lanes) -> Lanes:
    """Round to the nearest half and ties to even, as the processor's instruction would."""
    size, bits = absolute(x), reinterpret(absolute(x))
    nearly_half = (1 << _SPARE_BITS - 1) - 1
    normal = (bits + nearly_half + (bits >> _SPARE_BITS & 1) >> _SPARE_BITS) - (_BIAS_GAP << 10)
    subnormal = reinterpret(size + 0.5) & 0x7FF  # an F32 near 0.5 has the same steps, of 2^-24
    unsigned = select(size < _LEAST_NORMAL_HALF, subnormal, minimum(normal, _HALF_INFINITY))
    return select(bits > _F32_INFINITY, _HALF_NAN, unsigned) | reinterpret(x) >> 16 & 0x8000


def _has_half_instructions() -> bool:
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    arm = get_process_triple().startswith(("aarch64", "arm64"))
    return arm or {"+avx", "+f16c"} <= set(features.split(","))


# Without the instructions, LLVM would call helpers that numba does not link.
from_half = _native_from_half if _has_half_instructions() else portable_from_half
to_half = _native_to_half if _has_half_instructions() else portable_to_half
