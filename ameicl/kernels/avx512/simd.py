"""A small vector language for Numba kernels on CPUs with AVX-512 BF16.

A `Vector` is 64 float32 lanes, held in four registers. Memory is addressed in bytes. A `pair` is
two neighbouring bfloat16 numbers, which the CPU multiplies and sums in one step.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, overload, register_model

from ameicl.kernels.avx512 import LANES

if config.DISABLE_JIT or config.CPU_NAME or config.CPU_FEATURES is not None:
    raise ImportError("Numba is set not to compile for this CPU")

ROWS = 6  # of `product`: their sums take 24 of the 32 registers
FETCHED = 32  # about what memory delivers to one core meanwhile
_REGISTER = 16


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _WORDS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
_HALVES = ir.VectorType(_BFloat(), LANES)


class _Vector(types.Type):
    pass


Vector = _Vector("Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _operation(result: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable in a kernel. A number stands for a Vector of it."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def converted(value: Any, given: Any, wanted: Any) -> Any:
                if wanted == Vector and given != Vector:
                    return _splat(builder, context.cast(builder, value, given, types.float32))
                return context.cast(builder, value, given, wanted)

            given = cgutils.unpack_tuple(builder, values[0])
            done = emit(builder, *map(converted, given, signature.args[0], takes))
            return context.get_dummy_value() if result == types.none else done

        def typed(context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typed)

    return define


def _pick(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _join(builder: Any, a: Any, b: Any) -> Any:
    return _pick(builder, a, b, range(2 * a.type.count))


def _splat(builder: Any, number: Any) -> Any:
    one = builder.insert_element(ir.VectorType(number.type, 1)(ir.Undefined), number, _I32(0))
    return _pick(builder, one, one, [0] * LANES)


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), values, **options
    )


_ADDRESS = types.int64


@_operation(Vector, Vector)
def full(builder: Any, number: Any) -> Any:
    return number


@_operation(Vector, _ADDRESS)
def load(builder: Any, address: Any) -> Any:
    return _read(builder, address, _FLOATS)


@_operation(types.none, _ADDRESS, Vector)
def store(builder: Any, address: Any, vector: Any) -> None:
    _write(builder, address, vector)


@_operation(Vector, _ADDRESS, _ADDRESS)
def load_halves(builder: Any, first: Any, second: Any) -> Any:
    """32 bfloat16 numbers from each address."""
    half = ir.VectorType(_BFloat(), LANES // 2)
    both = _join(builder, _read(builder, first, half), _read(builder, second, half))
    return builder.fpext(both, _FLOATS)


@njit
def load_bfloat(address: int) -> Any:
    return load_halves(address, address + LANES)


@_operation(types.none, _ADDRESS, Vector)
def store_bfloat(builder: Any, address: Any, vector: Any) -> None:
    _write(builder, address, builder.fptrunc(vector, _HALVES))


@_operation(types.none, _ADDRESS, Vector, Vector)
def store_pairs(builder: Any, address: Any, a: Any, b: Any) -> None:
    """Round to bfloat16, and pair each lane of `a` with that of `b`."""
    order = (lane + side for lane in range(LANES) for side in (0, LANES))
    a, b = (builder.fptrunc(each, _HALVES) for each in (a, b))
    _write(builder, address, _pick(builder, a, b, order))


@_operation(types.int32, _ADDRESS)
def load_word(builder: Any, address: Any) -> Any:
    return _read(builder, address, _I32)


@_operation(types.none, _ADDRESS, types.int32)
def store_word(builder: Any, address: Any, word: Any) -> None:
    _write(builder, address, word)


@_operation(types.float32, _ADDRESS)
def load_float(builder: Any, address: Any) -> Any:
    return _read(builder, address, _F32)


@_operation(types.none, _ADDRESS, types.float32)
def store_float(builder: Any, address: Any, number: Any) -> None:
    _write(builder, address, number)


@_operation(types.none, _ADDRESS)
def prefetch(builder: Any, address: Any) -> None:
    """Into the second-level cache. Any address is harmless."""
    pointer = builder.inttoptr(address, _I32.as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))


@_operation(types.int64, _ADDRESS)
def count_up(builder: Any, address: Any) -> Any:
    """Add one to an int64 that other threads share, and return what it was."""
    return builder.atomic_rmw(
        "add", builder.inttoptr(address, _I64.as_pointer()), _I64(1), "monotonic"
    )


@_operation(Vector, Vector, Vector, Vector, Vector)
def if_below(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_operation(types.float32, Vector)
def total(builder: Any, vector: Any) -> Any:
    name = "llvm.vector.reduce.fadd.v64f32"
    return _call(builder, name, _F32, _F32(0), vector, fastmath=("reassoc",))


@_operation(types.float32, Vector)
def largest(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.fmax.v64f32", _F32, vector)


@_operation(Vector, Vector)
def _power_of_two(builder: Any, exponents: Any) -> Any:
    """Of whole numbers to which `_ROUNDER` was added, which leaves them in the lowest bits."""
    bits = builder.shl(builder.bitcast(exponents, _WORDS), _WORDS([23] * LANES))
    return builder.bitcast(bits, _FLOATS)


@_operation(Vector, Vector, _ADDRESS, _ADDRESS)
def _add_products(builder: Any, sums: Any, pairs: Any, pair: Any) -> Any:
    """Add to each lane the dot product of its own pair with one that all lanes share."""
    register = ir.VectorType(_BFloat(), 2 * _REGISTER)
    shared = _splat(builder, _read(builder, pair, _I32))
    shared = builder.bitcast(_pick(builder, shared, shared, range(_REGISTER)), register)
    parts = []
    for lane in range(0, LANES, _REGISTER):
        part = _pick(builder, sums, sums, range(lane, lane + _REGISTER))
        own = _read(builder, builder.add(pairs, _I64(4 * lane)), register)
        parts.append(
            _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", part.type, part, own, shared)
        )
    return _join(builder, _join(builder, *parts[:2]), _join(builder, *parts[2:]))


def _arithmetic(sign: Any, name: str) -> None:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, name)(a, b, flags=("contract",))

    apply = _operation(Vector, Vector, Vector)(emit)
    overload(sign)(lambda a, b: (lambda a, b: apply(a, b)) if Vector in (a, b) else None)


for _name in ("add", "sub", "mul", "truediv"):
    _arithmetic(getattr(operator, _name), "f" + _name[-3:])

_ROUNDER = 1.5 * 2**23 + 127  # float32's exponent bias comes with it


@njit(forceinline=True)
def exp(x: Any) -> Any:
    """Within 4e-6 of the result, and zero below -60, so that no slow denormal number arises."""
    y = if_below(80.0, x, 80.0, x) * 1.4426950408889634
    rounded = y + _ROUNDER
    f = y - (rounded - _ROUNDER)
    series = (((f * 0.00956051 + 0.05591704) * f + 0.24024981) * f + 0.69312197) * f + 0.99999919
    return if_below(x, -60.0, 0.0, series * _power_of_two(rounded))


@njit(forceinline=True)
def sigmoid(x: Any) -> Any:
    return 1.0 / (exp(0.0 - x) + 1.0)


@njit(forceinline=True)
def product(
    rows: tuple[int, ...], step: int, columns: int, count: int, ahead: int = 0
) -> tuple[Any, ...]:
    """`ROWS` x `LANES` of a matrix product over `count` pairs, summed in float32.

    Each of `rows` is the address of a first pair, with the next `step` bytes on. `columns` holds
    [count, LANES] pairs. Meanwhile, `FETCHED` bytes for each pair are fetched from `ahead` on.
    """
    a = b = c = d = e = f = full(0.0)
    for index in range(count):
        pairs, at = columns + index * 4 * LANES, index * step
        if ahead:
            prefetch(ahead + index * FETCHED)
        a = _add_products(a, pairs, rows[0] + at)
        b = _add_products(b, pairs, rows[1] + at)
        c = _add_products(c, pairs, rows[2] + at)
        d = _add_products(d, pairs, rows[3] + at)
        e = _add_products(e, pairs, rows[4] + at)
        f = _add_products(f, pairs, rows[5] + at)
    return a, b, c, d, e, f


@njit
def some_rows(base: int, stride: int, first: int, end: int) -> tuple[int, ...]:
    """Addresses of `ROWS` rows from `first` on. The last row before `end` fills up the rest."""
    last = base + (end - 1) * stride
    at = base + first * stride
    return (
        at,
        min(at + stride, last),
        min(at + 2 * stride, last),
        min(at + 3 * stride, last),
        min(at + 4 * stride, last),
        min(at + 5 * stride, last),
    )


@njit
def looked_up(indices: tuple[int, ...], base: int, stride: int) -> tuple[int, ...]:
    """Addresses of `ROWS` rows, from the addresses of their int32 indices."""
    return (
        base + stride * load_word(indices[0]),
        base + stride * load_word(indices[1]),
        base + stride * load_word(indices[2]),
        base + stride * load_word(indices[3]),
        base + stride * load_word(indices[4]),
        base + stride * load_word(indices[5]),
    )
