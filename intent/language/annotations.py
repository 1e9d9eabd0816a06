"""The annotations of a kernel's parameters."""

from __future__ import annotations

import enum
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from intent.tracing.scopes import fail
from intent.tracing.tensor import known_dtype
from lowering.ir.types import DType

__all__ = ["ArraySpec", "Constexpr", "ConstexprSpec", "Constraints", "Enum", "In", "InOut", "Out"]


@dataclass(frozen=True)
class ArraySpec:
    reads: bool
    writes: bool
    dtype: DType | str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class ConstexprSpec:
    type: Any = object


class Enum(enum.Enum):
    """The base of an enumeration that is used as a `Constexpr`. A member equals its value."""

    def __eq__(self, other: object) -> bool:
        return self is other if isinstance(other, Enum) else self.value == other

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """Promises about an array's place in memory. They are ignored, since JAX's arrays are dense values."""

    strides: Any = None
    noalias: Any = None
    alias: Any = None


class _Usage:
    def __init__(self, name: str, reads: bool, writes: bool, doc: str) -> None:
        self.name, self.reads, self.writes, self.__doc__ = name, reads, writes, doc

    def __repr__(self) -> str:
        return f"I.{self.name}"

    def __getitem__(self, key: Any) -> ArraySpec:
        if isinstance(key, tuple) and len(key) == 3 and isinstance(key[2], Constraints):
            key = key[:2]
        written, shape = key if isinstance(key, tuple) and len(key) == 2 else (None, ())
        dtype = written.__name__ if isinstance(written, TypeVar) else written
        dtype = dtype if isinstance(dtype, str) else known_dtype(dtype)
        if dtype is None:
            fail(f'write {self}[dtype, shape], as in {self}[I.f32, ("M", "N")]')
        entries = shape if isinstance(shape, tuple | list) else (shape,)
        shape = tuple(int(entry) if isinstance(entry, np.integer) else entry for entry in entries)
        for entry in shape:
            if not (isinstance(entry, str) or (type(entry) is int and entry >= 0)):
                fail(f"a shape entry is a length or the name of a symbol, not {entry!r}")
        return ArraySpec(self.reads, self.writes, dtype, shape)


class _Constexpr:
    """`I.Constexpr[int]` annotates a Python value that is known while compiling. Each new value compiles again."""

    def __getitem__(self, type: Any) -> ConstexprSpec:
        return ConstexprSpec(type)


if TYPE_CHECKING:
    # To an editor a dtype is the class of tensors, so `In[f32, shape]` is a tensor and `Constexpr[int]` an int.
    from typing import Annotated
    from typing import Annotated as In
    from typing import Annotated as InOut
    from typing import Annotated as Out

    _T = TypeVar("_T")
    Constexpr: TypeAlias = Annotated[_T, "known at compile time"]
else:
    In = _Usage("In", True, False, '`I.In[dtype, ("M", 4)]` annotates an array to read. A string names a length.')
    Out = _Usage("Out", False, True, "`I.Out[dtype, shape]` annotates an array to write. It is returned, not passed.")
    InOut = _Usage("InOut", True, True, "`I.InOut[dtype, shape]` annotates an array whose changed copy is returned.")
    Constexpr = _Constexpr()
