"""The annotations of a kernel's parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from intent.tracing.scopes import fail
from lowering.ir.types import DType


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


class _Array:
    def __init__(self, name: str, reads: bool, writes: bool) -> None:
        self.name, self.reads, self.writes = name, reads, writes

    def __repr__(self) -> str:
        return f"I.{self.name}"

    def __getitem__(self, key: Any) -> ArraySpec:
        if not (isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], DType | str)):
            fail(f'write {self}[dtype, shape], as in {self}[I.f32, ("M", "N")]')
        shape = tuple(key[1]) if isinstance(key[1], tuple | list) else (key[1],)
        for entry in shape:
            if not (isinstance(entry, str) or (type(entry) is int and entry >= 0)):
                fail(f"a shape entry is a length or the name of a symbol, not {entry!r}")
        return ArraySpec(self.reads, self.writes, key[0], shape)


class _Constexpr:
    def __getitem__(self, type: Any) -> ConstexprSpec:
        return ConstexprSpec(type)


In: Any = _Array("In", reads=True, writes=False)
Out: Any = _Array("Out", reads=False, writes=True)
InOut: Any = _Array("InOut", reads=True, writes=True)
Constexpr: Any = _Constexpr()
