"""The maximum of pairs from which their own maximum was taken off, as it often is before a softmax.

    max(x - top)   ->   max(x) - top,   where top is max(x)

Rounding keeps the order, so both sides have the same bits. The second pass over the pairs is saved.
"""

from __future__ import annotations

from intent.fusing.pairs import Pairs
from intent.importing.graph import Equation, Graph, Value, is_float, needed, traced


def _maker(value: Value, name: str) -> Equation | None:
    return value.maker if value.maker and value.maker.name == name else None


def _earlier_maximum(maximum: Equation) -> tuple[Value, Value] | None:
    """`max(x)`, and `top`, which has the reduced axes too."""
    if not (difference := _maker(maximum.operands[0], "sub")):
        return None
    (x, top), axes = difference.operands, maximum.params["axes"]
    stopped = _maker(top, "stop_gradient")
    stretch = _maker(stopped.operands[0] if stopped else top, "broadcast_in_dim")
    earlier = stretch and _maker(stretch.operands[0], "reduce_max")
    if not stretch or not earlier or earlier.operands[0] is not x or earlier.params["axes"] != axes:
        return None
    kept = tuple(k for k in range(len(x.shape)) if k not in axes)
    is_beside = stretch.params["broadcast_dimensions"] == kept and all(top.shape[k] == 1 for k in axes)
    return (earlier.results[0], top) if is_beside and is_float(x) else None


def with_maxima_shared(graph: Graph) -> Graph:
    found = {own: both for own in graph.equations if own.name == "reduce_max" and (both := _earlier_maximum(own))}
    if not found:
        return graph
    pairs, equations = Pairs(graph), []
    for equation in graph.equations:
        if equation in found and equation in pairs.sinks:
            axes = equation.params["axes"]
            steps, _ = traced(lambda most, top: most - top.squeeze(axes), found[equation], equation)
            equations += steps[:-1]
            equation.become(steps[-1])
        equations.append(equation)
    return Graph(graph.inputs, needed(equations, graph.outputs), graph.outputs)
