"""Running Triton source on NumPy: the very text that a GPU would get, one program after another.

This is the part of `triton.language` that the emitter writes, and is stricter than Triton. Every address is checked
against its own buffer, and what a GPU would leave undefined is an error. Products drop the bits that TF32 drops, and
the hardware's approximations flush denormals. Races between the threads of one program cannot show.

Triton has an interpreter of its own. That one multiplies bf16 as integers, ignores TF32, reads raw addresses, lacks
libdevice, and takes over its whole process.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from lowering import ops
from lowering.backends.gpu.resources import SHORTEST_SIDE
from lowering.backends.gpu.triton.compiler import TritonSource
from lowering.backends.gpu.triton.values import GREATEST, LEAST_NORMAL
from lowering.ir.types import FROM_NUMPY, NumpyArray

_TF32 = np.uint32(0xFFFFE000)


class DeviceFault(RuntimeError):
    """What a GPU, or Triton, would not have survived."""


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise DeviceFault(message)


def _operands(*values: Any) -> list[NumpyArray]:
    """Of one type and one rank. A literal takes the type of the tensors beside it, or else has 32 bits."""
    tensors = [x.data for x in values if isinstance(x, TritonTensor)]
    dtype = tensors[0].dtype if tensors else np.dtype(np.float32 if isinstance(values[0], float) else np.int32)
    _require(all(x.dtype == dtype for x in tensors), "the types of operands differ")
    if dtype == np.float32:
        sizes = (abs(x) for x in values if isinstance(x, float) and x and math.isfinite(x))
        _require(all(LEAST_NORMAL <= x <= GREATEST for x in sizes), "a literal beside an f32 would be an f64")
    _require(len({x.ndim for x in tensors} - {0}) < 2, "the ranks of operands differ")
    return [x.data if isinstance(x, TritonTensor) else np.asarray(x, dtype) for x in values]


def _lifted(function: Callable[..., Any]) -> Callable[..., TritonTensor]:
    return lambda *values: TritonTensor(function(*_operands(*values)))


def _truncated(a: NumpyArray, b: NumpyArray) -> NumpyArray:
    _require(b.all(), "an integer is divided by zero")
    return (a - np.fmod(a, b)) // b


def _rough_quotient(a: NumpyArray, b: NumpyArray) -> NumpyArray:
    """For f32, NVIDIA's `div.full` multiplies by a rounded reciprocal."""
    if a.dtype != np.float32:
        return a / b
    fraction, exponent = np.frexp(b)
    return np.ldexp(a.astype(np.float64) * (np.float32(1) / fraction), -exponent).astype(np.float32)


def _shifted(shift: Any, a: NumpyArray, count: NumpyArray) -> NumpyArray:
    _require(((count >= 0) & (count < 8 * a.dtype.itemsize)).all(), "a shift passes the width of its type")
    return shift(a, count)


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., TritonTensor], Callable[..., TritonTensor]]:
    return _lifted(function), _lifted(lambda a, b: function(b, a))


class TritonTensor:
    __slots__ = ("data",)

    def __init__(self, data: Any) -> None:
        self.data: NumpyArray = np.asarray(data)

    def __bool__(self) -> bool:
        _require(self.data.dtype == bool and not self.data.ndim, "a condition is no scalar boolean")
        return bool(self.data)

    def __getitem__(self, key: Any) -> TritonTensor:
        return TritonTensor(self.data[key])

    def to(self, dtype: np.dtype[Any], bitcast: bool = False) -> TritonTensor:
        return TritonTensor(self.data.view(dtype) if bitcast else self.data.astype(dtype))

    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __truediv__, __rtruediv__ = _both_ways(_rough_quotient)
    __floordiv__, __rfloordiv__ = _both_ways(_truncated)
    __mod__, __rmod__ = _both_ways(lambda a, b: a - _truncated(a, b) * b)
    __and__, __rand__ = _both_ways(np.bitwise_and)
    __or__, __ror__ = _both_ways(np.bitwise_or)
    __xor__, __rxor__ = _both_ways(np.bitwise_xor)
    __lshift__ = _lifted(functools.partial(_shifted, np.left_shift))
    __rshift__ = _lifted(functools.partial(_shifted, np.right_shift))
    __lt__, __gt__ = _both_ways(np.less)
    __le__, __ge__ = _both_ways(np.less_equal)
    __eq__, __ne__ = _lifted(np.equal), _lifted(np.not_equal)  # type: ignore[assignment]
    __neg__, __invert__ = _lifted(lambda a: np.zeros_like(a) - a), _lifted(np.invert)


