"""A graph with its branches, loops and calls written out, to follow values through them. It cannot be run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from intent.importing.evaluation import evaluation
from intent.importing.graph import Equation, Graph, Value
from lowering.jax_internals import scan_counts

Iterations = tuple[tuple[Equation, int], ...]
"""The equations around a step, the outermost first, each with the number of its branch or its round."""
CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Unrolled:
    """A loop runs two rounds, which shows what one hands to the next. In the second, the loops inside it run one."""

    def __init__(self, graph: Graph, opens: Callable[[Equation], bool]) -> None:
        self.opens, self.graph_of = functools.cache(opens), functools.cache(Graph.of)
        self.evaluation = functools.cache(evaluation)
        self.scopes: dict[Equation, Iterations] = {}
        self.origins: dict[Equation, Equation] = {}
        """The equation of the graph from which each comes."""
        outputs = self.run(graph, graph.inputs, (), 2)
        self.graph = Graph(graph.inputs, list(self.scopes), outputs)

    def add(self, written: Equation, original: Any, operands: Sequence[Value], scope: Iterations) -> list[Value]:
        equation = Equation(original, list(operands), written.written_as)
        self.scopes[equation], self.origins[equation] = scope, scope[0][0] if scope else written
        return equation.results

    def made_of(
        self, written: Equation, aval: Any, operands: Sequence[Value], scope: Iterations, step: int | None = None
    ) -> Value:
        """A value that may be any of the operands, or that is the part of one which a step of a scan takes."""
        if step is None and len(set(operands)) == 1 and operands[0].shape == getattr(aval, "shape", ()):
            return operands[0]
        copy = written.original.replace(primitive=lax.copy_p, params={"step": step}, invars=[])
        (result,) = self.add(written, copy.replace(outvars=copy.outvars[:1]), operands, scope)
        result.aval = aval
        return result

    def run(self, graph: Graph, arguments: Sequence[Value], scope: Iterations, rounds: int) -> list[Value]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        for own in graph.equations:
            operands = [values.get(x, x) for x in own.operands]
            if own.results and (self.opens(own) or self.evaluation(own)):
                outcomes = zip(*self.outcomes(own, operands, scope, rounds))
                results = [self.made_of(own, y.aval, x, scope) for y, x in zip(own.results, outcomes)]
            else:
                results = self.add(own, own.original, operands, scope)
            values.update(zip(own.results, results, strict=True))
        return [values.get(x, x) for x in graph.outputs]

    def outcomes(
        self, equation: Equation, operands: Sequence[Value], scope: Iterations, rounds: int
    ) -> list[list[Value]]:
        """The results of each branch, or after each round."""
        params, found = equation.params, []

        def body(jaxpr: Any, arguments: Sequence[Value], number: int = 0, rounds: int = rounds) -> list[Value]:
            return self.run(self.graph_of(jaxpr), arguments, (*scope, (equation, number)), rounds)

        if equation.name == "cond":
            return [body(branch, operands[1:], k) for k, branch in enumerate(params["branches"])]
        if equation.name == "scan":
            constants, carried = scan_counts(params)
            carry, xs = operands[constants : constants + carried], operands[constants + carried :]
            for k in range(rounds):
                types = params["jaxpr"].in_avals[constants + carried :]
                parts = [self.made_of(equation, aval, [x], scope, k) for aval, x in zip(types, xs)]
                found.append(body(params["jaxpr"], [*operands[:constants], *carry, *parts], k, rounds - k))
                carry = found[-1][:carried]
            return found
        if equation.name == "while":
            middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            found.append(list(operands[end:]))
            for k in range(rounds):
                body(params["cond_jaxpr"], [*operands[:middle], *found[-1]], rounds + k, 1)
                found.append(body(params["body_jaxpr"], [*operands[middle:end], *found[-1]], k, rounds - k))
            return found
        if equation.name == "custom_linear_solve":
            _, first, last, end = itertools.accumulate(params["const_lengths"])
            return [body(params["jaxprs"].solve, [*operands[first:last], *operands[end:]])]
        return [body(self.evaluation(equation) or params.get("jaxpr") or params["call_jaxpr"], operands)]
