"""Typed tensors in Triton source.

A value has the shape that the plan gives it, but its text has no dimension of 1. Triton cannot always carry a layout
through the reshape that drops one, and so most views cost nothing. Two operands always have one dtype, so nothing here
leans on Triton's promotion.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from lowering import ops
from lowering.backends.accelerator.arrays import Lengths, squeezed
from lowering.backends.gpu.triton.code import Code, Expr, Kind
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import FROM_NUMPY, I32
from lowering.text.syntax import ATOM, COMPARISON, INFIX, PREFIX

LEAST_NORMAL, GREATEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127
"""Of f32. Triton takes a literal beyond these for an f64."""
_SIGNS = dict(INFIX.values()) | dict.fromkeys([">", ">=", "!="], COMPARISON)
_FOLDED = {"+": ops.ADD, "-": ops.SUB, "*": ops.MUL}


def type_name(dtype: Any) -> str:
    return "tl.int1" if np.dtype(dtype) == bool else f"tl.{np.dtype(dtype).name}"


def _operator(sign: str) -> Callable[[TritonValue, Any], TritonValue]:
    return lambda a, b: a.infix(sign, b if isinstance(b, TritonValue) else full(a.code, (), b, a.dtype))


@dataclass(frozen=True, eq=False)
class TritonValue:
    code: Code
    term: Expr
    dtype: np.dtype[Any]
    shape: Lengths
    number: Any = None
    """That fills it, if it is a constant."""
    is_range: bool = False
    """Whether Triton may see consecutive integers in it."""

    def alone(self, template: str, dtype: Any = None, shape: Sequence[int] | None = None, **how: Any) -> TritonValue:
        """An operation on this value and no other."""
        term = self.code.term(Kind.PURE, template, [self.term], **how)
        dtype, shape = self.dtype if dtype is None else dtype, self.shape if shape is None else shape
        return TritonValue(self.code, term, np.dtype(dtype), tuple(shape))

    def computed_from(self, *operands: TritonValue, in_step: bool = False) -> TritonValue:
        """A vector that comes from a range must stay one, `in_step` with it, or hide where it came from.

        Triton 3.6 holds each element of `64 - range` for a multiple of 64. Once that vector has a second axis, a mask
        is computed for one column in four, and loads are not aligned.
        """
        if self.dtype.kind not in "iu" or len(varying(self.shape)) != 1 or not any(x.is_range for x in operands):
            return self
        return dataclasses.replace(self, is_range=True) if in_step else self.alone("_irregular({})")

    def within(self, shape: Sequence[int], as_literal: bool = False) -> Expr:
        """As an operand whose result has that shape. Triton gives a bare literal the type i32 or f32."""
        axes, own = varying(tuple(shape)), varying(self.shape)
        if as_literal and not own and (literal := _literal(self.number, self.dtype)):
            return self.code.term(Kind.NOTATION, literal, (), PREFIX if literal.startswith("-") else ATOM)
        if not own or own == axes:
            return self.term
        key = ", ".join(":" if k in own else "None" for k in axes)
        return self.code.term(Kind.NOTATION, f"{{:9}}[{key}]", [self.term])

    def stretched(self, shape: Sequence[int]) -> TritonValue:
        if squeezed(shape) == squeezed(self.shape):
            return dataclasses.replace(self, shape=tuple(shape))
        if self.number is not None:
            return full(self.code, shape, self.number, self.dtype)
        term = self.code.term(Kind.NOTATION, f"tl.broadcast_to({{}}, {list(squeezed(shape))})", [self.within(shape)])
        return TritonValue(self.code, term, self.dtype, tuple(shape))

    def astype(self, dtype: Any) -> TritonValue:
        if self.dtype == dtype:
            return self
        if self.number is not None and self.dtype.kind in "iu" and np.dtype(dtype).kind in "iu":
            return full(self.code, self.shape, self.number, dtype)
        found = self.alone(f"{{:9}}.to({type_name(dtype)})", dtype)
        return found.computed_from(self, in_step=found.dtype.itemsize >= 4)  # a short one may wrap

    def bits_as(self, dtype: Any) -> TritonValue:
        if self.dtype == dtype:
            return self
        return self.alone(f"{{:9}}.to({type_name(dtype)}, bitcast=True)", dtype).computed_from(self, in_step=True)

    def infix(self, sign: str, other: TritonValue) -> TritonValue:
        assert self.dtype == other.dtype, f"{self.dtype} {sign} {other.dtype}"
        shape, precedence = joint(self, other), _SIGNS[sign]
        if self.dtype.kind == "i" and sign in _FOLDED:
            if self.number is not None and other.number is not None:
                return full(self.code, shape, _FOLDED[sign].evaluate(np, self.number, other.number), self.dtype)
            for x, unit in ((self, other), (other, self))[: 1 if sign == "-" else 2]:
                if unit.number == int(sign == "*"):
                    return x.stretched(shape)
        # One side stays a tensor. Beside it a small i64 may be a bare literal too.
        left = self.within(shape, as_literal=other.number is None and sign not in ("<<", ">>"))
        is_small = other.dtype == np.int64 and other.number is not None and I32.convert(other.number) == other.number
        right = (other.astype(np.int32) if is_small else other).within(shape, as_literal=True)
        template = f"{{:{precedence + (precedence == COMPARISON)}}} {sign} {{:{precedence + 1}}}"
        term = self.code.term(Kind.PURE, template, [left, right], precedence)
        found = TritonValue(self.code, term, np.dtype(bool) if precedence == COMPARISON else self.dtype, shape)
        if sign in ("+", "-"):
            is_moved = not varying(other.shape) or (sign == "+" and not varying(self.shape))
            return found.computed_from(self, other, in_step=is_moved)
        numbers, ones = {self.number, other.number}, FROM_NUMPY[self.dtype].convert(-1)
        is_negation = sign == "*" and ones in numbers  # which Triton turns into a difference
        if is_negation or sign == "%" or (sign == "<<" and other.number is None):
            return found.computed_from(self, other)
        may_do_nothing = not numbers.isdisjoint((0, 1, ones))
        return found.computed_from(self, other, in_step=True) if may_do_nothing else found

    __add__, __sub__, __mul__, __truediv__ = _operator("+"), _operator("-"), _operator("*"), _operator("/")
    __floordiv__, __mod__, __lshift__, __rshift__ = _operator("//"), _operator("%"), _operator("<<"), _operator(">>")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__ = _operator("==")  # type: ignore[assignment]

    def __invert__(self) -> TritonValue:
        return self.alone("~{:8}", precedence=PREFIX)


def joint(*values: TritonValue) -> Lengths:
    return cast(Lengths, joint_shape(x.shape for x in values))


def _float(number: float, dtype: np.dtype[Any]) -> str:
    if not math.isfinite(number):
        return f'float("{number}")'
    return repr(number) if abs(number) == GREATEST else str(dtype.type(number))


def _literal(number: Any, dtype: np.dtype[Any]) -> str | None:
    if number is None or dtype not in (np.int32, np.float32):
        return None
    if dtype == np.int32:
        return str(number)
    text = _float(number, dtype)
    is_f32 = repr(number) == "0.0" or not math.isfinite(number) or LEAST_NORMAL <= abs(float(text)) <= GREATEST
    return text if is_f32 else None


def full(code: Code, shape: Sequence[int], number: Any, dtype: Any) -> TritonValue:
    own = FROM_NUMPY[np.dtype(dtype)]
    number = own.convert(number)

    def filled(literal: Any, dtype: Any) -> str:
        return f"tl.full({list(squeezed(shape))}, {literal}, {type_name(dtype)})"

    if not own.is_float:
        text = filled(number, dtype)
    elif repr(number) == "-0.0":  # Triton takes every zero for +0
        text = f"{filled(1 << own.bits - 1, f'uint{own.bits}')}.to({type_name(dtype)}, bitcast=True)"
    elif own.is_narrow and number:  # and has been seen to lose digits of a bf16
        text = f"{filled(_float(number, np.dtype(np.float32)), np.float32)}.to({type_name(dtype)})"
    else:
        text = filled(_float(number, own.numpy) if number else 0.0, dtype)
    return TritonValue(code, code.term(Kind.NOTATION, text), own.numpy, tuple(shape), number)


def elementwise(template: str, *args: TritonValue, literals: bool = False) -> TritonValue:
    """A call. Only Triton's own functions take `literals`: in ours they would not be tensors."""
    shape, code = joint(*args), args[0].code
    literals = literals and any(x.number is None for x in args)
    term = code.term(Kind.PURE, template, [x.within(shape, literals) for x in args])
    return TritonValue(code, term, args[-1].dtype, shape)