@dataclass(frozen=True)
class _Pointers:
    name: str
    memory: NumpyArray
    offsets: NumpyArray

    def __add__(self, offsets: TritonTensor) -> _Pointers:
        return _Pointers(self.name, self.memory, self.offsets + offsets.data)

    def live(self, mask: TritonTensor | None) -> tuple[Any, NumpyArray]:
        """Which elements are accessed, and their offsets."""
        chosen = ... if mask is None else np.broadcast_to(mask.data, self.offsets.shape)
        offsets = self.offsets[chosen]
        _require(
            not offsets.size or 0 <= offsets.min() <= offsets.max() < self.memory.size,
            f"an access leaves '{self.name}'",
        )
        return chosen, offsets


def _load(pointers: _Pointers, mask: TritonTensor | None = None, other: int = 0) -> TritonTensor:
    (chosen, offsets), found = pointers.live(mask), np.full(pointers.offsets.shape, other, pointers.memory.dtype)
    found[chosen] = pointers.memory[offsets]
    return TritonTensor(found)


def _store(pointers: _Pointers, value: TritonTensor, mask: TritonTensor | None = None) -> None:
    _require(value.data.dtype == pointers.memory.dtype, f"a store to '{pointers.name}' has another type")
    chosen, offsets = pointers.live(mask)
    pointers.memory[offsets] = np.broadcast_to(value.data, pointers.offsets.shape)[chosen]


def _where(condition: TritonTensor, a: Any, b: Any) -> TritonTensor:
    return TritonTensor(np.where(condition.data, *_operands(a, b)))


def _extreme(keeping: Any, dropping: Any) -> Callable[..., TritonTensor]:
    return lambda a, b, keeps_nan=False: _lifted(keeping if keeps_nan else dropping)(a, b)


def _reduce(x: TritonTensor, axis: int, combine: Callable[[TritonTensor, TritonTensor], TritonTensor]) -> TritonTensor:
    rest = np.moveaxis(x.data, axis, 0)
    while len(rest) > 1:
        rest = combine(TritonTensor(rest[0::2]), TritonTensor(rest[1::2])).data
    return TritonTensor(rest[0])


def _scan(x: TritonTensor, axis: int, combine: Callable[[TritonTensor, TritonTensor], TritonTensor]) -> TritonTensor:
    found = x.data.copy()
    line = np.moveaxis(found, axis, 0)
    for distance in (1 << level for level in range(len(line).bit_length() - 1)):
        line[distance:] = combine(TritonTensor(line[:-distance]), TritonTensor(line[distance:])).data
    return TritonTensor(found)


def _gather(x: TritonTensor, positions: TritonTensor, axis: int) -> TritonTensor:
    _require(0 <= positions.data.min() <= positions.data.max() < x.data.shape[axis], "a gather leaves its operand")
    return TritonTensor(np.take_along_axis(x.data, positions.data, axis))


class _Product(TritonTensor):
    """The tensor cores add along k, a few terms a step, whatever the block's rows and columns. BLAS does not.

    Triton makes whatever is added to a product the first value of its accumulator.
    """

    __slots__ = ("steps",)

    def __init__(self, a: NumpyArray, b: NumpyArray) -> None:
        starts = range(0, len(b), SHORTEST_SIDE)
        self.steps = [a[:, k : k + SHORTEST_SIDE] @ b[k : k + SHORTEST_SIDE] for k in starts]
        super().__init__(self.added_to(np.float32(0)))

    def added_to(self, total: Any) -> NumpyArray:
        return functools.reduce(lambda own, step: (own + step).astype(np.float32), self.steps, total)

    def __add__(self, other: Any) -> TritonTensor:
        return TritonTensor(self.added_to(_operands(self, other)[1]))

    def __radd__(self, other: Any) -> TritonTensor:
        return self + other


def _dot(a: TritonTensor, b: TritonTensor, input_precision: str = "tf32") -> TritonTensor:
    sides = _operands(a, b)
    if sides[0].dtype == np.float32 and input_precision == "tf32":
        sides = [(x.view(np.uint32) & _TF32).view(np.float32) for x in sides]
    return _Product(*(x.astype(np.float64) for x in sides))


