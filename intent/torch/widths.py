"""Whether a function gives the same results on 32-bit integers as it would on 64-bit ones of the same values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from lowering.jax_internals import Literal, jaxprs_in_params

_EXACT = {
    "argmax", "argmin", "broadcast_in_dim", "clamp", "concatenate", "convert_element_type", "copy", "dynamic_slice",
    "dynamic_update_slice", "gather", "max", "min", "pad", "reduce_max", "reduce_min", "reshape", "rev", "select_n",
    "slice", "sort", "split", "squeeze", "stop_gradient", "transpose",
}  # fmt: skip
"""These only move, pick or convert integers."""
_CALLS = {"cond", "custom_jvp_call", "custom_vjp_call", "jit", "remat2", "scan", "while"}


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


def may_overflow(jaxpr: Any, narrowed: Iterable[Any]) -> bool:
    """Whether it may compute a new integer from these inputs. It errs toward yes."""
    reached = _integers(narrowed)
    for equation in jaxpr.eqns:
        if reached.isdisjoint(_integers(equation.invars)):
            continue
        results = _integers(equation.outvars)
        if any(may_overflow(inner, inner.invars) for inner in jaxprs_in_params(equation.params)):
            return True
        if results and equation.primitive.name not in _EXACT | _CALLS and not _counts_from_the_end(equation, jaxpr):
            return True
        reached |= results
    return False
