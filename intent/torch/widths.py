"""PyTorch's integers have 64 bits. JAX's x64 mode keeps them, but also changes default types and random draws."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from intent.importing.graph import Equation, Graph, is_float
from lowering.jax_internals import Literal, jaxprs_in_params

LONG = {np.dtype(np.int32): np.dtype(np.int64), np.dtype(np.uint32): np.dtype(np.uint64)}
_EXACT = {
    "argmax", "argmin", "broadcast_in_dim", "clamp", "concatenate", "convert_element_type", "copy", "dynamic_slice",
    "dynamic_update_slice", "gather", "max", "min", "pad", "reduce_max", "reduce_min", "reshape", "rev", "select_n",
    "slice", "sort", "split", "squeeze", "stop_gradient", "transpose",
}  # fmt: skip
"""These only move, pick or convert integers."""
_CALLS = {"cond", "custom_jvp_call", "custom_vjp_call", "jit", "remat2", "scan", "while"}
_OF_ONE_TYPE = {
    "add", "and", "clamp", "concatenate", "div", "dot_general", "eq", "ge", "gt", "le", "lt", "max", "min", "mul", "ne",
    "or", "pad", "rem", "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "stack", "sub",
    "xor",
}  # fmt: skip
_OF_ANY_TYPES = _EXACT | {
    "abs", "cummax", "cummin", "cumprod", "cumsum", "integer_pow", "neg", "not", "random_seed", "reduce_prod",
    "reduce_sum", "sign", "square", "top_k",
}  # fmt: skip


def _integers(variables: Iterable[Any]) -> set[Any]:
    return {own for own in variables if not isinstance(own, Literal) and jnp.issubdtype(own.aval.dtype, jnp.integer)}


def _counts_from_the_end(equation: Any, jaxpr: Any) -> bool:
    """Whether it is the sum in `where(index < 0, index + length, index)`, which cannot overflow where it is used."""
    if equation.primitive.name != "add":
        return False
    (index, length), (total,) = equation.invars, equation.outvars
    tests = [own for own in jaxpr.eqns if own.primitive.name == "lt" and own.invars[0] is index]
    negative = [own.outvars[0] for own in tests if isinstance(own.invars[1], Literal) and own.invars[1].val == 0]
    users = [own for own in jaxpr.eqns if total in own.invars]
    is_picked = all(
        own.primitive.name == "select_n" and own.invars[0] in negative and own.invars[1] is index for own in users
    )
    return isinstance(length, Literal) and bool(length.val >= 0) and is_picked and total not in jaxpr.outvars


def may_compute(jaxpr: Any, inputs: Iterable[Any], bits: int) -> bool:
    """Whether it may compute a new integer of so many bits from these inputs. It errs toward yes."""
    reached = _integers(inputs)
    for equation in jaxpr.eqns:
        if reached.isdisjoint(_integers(equation.invars)):
            continue
        results = _integers(equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            pairs = zip(inner.invars, equation.invars)
            given = [own for own, x in pairs if _integers([x]) & reached] if equation.primitive.name == "jit" else None
            if may_compute(inner, inner.invars if given is None else given, bits):
                return True
        has_bits = any(8 * own.aval.dtype.itemsize == bits for own in results)
        if has_bits and equation.primitive.name not in _EXACT | _CALLS and not _counts_from_the_end(equation, jaxpr):
            return True
        reached |= results
    return False


def _equations(jaxpr: Any, seen: set[Any]) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            if inner not in seen:
                seen.add(inner)
                yield from _equations(inner, seen)


class Changes(NamedTuple):
    """What x64 mode may have done to a function, beside keeping the integers that it was given."""

    of_draws: bool
    of_anything: bool
    long_results: tuple[int, ...]
    """Those of 64-bit integers that come from its own."""

    @staticmethod
    def of(jaxpr: Any, long_inputs: Iterable[Any]) -> Changes:
        reached, equations = set(long_inputs), list(_equations(jaxpr, set()))
        for equation in jaxpr.eqns:
            reached.update(() if reached.isdisjoint(_integers(equation.invars)) else _integers(equation.outvars))
        longs = {k: x for k, x in enumerate(jaxpr.outvars) if x.aval.dtype in LONG.values()}
        own = tuple(k for k, x in longs.items() if _integers([x]) & reached)
        made = (x.aval for equation in equations for x in equation.outvars if hasattr(x.aval, "dtype"))
        has_doubles = any(x.dtype in (np.float64, np.complex128) and not x.weak_type for x in made)
        has_seeds = any(equation.primitive.name == "random_seed" for equation in equations)
        draws = any(x.primitive.name == "random_bits" and x.params["bit_width"] == 64 for x in equations)
        return Changes(draws, draws or has_seeds or has_doubles or len(own) < len(longs), own)


def follows_long_type(graph: Graph) -> bool:
    """Of one that was traced for 64-bit arguments: whether it makes 64-bit integers that do not come from theirs,
    as by `ones_like(n) << 40`. With 32-bit arguments those would have 32 bits."""
    reached = {x for x in graph.inputs if x.aval.dtype in LONG.values()}
    dtypes = [x.aval.dtype for x in reached]
    numbers = {x: x.known for own in graph.equations for x in own.operands if x.number is not None}
    for equation in graph.equations:
        longs = [x for x in equation.results if getattr(x.aval, "dtype", None) in dtypes]
        is_known = bool(equation.operands) and set(equation.operands) <= numbers.keys()
        if is_known and equation.name in _OF_ONE_TYPE | _OF_ANY_TYPES and not equation.results[0].shape:
            numbers.update(zip(equation.results, equation.run([numbers[x] for x in equation.operands])))
        elif not reached.isdisjoint(equation.operands):
            reached.update(longs)
        elif longs and (equation.name not in _EXACT | {"iota"} or any(map(is_float, equation.operands))):
            return True
    long_numbers = (int(own) for x, own in numbers.items() if getattr(x.aval, "dtype", None) in dtypes)
    return not all(-(1 << 31) <= own < 1 << 31 for own in long_numbers)


class NotWidened(Exception):
    """A 64-bit integer reaches a step that was made for 32 bits, such as a kernel or a loop."""


def _run_widened(equation: Equation, arrays: list[Any], are_long: Sequence[bool]) -> list[Any]:
    name, changes = equation.name, {}
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(name, 0 if name in _OF_ONE_TYPE else len(arrays))
    if name == "dynamic_update_slice" or name.startswith("scatter"):  # only their indices can be long
        is_known = not are_long[0] and not are_long[1 if name == "dynamic_update_slice" else 2]
    else:
        is_known = name in _OF_ONE_TYPE | _OF_ANY_TYPES
    if not is_known:
        raise NotWidened(name)
    if any(are_long[first:]):
        arrays[first:] = [jnp.asarray(x, LONG.get(x.dtype, x.dtype)) for x in map(jnp.asarray, arrays[first:])]
    for key in ("new_dtype", "preferred_element_type"):
        if (dtype := equation.params.get(key)) is not None and dtype == equation.operands[0].aval.dtype:
            changes[key] = LONG[np.dtype(dtype)]
    return equation.run(arrays, **changes)


def widened(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    """Runs a graph that was traced for 32-bit integers. What it computes from those that come with 64 has 64 too."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    for equation in graph.equations:
        operands = [values.get(x, x.known) for x in equation.operands]
        are_long = [x in values and values[x].dtype != x.aval.dtype for x in equation.operands]
        with jax.enable_x64(any(are_long)):
            results = _run_widened(equation, operands, are_long) if any(are_long) else equation.run(operands)
        values.update(zip(equation.results, results, strict=True))
    return [values.get(x, x.known) for x in graph.outputs]