def _in_f64(function: Callable[..., Any]) -> Callable[..., TritonTensor]:
    return _lifted(lambda *args: np.asarray(function(*(x.astype(np.float64) for x in args))).astype(args[0].dtype))


def _flushed(x: NumpyArray) -> NumpyArray:
    return np.where(np.abs(x) < LEAST_NORMAL, x * np.float32(0), x)


def _to_tf32(x: NumpyArray) -> NumpyArray:
    """Ties go away from zero."""
    return np.where(np.isnan(x), x, ((x.view(np.uint32) + np.uint32(0x1000)) & _TF32).view(np.float32))


_INSTRUCTIONS: dict[str, Callable[[NumpyArray], NumpyArray]] = {
    "cvt.rna.tf32.f32": _to_tf32,
    "ex2.approx.ftz.f32": lambda x: _flushed(np.exp2(x)),
    "rcp.approx.ftz.f32": lambda x: _flushed(np.reciprocal(_flushed(x))),
}


def _instruction(text: str, constraints: str, operands: Sequence[Any], dtype: Any, *_: Any) -> TritonTensor:
    if text.startswith("ld.global"):
        return _load(operands[0]).to(dtype, bitcast=True)
    return TritonTensor(_INSTRUCTIONS[text.split()[0]](operands[0].data))


def _range(begin: Any, end: Any) -> Iterator[TritonTensor]:
    return (TritonTensor(np.int32(k)) for k in range(*map(int, _operands(begin, end))))


_LANGUAGE: dict[str, Any] = {
    **{"int1" if dtype.kind == "b" else dtype.name: dtype for dtype in FROM_NUMPY},
    "PropagateNan": SimpleNamespace(ALL=True),
    "abs": _lifted(np.abs),
    "arange": lambda begin, end: TritonTensor(np.arange(begin, end, dtype=np.int32)),
    "associative_scan": _scan,
    "broadcast_to": lambda x, shape: TritonTensor(np.broadcast_to(x.data, shape)),
    "debug_barrier": lambda: None,
    "div_rn": _lifted(np.divide),
    "dot": _dot,
    "flip": lambda x, axis: TritonTensor(np.flip(x.data, axis)),
    "fma": _in_f64(lambda a, b, c: a * b + c),
    "full": lambda shape, number, dtype: TritonTensor(np.full(shape, number, dtype)),
    "gather": _gather,
    "inline_asm_elementwise": _instruction,
    "join": _lifted(lambda a, b: np.stack([a, b], -1)),
    "load": _load,
    "maximum": _extreme(np.maximum, np.fmax),
    "minimum": _extreme(np.minimum, np.fmin),
    "permute": lambda x, order: TritonTensor(x.data.transpose(order)),
    "reduce": _reduce,
    "reshape": lambda x, shape: TritonTensor(x.data.reshape(shape)),
    "sqrt_rn": _lifted(np.sqrt),
    "store": _store,
    "sum": lambda x, axis: _reduce(x, axis, TritonTensor.__add__),
    "trans": lambda x: TritonTensor(x.data.T),
    "where": _where,
}
_LIBDEVICE = SimpleNamespace(
    **{name: _in_f64(functools.partial(op.evaluate, np)) for name, op in ops.FUNCTIONS.items()},
    fmod=_in_f64(np.fmod),
    nearbyint=_lifted(np.rint),
)
"""A function that has an op's name has its meaning."""


def interpret(source: TritonSource, buffers: Sequence[NumpyArray]) -> None:
    """On a vector for each parameter, in place."""
    tl = SimpleNamespace(**_LANGUAGE)
    scope = {"triton": SimpleNamespace(jit=lambda f: f), "tl": tl, "libdevice": _LIBDEVICE, "range": _range}
    exec(compile(source.text, f"<{source.name}>", "exec"), scope)
    kernel: Any = scope[source.name]
    pointers = [_Pointers(name, x, np.zeros((), np.int64)) for name, x in zip(kernel.__code__.co_varnames, buffers)]
    with np.errstate(all="ignore"):
        for item in _range(0, source.programs):
            tl.program_id = lambda axis: item
            kernel(*pointers)
