"""An op's attributes in a text. Both directions follow the fields of its class, so a new op needs nothing here."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import Any

from lowering import ops
from lowering.analysis.verifier import MAX_ELEMENTS
from lowering.errors import IntentError, require
from lowering.ir.op import fields_of
from lowering.ir.types import DType

_KINDS = [own for own in vars(ops).values() if isinstance(own, type) and issubclass(own, ops.Op)]
_CLASSES: list[Any] = [own for own in _KINDS if "name" in vars(own)]
OPS: dict[str, ops.Op | type[ops.Op]] = {own.name: own for own in (*_CLASSES, *ops.FUNCTIONS.values(), ops.SELECT)}
"""By name: the op itself where it has no attributes, and otherwise its class."""
_DESCRIPTIONS = {
    bool: "true or false", int: "an integer", str: "a string", NoneType: "None", DType: "a dtype",
    ops.Function: "the name of an operation",
}  # fmt: skip


def stated(op: ops.Op) -> dict[str, Any]:
    """The attributes that differ from their defaults."""
    return {own.name: getattr(op, own.name) for own in fields_of(op) if getattr(op, own.name) != own.default}


def _converted(value: Any, kind: Any) -> Any:
    """What a text's value means in a field of that type. Raises `ValueError` if it does not fit."""
    parts = typing.get_args(kind)
    if isinstance(kind, UnionType):
        for part in parts:
            try:
                return _converted(value, part)
            except ValueError:
                continue
    elif parts:
        if isinstance(value, tuple):
            kinds = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
            return tuple(_converted(*pair) for pair in zip(value, kinds, strict=True))
    elif issubclass(kind, Enum):
        return kind(value)
    elif kind is ops.Function:
        if isinstance(value, str) and value in ops.FUNCTIONS:
            return ops.FUNCTIONS[value]
    elif type(value) is kind and (kind is not int or abs(value) <= MAX_ELEMENTS):
        return value
    raise ValueError(value)


def _described(kind: Any) -> str:
    if isinstance(kind, UnionType):
        return " or ".join(map(_described, kind.__args__))
    if parts := typing.get_args(kind):
        return f"a tuple, each {_described(parts[0])}"
    return " or ".join(repr(own.value) for own in kind) if issubclass(kind, Enum) else _DESCRIPTIONS[kind]


@functools.cache
def _fields(name: str) -> dict[str, tuple[Any, bool]]:
    """The type of each, and whether a text must give it."""
    kind = OPS[name]
    types = {} if isinstance(kind, ops.Op) else typing.get_type_hints(kind, localns={"Shape": Any})
    return {own.name: (types[own.name], own.default is dataclasses.MISSING) for own in fields_of(kind)}


def make_op(name: str, written: Mapping[str, Any], **implied: Any) -> ops.Op:
    """From the attributes that a text writes as keywords, and those that its syntax implies."""
    kind = OPS[name]
    fields, values = _fields(name), dict(implied)
    for key, value in written.items():
        require(key in fields and key not in ("shape", "buffer"), f"{name} has no attribute {key}")
        require(key not in implied, f"the {key} of {name} is given twice")
        try:
            values[key] = _converted(value, fields[key][0])
        except ValueError:
            raise IntentError(f"the {key} of {name} must be {_described(fields[key][0])}") from None
    for key, (_, is_needed) in fields.items():
        require(key in values or not is_needed, f"{name} needs the attribute {key}")
    return kind if isinstance(kind, ops.Op) else kind(**values)
