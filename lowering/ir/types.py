"""Element types, tensor types and buffers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    from lowering.ir.nodes import Node

NumpyArray = np.ndarray[Any, Any]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    numpy: np.dtype[Any]
    has_infinity: bool = False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return (dtype_named, (self.name,))

    @functools.cached_property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @functools.cached_property
    def bits(self) -> int:
        return 8 * self.numpy.itemsize

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def is_narrow(self) -> bool:
        """Whether it is shorter than the 32 bits in which processors compute."""
        return self.bits < 32

    @functools.cached_property
    def is_narrow_float(self) -> bool:
        """Whether an op on it computes in f32, and rounds once."""
        return self.is_float and self.is_narrow

    @functools.cached_property
    def is_float8(self) -> bool:
        return self.is_float and self.bits == 8

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @functools.cached_property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest value."""
        match self.kind:
            case "bool":
                return False, True
            case "signed":
                return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
            case "unsigned":
                return 0, (1 << self.bits) - 1
        greatest = math.inf if self.has_infinity else float(ml_dtypes.finfo(self.numpy).max)
        return -greatest, greatest

    def convert(self, value: Any) -> bool | int | float:
        """The Python number that this type holds for `value`: rounded, or wrapped."""
        if self.kind == "bool":
            return bool(value)
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(self.numpy.type(float(value)))
        low = self.limits[0]
        return int((int(value) - low) % (1 << self.bits) + low)


BOOL = DType("bool", "bool", np.dtype(np.bool_))
INDEX = DType("index", "signed", np.dtype(np.int64))
I8, I16, I32, I64 = (DType(f"i{bits}", "signed", np.dtype(f"int{bits}")) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{bits}", "unsigned", np.dtype(f"uint{bits}")) for bits in (8, 16, 32, 64))
F16, F32, F64 = (DType(f"f{bits}", "float", np.dtype(f"float{bits}"), has_infinity=True) for bits in (16, 32, 64))
BF16 = DType("bf16", "float", np.dtype(ml_dtypes.bfloat16), has_infinity=True)
F8E4M3FN = DType("f8e4m3fn", "float", np.dtype(ml_dtypes.float8_e4m3fn))
F8E5M2 = DType("f8e5m2", "float", np.dtype(ml_dtypes.float8_e5m2), has_infinity=True)

DTYPES = {d.name: d for d in (BOOL, INDEX, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3FN, F8E5M2, F16, BF16, F32, F64)}
FROM_NUMPY = {d.numpy: d for d in DTYPES.values() if d is not INDEX}


def dtype_named(name: str) -> DType:
    return DTYPES[name]


LONGEST_CHAIN = 256
"""The most terms that one accumulator takes. So many equal f32 terms sum to within 4e-6."""


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are kept."""
    if dtype.is_float:
        return F32 if dtype.is_narrow_float else dtype
    return I32 if dtype.bits == 8 else dtype


Dim: TypeAlias = "int | Node"
"""A length: a number, or a scalar `index` node where it is known only at run time."""
Shape: TypeAlias = "tuple[Dim, ...]"


@dataclass(frozen=True)
class Type:
    dtype: DType
    shape: Shape = ()

    def __str__(self) -> str:
        dims = ", ".join(str(d) if isinstance(d, int) else d.name or "?" for d in self.shape)
        return f"{self.dtype}[{dims}]" if self.shape else str(self.dtype)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in memory. A runtime scalar is a buffer of rank 0.

    A writable buffer starts as a copy of `initial`, or as zeros. A read-only buffer with an `initial` is no array of
    its own: it names what that temporary holds once the statements that write it are done, so its loads are pure.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    writable: bool = False
    initial: Buffer | None = None
    symbols: tuple[str, ...] = ()
    """If some lengths are dynamic: for each dimension its symbol, or "". `shape` has the most that they can be."""

    def __post_init__(self) -> None:
        if not any(self.symbols):
            object.__setattr__(self, "symbols", ())

    def __repr__(self) -> str:
        return self.name

    def finished(self) -> Buffer:
        return Buffer(self.name + "_done", self.dtype, self.shape, initial=self, symbols=self.symbols)

    def shape_at(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(lengths[own] if own else most for most, own in itertools.zip_longest(self.shape, self.symbols))

    @property
    def home(self) -> Buffer:
        """The buffer that holds the elements."""
        return self if self.writable or self.initial is None else self.initial

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
