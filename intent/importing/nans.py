"""Where a function could tell a NaN from a number. Elsewhere a NaN only spreads, and a strong zero may cancel it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from intent.importing.graph import Graph, Value, holds, is_float
from lowering.jax_internals import JaxprEqn, Literal

_ALONG_AXES = frozenset({"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "dot_general"})
_PASSING = _ALONG_AXES | {
    "add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "square", "sqrt",
    "one_minus_square", "exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "logistic", "erf", "floor",
    "ceil", "round", "select_n", "convert_element_type", "stop_gradient", "copy", "pvary", "broadcast_in_dim",
    "transpose", "reshape", "squeeze", "slice", "dynamic_slice", "rev", "gather", "concatenate", "cumsum", "cumprod",
    "integer_pow", "rsqrt", "atan", "atan2",
}  # fmt: skip
"""A float result of these is NaN wherever it depends on one."""


def sees_nan(eqn: JaxprEqn) -> bool:
    passes = eqn.primitive.name in _PASSING and all(map(is_float, eqn.outvars))
    return not passes and any(is_float(x) for x in eqn.invars if not isinstance(x, Literal))


@dataclass(frozen=True)
class Watched:
    """The values whose NaN a later step can see: any at all, and those that it sees before a reduction."""

    anywhere: set[Value] = field(default_factory=set)
    directly: set[Value] = field(default_factory=set)

    @staticmethod
    def of(graph: Graph, outputs: Iterable[Value] = ()) -> Watched:
        """The `outputs` are watched from outside."""
        found = Watched(set(outputs))
        for equation in reversed(graph.equations):
            is_seen, floats = holds(equation.original, sees_nan), list(filter(is_float, equation.operands))
            if is_seen or not found.anywhere.isdisjoint(equation.results):
                found.anywhere.update(floats)
            if is_seen or (equation.name not in _ALONG_AXES and not found.directly.isdisjoint(equation.results)):
                found.directly.update(floats)
        return found
