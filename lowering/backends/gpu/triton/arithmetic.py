"""Each operation on a kernel's values, as Triton source. Every dtype is held as itself."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np

from lowering import ops
from lowering.backends.accelerator.arrays import Arrays, collapsed, squeezed
from lowering.backends.gpu.resources import SCORE_PART, SHORTEST_SIDE
from lowering.backends.gpu.triton.code import Code, Expr, Kind
from lowering.backends.gpu.triton.values import TritonValue, elementwise, full
from lowering.backends.rule_tables import EmitRule, RuleTable
from lowering.ir.nodes import postorder
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, F16, F32, F64, FROM_NUMPY, INDEX, DType
from lowering.text.syntax import INFIX, PREFIX

_COMBINERS = {ops.ADD: "_sum", ops.MUL: "_product", ops.MAXIMUM: "_maximum", ops.MINIMUM: "_minimum"}


def _call(function: str, *args: TritonValue, literals: bool = False) -> TritonValue:
    return elementwise(f"{function}({', '.join(['{}'] * len(args))})", *args, literals=literals)


def _in_words(x: TritonValue) -> TritonValue:
    """Triton moves and combines short integers well only as 32 bits."""
    return x.astype(np.int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x


def _may_be_outer_product(x: TritonValue) -> bool:
    return len(varying(x.shape)) > 2 and not x.term.template.startswith("tl.reshape")


class Arithmetic(Arrays):
    def __init__(self, code: Code, approximates: bool, has_tf32: bool) -> None:
        self.code, self.approximates, self.has_tf32 = code, approximates, has_tf32

    def constant(self, value: Any, dtype: DType, wide: bool = False) -> TritonValue:
        return full(self.code, (), value, np.int32 if dtype is INDEX and not wide else dtype.numpy)

    def iota(self, shape: Sequence[int], axis: int) -> TritonValue:
        lengths = tuple(n if k == axis else 1 for k, n in enumerate(shape))
        if shape[axis] == 1:
            return full(self.code, lengths, 0, np.int32)
        term = self.code.term(Kind.NOTATION, f"tl.arange(0, {shape[axis]})")
        return TritonValue(self.code, term, np.dtype(np.int32), lengths, is_range=True)

    def is_wide(self, x: TritonValue) -> bool:
        return bool(x.dtype == np.int64)

    def resized(self, index: TritonValue, wide: bool) -> TritonValue:
        return index.astype(np.int64 if wide else np.int32)

    def cast(self, x: TritonValue, source: DType, target: DType, wide: bool = True) -> TritonValue:
        if source is target:
            return self.resized(x, wide) if target is INDEX else x
        if source.is_narrow_float or (target.is_narrow_float and (source, target) != (F64, F16)):
            x = x.astype(np.float32)
        if target is BOOL:
            return ~(x == 0)
        if source.is_float and target.is_integer:
            x = self.saturated(x, FROM_NUMPY[x.dtype], target)
        return self.resized(x, wide) if target is INDEX else x.astype(target.numpy)

    def bitcast(self, x: TritonValue, source: DType, target: DType) -> TritonValue:
        return x.astype(source.numpy).bits_as(target.numpy)

    def where(self, condition: TritonValue, a: TritonValue, b: TritonValue) -> TritonValue:
        assert a.dtype == b.dtype, f"a choice between {a.dtype} and {b.dtype}"
        found = _call("tl.where", condition, a, b, literals=True)
        return found.computed_from(a, in_step=not varying(condition.shape)) if b.is_range else found

    def apply(self, op: ops.Op, dtype: DType, *args: TritonValue) -> TritonValue:
        if dtype.is_narrow_float:
            found = self.apply(op, F32, *(x.astype(np.float32) for x in args))
            return found if found.dtype == bool else found.astype(dtype.numpy)
        return TABLE.rules(dtype)[op](self, *args)

    def is_rough(self, *args: TritonValue) -> bool:
        """Whether an approximation will do, in a stage whose speed is the tensor cores'."""
        return self.approximates and args[0].dtype == np.float32 and any(varying(x.shape) for x in args)

    def quotient(self, x: TritonValue, y: TritonValue) -> TritonValue:
        if self.is_rough(x, y):
            return _call("_reciprocal", y) if x.number == 1 and not varying(x.shape) else x / y
        return _call("tl.div_rn", x, y, literals=True) if x.dtype == np.float32 else x / y

    def sigmoid(self, x: TritonValue) -> TritonValue:
        one = full(self.code, (), 1, x.dtype)
        return self.quotient(one, one + _call("libdevice.exp", x * -1))

    def divided(self, x: TritonValue, y: TritonValue, gives_rest: bool) -> TritonValue:
        if x.dtype.kind == "i":
            return _call("_remainder", x, y).computed_from(x) if gives_rest else _call("_quotient", x, y)
        zero, one = (full(self.code, (), number, x.dtype) for number in (0, 1))
        safe = self.where(y == 0, one, y)
        return x % safe if gives_rest else self.where(y == 0, zero, x // safe)

    def shifted(self, x: TritonValue, sign: str, count: TritonValue) -> TritonValue:
        if count.number in range(bits := 8 * x.dtype.itemsize):
            return x.infix(sign, count)
        inside = (count >= 0) & (count < bits)
        moved = x.infix(sign, self.where(inside, count, full(self.code, (), bits - 1, x.dtype)))
        keeps_sign = sign == ">>" and x.dtype.kind == "i"
        return moved if keeps_sign else self.where(inside, moved, full(self.code, (), 0, x.dtype))

    def view(self, x: TritonValue, dims: Sequence[int | None]) -> TritonValue:
        shape, axes = tuple(1 if k is None else x.shape[k] for k in dims), varying(x.shape)
        order = [axes.index(k) for k in dims if k in axes]
        if order == sorted(order):
            return dataclasses.replace(x, shape=shape)
        return x.alone("tl.trans({})" if len(order) == 2 else f"tl.permute({{}}, {order})", shape=shape)

    def broadcast(self, x: TritonValue, shape: Sequence[int]) -> TritonValue:
        return x.stretched(shape)

    def reshape(self, x: TritonValue, shape: Sequence[int]) -> TritonValue:
        if squeezed(shape) == squeezed(x.shape):
            return dataclasses.replace(x, shape=tuple(shape))
        return x.alone(f"tl.reshape({{}}, {list(squeezed(shape))})", shape=shape)

    def pick(self, x: TritonValue, axis: int, position: TritonValue) -> TritonValue:
        if not x.shape or x.shape[axis] == 1:
            return x
        is_float = x.dtype.kind not in "biu"
        bits = x.bits_as(f"int{8 * x.dtype.itemsize}") if is_float else x  # summing them keeps the sign of a zero
        words = _in_words(bits)
        terms = self.where(self.iota(x.shape, axis) == position, words, full(self.code, (), 0, words.dtype))
        found = self.total(terms, ops.ADD, axis, FROM_NUMPY[words.dtype])
        return found > 0 if x.dtype == bool else found.astype(bits.dtype).bits_as(x.dtype)

    def gather(self, x: TritonValue, positions: TritonValue) -> TritonValue:
        """The elements at these positions of `x` when it is flattened. One out of range gives any element."""
        size = math.prod(x.shape)
        if size == 1 or not varying(positions.shape):
            return self.scalar(self.pick(self.reshape(x, [size]), 0, self.scalar(positions)))
        source, flat = self.reshape(_in_words(x), [size]), self.reshape(positions, [math.prod(positions.shape)])
        term = self.code.term(Kind.STATED, "tl.gather({}, {}, 0)", [source.term, (flat & size - 1).term])
        found = self.reshape(TritonValue(self.code, term, source.dtype, flat.shape), positions.shape)
        return found > 0 if x.dtype == bool else found.astype(x.dtype)

    def total(self, x: TritonValue, combine: ops.Function, axis: int, dtype: DType) -> TritonValue:
        wide, dim = x.astype(np.float32) if dtype.is_narrow_float else _in_words(x), varying(x.shape).index(axis)
        call = f"tl.sum({{}}, {dim})" if combine is ops.ADD else f"tl.reduce({{}}, {dim}, {_COMBINERS[combine]})"
        if combine is ops.ADD and wide.dtype == np.float32 and _may_be_outer_product(wide):
            call = f"tl.reduce({{}}, {dim}, _exact_sum)"
        return wide.alone(call, shape=collapsed(x.shape, [axis])).astype(x.dtype)

    def sum_in_order(self, x: TritonValue, axis: int, dtype: DType) -> TritonValue:
        """`tl.sum` adds first what each thread holds. Of two neighbours there is only one sum.

        The parts of a long axis then follow each other, as they do where it is cut into chunks.
        """
        parts = max(x.shape[axis] // SCORE_PART, 1)
        while x.shape[axis] > parts:
            before, after, half = x.shape[:axis], x.shape[axis + 1 :], x.shape[axis] // 2
            pairs = self.total(self.reshape(x, (*before, half, 2, *after)), ops.ADD, axis + 1, dtype)
            x = self.reshape(pairs, (*before, half, *after))
        totals = (self.pick(x, axis, self.number(k)) for k in range(parts))
        return functools.reduce(functools.partial(self.apply, ops.ADD, dtype), totals)

    def cumulate(self, x: TritonValue, combine: ops.Function, axis: int, reverse: bool, dtype: DType) -> TritonValue:
        if x.shape[axis] == 1:
            return x
        dim = varying(x.shape).index(axis)
        scan = f"tl.associative_scan({{}}, {dim}, {_COMBINERS[combine]})"
        if reverse:  # Triton's own `reverse` gives wrong results for some shapes
            flip = f"tl.flip({{}}, {dim})"
            scan = flip.format(scan.format(flip))
        return _in_words(x).alone(scan).astype(x.dtype)

    def deep_enough(self, x: TritonValue, axis: int) -> TritonValue:
        """A matrix with zeros among the terms of a sum that is too short for the tensor cores."""
        if x.shape[axis] >= SHORTEST_SIDE:
            return x
        zeros, (rows, columns) = full(self.code, x.shape, 0, x.dtype), x.shape
        pairs = dataclasses.replace(_call("tl.join", x, zeros), shape=(rows, columns, 2))
        if axis == 1:
            return self.deep_enough(self.reshape(pairs, (rows, 2 * columns)), 1)
        return self.deep_enough(self.reshape(self.view(pairs, (0, 2, 1)), (2 * rows, columns)), 0)

    def dot(self, a: TritonValue, b: TritonValue, axes: tuple[int, int], operands: DType, exact: bool) -> TritonValue:
        is_tf32 = operands is F32 and self.has_tf32 and not exact
        a, b = (_call("_tf32", x) if is_tf32 else x.astype(operands.numpy) for x in (a, b))
        a, b = map(self.deep_enough, (a, b), axes)
        a, b = self.view(a, (1 - axes[0], axes[0])), self.view(b, (axes[1], 1 - axes[1]))
        precision = f', input_precision="{"tf32" if is_tf32 else "ieee"}"' * (operands is F32)
        term = self.code.term(Kind.STATED, f"tl.dot({{}}, {{}}{precision})", [a.term, b.term])
        return TritonValue(self.code, term, np.dtype(np.float32), (a.shape[0], b.shape[1]))

    def variables(self, like: Any) -> Any:
        def variable(x: TritonValue) -> TritonValue:
            return TritonValue(self.code, Expr(Kind.VARIABLE), x.dtype, x.shape, is_range=x.is_range)

        return jax.tree.map(variable, like)

    def assign(self, variables: Any, values: Any) -> None:
        pairs = list(zip(jax.tree.leaves(variables), jax.tree.leaves(values), strict=True))
        assert all(variable.dtype == x.dtype for variable, x in pairs)
        changed = [(own.term, x.stretched(own.shape).term) for own, x in pairs if x.term is not own.term]
        assigned = {variable for variable, _ in changed}
        # One after another, unless a new value is spelled with a variable that is assigned too.
        for group in [changed] if any(_mentions(x, assigned) for _, x in changed) else ([pair] for pair in changed):
            fields = ", ".join(["{}"] * len(group))
            self.code.statement(f"{fields} = {fields}", *(own for own, _ in group), *(x for _, x in group))

    def carry(self, variables: Any, values: Any) -> None:
        def anew(own: TritonValue, x: TritonValue) -> TritonValue:
            return _call("_anew", x) if x.term.kind is Kind.VARIABLE and x.term is not own.term else x

        self.assign(variables, list(map(anew, jax.tree.leaves(variables), jax.tree.leaves(values))))

    def repeat(self, begin: Any, end: Any, body: Callable[[TritonValue, Any], Any], initial: Any) -> Any:
        ends = [(x if isinstance(x, TritonValue) else self.number(x)).within((), as_literal=True) for x in (begin, end)]
        carried, counter = self.variables(initial), self.variables(self.number(0))
        self.assign(carried, initial)
        with self.code.under("for {} in range({}, {}):", counter.term, *ends):
            self.carry(carried, body(counter, carried))
        counter.term.name = counter.term.name or "i"
        return carried

    def repeat_while(self, test: Callable[[Any], TritonValue], body: Callable[[Any], Any], initial: Any) -> Any:
        carried = self.variables(initial)
        self.assign(carried, initial)
        with self.code.under("while {}:", test(carried).term):
            self.carry(carried, body(carried))
        return carried

    def branch(self, condition: TritonValue, taken: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        with self.code.under("if {}:", condition.term):
            values = taken()
            results = self.variables(values)
            self.assign(results, values)
        with self.code.under("else:"):
            self.assign(results, otherwise())
        return results


def _mentions(term: Expr, variables: set[Expr]) -> bool:
    """Whether its text may hold one of them. A term that has a name is computed before."""

    def spelled_with(own: Any) -> Any:
        return own.operands if own.kind is Kind.NOTATION or (own.kind is Kind.PURE and not own.name) else ()

    return not variables.isdisjoint(postorder([cast(Any, term)], spelled_with))


def _infix(op: ops.Op) -> EmitRule:
    return lambda _, a, b: a.infix(INFIX[op][0], b)


def _builtin(template: str) -> EmitRule:
    return lambda _, *args: elementwise(f"tl.{template}", *args, literals=True)


def _extreme(name: str) -> EmitRule:
    """Of integers. That of two ranges is a range."""

    def rule(_: Arithmetic, a: TritonValue, b: TritonValue) -> TritonValue:
        found = _call(f"tl.{name}", a, b, literals=True)
        return found.computed_from(a, in_step=True) if b.is_range else found

    return rule


def _libdevice(name: str) -> EmitRule:
    """Triton's own `exp`, `sqrt` and `/` are the hardware's approximations."""
    return lambda _, *args: _call(f"libdevice.{name}", *args)


def _or_rough(exact: EmitRule, rough: str) -> EmitRule:
    """The approximations of `library.py` are within 1e-5, and flush denormal results."""
    return lambda own, x: _call(rough, x) if own.is_rough(x) else exact(own, x)


_OF_NUMBERS: dict[ops.Op, EmitRule] = {op: _infix(op) for op in (ops.ADD, ops.SUB, ops.MUL, ops.LT, ops.LE, ops.EQ)}
TABLE = RuleTable(
    of_floats={
        **_OF_NUMBERS,
        **{op: _libdevice(op.name) for op in (ops.EXPM1, ops.LOG, ops.LOG2, ops.LOG1P, ops.SIN, ops.COS, ops.ERF)},
        **{op: _libdevice(op.name) for op in (ops.POW, ops.RSQRT, ops.FLOOR, ops.CEIL, ops.ATAN, ops.ATAN2)},
        **{op: _or_rough(_libdevice(op.name), f"_{op}") for op in (ops.EXP, ops.EXP2, ops.TANH)},
        ops.SIGMOID: _or_rough(Arithmetic.sigmoid, "_sigmoid"),
        ops.ROUND: _libdevice("nearbyint"),
        ops.SQRT: lambda _, x: _call("tl.sqrt_rn" if x.dtype == np.float32 else "libdevice.sqrt", x),
        ops.NEG: lambda _, x: x * -1,  # Triton subtracts from zero, which loses the sign of a zero
        ops.DIV: Arithmetic.quotient,
        ops.MOD: lambda _, x, y: _call("_modulo", x, y),
        ops.ABS: _builtin("abs({})"),
        ops.FMA: _builtin("fma({}, {}, {})"),
        ops.MAXIMUM: _builtin("maximum({}, {}, tl.PropagateNan.ALL)"),
        ops.MINIMUM: _builtin("minimum({}, {}, tl.PropagateNan.ALL)"),
        ops.FMAX: _builtin("maximum({}, {})"),
        ops.FMIN: _builtin("minimum({}, {})"),
    },
    of_integers={
        **_OF_NUMBERS,
        **{op: _infix(op) for op in (ops.AND, ops.OR, ops.XOR)},
        ops.NOT: lambda _, x: ~x,
        ops.NEG: lambda _, x: x.alone("-{:8}", precedence=PREFIX).computed_from(x),
        ops.ABS: lambda _, x: _call("tl.abs", x) if x.dtype.kind == "i" else x,
        ops.MAXIMUM: _extreme("maximum"),
        ops.MINIMUM: _extreme("minimum"),
        ops.FLOORDIV: lambda own, x, y: own.divided(x, y, gives_rest=False),
        ops.MOD: lambda own, x, y: own.divided(x, y, gives_rest=True),
        ops.SHL: lambda own, x, count: own.shifted(x, "<<", count),
        ops.SHR: lambda own, x, count: own.shifted(x, ">>", count),
    },
)
"""A rule takes the `Arithmetic` and the operands, whose floats are f32 or f64."""
