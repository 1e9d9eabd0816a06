"""A library's own primitive may evaluate itself by calling JAX, and can then be looked into."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax

from intent.importing.graph import Equation, holds
from lowering.thresholds import GROWTH


def _is_foreign(equation: Equation) -> bool:
    impl = equation.original.primitive.impl
    package = (getattr(getattr(impl, "func", impl), "__module__", None) or "").partition(".")[0]
    return package != "jax" and not equation.original.effects


def evaluation(equation: Equation) -> Any:
    """The jaxpr of one that makes small results of a large operand.

    None for any other equation, and unless the jaxpr is pure, has the same types, and is written in other primitives.
    """
    if not _is_foreign(equation) or not equation.results:
        return None
    if GROWTH * max(y.size for y in equation.results) > max((x.size for x in equation.operands), default=0):
        return None
    primitive = equation.original.primitive

    def evaluate(*arrays: Any) -> Any:
        pairs = zip(jax.tree.leaves(primitive.impl(*arrays, **equation.params)), equation.results, strict=True)
        return [x if y.aval.weak_type else lax.convert_element_type(x, x.dtype) for x, y in pairs]

    try:
        with equation.original.ctx.manager:
            jaxpr = jax.make_jaxpr(evaluate)(*(x.aval for x in equation.operands))
    except Exception:  # it may need the arrays themselves
        return None
    is_circular = any(holds(eqn, lambda own: own.primitive is primitive) for eqn in jaxpr.eqns)
    return None if is_circular or jaxpr.effects or [*jaxpr.out_avals] != [y.aval for y in equation.results] else jaxpr
