"""A function with a custom derivative that reduces pairs. Its value is fused, and so is its rule once JAX asks for it.

The rule is never interpreted: JAX differentiates the call as it is written, with the steps that make its pairs.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from intent.fusing.calls import with_calls_restored
from intent.fusing.nesting import opened
from intent.fusing.pairs import Pairs
from intent.importing.custom import is_elementwise
from intent.importing.flows import flow_of
from intent.importing.graph import Equation, Graph, Value, needed, traced_constants
from intent.importing.nans import Watched
from intent.importing.ties import Ties
from lowering.jax_internals import jaxpr_as_fun
from lowering.thresholds import GROWTH

Arrays = Mapping[int, Any]
"""By their positions among the operands, or the results."""


class Written:
    """Some equations, as a function of what they read."""

    def __init__(self, equations: Sequence[Equation], results: Sequence[Value]) -> None:
        self.equations, self.calls, self.results = equations, with_calls_restored(equations, results), results
        made = {value for own in equations for value in own.results}
        read = (x for own in (*equations, *self.calls) for x in own.operands)
        self.operands = list(dict.fromkeys(x for x in read if x not in made and x.number is None))

    def plain(self, arrays: Arrays, has_rules: bool = True) -> tuple[Arrays, list[Any]]:
        """The results that have derivatives, and all of them."""
        values = {self.operands[k]: x for k, x in arrays.items()}
        for own in self.calls if has_rules else self.equations:
            args = [values.get(x, x.known) for x in own.operands]
            values.update(zip(own.results, own.run(args) if has_rules else _without_rule(own, args)))
        results = [values[x] for x in self.results]
        return {k: x for k, x in enumerate(results) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)}, results

    def changed(self, function: Callable[[Arrays], Any], moving: Arrays, tangents: Arrays) -> tuple[list[Any], Arrays]:
        _, found, results = jax.jvp(function, [moving], [tangents], has_aux=True)
        return results, found

    def jvp(self, primals: Sequence[Arrays], changes: Sequence[Arrays]) -> Any:
        arrays, tangents = primals[-1], {k: x for k, x in changes[-1].items() if not isinstance(x, SymbolicZero)}
        moving = {k: arrays[k] for k in tangents}
        results, found = self.changed(lambda own: self.plain({**arrays, **own}), moving, tangents)
        return results, [found[k] if k in found else zero_from_primal(x, True) for k, x in enumerate(results)]

    def as_call(self, value: Callable[[Arrays], Any] | None = None) -> Equation:
        """One with the same results, whose value calls no rule. Its operands end with those of the equations."""
        function, first = jax.custom_jvp(value or (lambda own: self.plain(own, has_rules=False)[1])), self.equations[0]
        function.defjvp(self.jvp, symbolic_zeros=True)
        with first.original.ctx.manager:
            jaxpr = jax.make_jaxpr(function)({k: x.aval for k, x in enumerate(self.operands)})
        (made,) = Graph.of(jaxpr, dict(enumerate(self.operands))).equations
        call = Equation(made.original, made.operands, first.written_as)
        call.results = list(self.results)
        for x in self.results:
            x.maker = call
        return call


class _Residuals(enum.Enum):
    """What the forward pass of a `custom_vjp` keeps for the backward one."""

    FUSED = enum.auto()
    WATCHED = enum.auto()
    """The same, for a backward pass that can see a NaN in them."""
    NONE = enum.auto()
    """The backward pass computes the forward one again."""
    UNFUSED = enum.auto()
    """It would do that with no kernel, so XLA runs both passes, once."""


class _Fused(Protocol):
    @property
    def regions(self) -> Sequence[object]: ...

    def run(self, arrays: Sequence[Any]) -> list[Any]: ...


class Ruled(Written):
    def __init__(
        self, equations: Sequence[Equation], rewrite: Callable[[Any], _Fused], is_watched: bool, is_pulled: bool
    ) -> None:
        """The last equation is the call. `rewrite` fuses a jaxpr. `is_pulled` says that a cotangent can reach it."""
        super().__init__(equations, equations[-1].results)
        self.call, self.rewrite, self.is_watched, self.is_pulled = equations[-1], rewrite, is_watched, is_pulled

    def shown(self, results: list[Any]) -> Any:
        """To a step that is not imported, which may see a NaN as the caller may."""
        return checkpoint_name(results, "intent_results") if self.is_watched else results

    def fused(
        self, function: Callable[[Any], Any], changes: Any, has_kernels: bool = True
    ) -> tuple[Callable[[Any], Any], Graph]:
        with self.call.original.ctx.manager:
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(changes)
            rewritten = self.rewrite(jaxpr) if has_kernels else None

        def run(own: Any) -> Any:
            arrays = jax.tree.leaves(own)
            results = rewritten.run([*arrays, *traced_constants(jaxpr)]) if rewritten else jaxpr_as_fun(jaxpr)(*arrays)
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return run, Graph.of(jaxpr)

    def changed(self, function: Callable[[Arrays], Any], moving: Arrays, tangents: Arrays) -> tuple[list[Any], Arrays]:
        def linearized(own: Arrays) -> Any:
            """In a checkpoint the tangents get kernels of their own, which JAX can transpose."""
            _, linear, results = jax.linearize(function, moving, has_aux=True)
            return self.shown(results), jax.checkpoint(linear, prevent_cse=False)(own)

        try:
            run, _ = self.fused(linearized, tangents)
            results, found = run(tangents)
            jax.eval_shape(jax.linear_transpose(lambda own: run(own)[1], tangents), found)
        except Exception:  # a rule may be anything, and need not be linear unless JAX transposes it
            return super().changed(function, moving, tangents)
        return results, found

    def vjp(self, saved: tuple[Arrays, Arrays]) -> Any:
        return jax.vjp(lambda own: self.plain({**saved[0], **own}), saved[1], has_aux=True)

    def residuals(self, saved: tuple[Arrays, Arrays]) -> _Residuals:
        """Pairs are computed again. So is a sum that is compared with itself, as with a saved maximum."""
        backward: list[Graph] = []

        def both() -> Any:
            floats, pull, _ = self.vjp(saved)
            (leaves, structure), ones = jax.tree.flatten(pull), jax.tree.map(jnp.ones_like, floats)
            jaxpr = jax.make_jaxpr(lambda own: jax.tree.unflatten(structure, own)(ones))(leaves)
            backward.append(Graph.of(jaxpr))
            return jaxpr_as_fun(jaxpr)(*leaves)

        if not self.is_pulled:
            return _Residuals.NONE
        most = GROWTH * max(x.size for x in (*self.operands, *self.results))
        try:
            with self.call.original.ctx.manager:
                jaxpr = jax.make_jaxpr(both)()
                if any(x.size > most for x in backward[0].inputs) or Ties(Graph.of(jaxpr)).sums:
                    return _Residuals.NONE if self.rewrite(jaxpr).regions else _Residuals.UNFUSED
        except Exception:  # the backward pass may never be asked for
            return _Residuals.NONE
        sees_nan = not Watched.of(backward[0]).anywhere.isdisjoint(backward[0].inputs)
        return _Residuals.WATCHED if sees_nan else _Residuals.FUSED

    def forward(self, _: Any, arrays: Arrays) -> Any:
        saved: Any = [{k: x.value for k, x in arrays.items() if x.perturbed == own} for own in (False, True)]
        if (way := self.residuals(saved)) is _Residuals.UNFUSED:
            floats, pull, results = self.vjp(saved)
            return results, (None, (floats, pull))

        def kept(_: Any) -> Any:
            floats, pull, results = self.vjp(saved)
            if way is _Residuals.WATCHED:
                pull = checkpoint_name(pull, "intent_residuals")
            return self.shown(results), () if way is _Residuals.NONE else (floats, pull)

        results, residuals = self.fused(kept, ())[0](())
        return results, (saved, residuals)

    def backward(self, residuals: Any, changes: Sequence[Any]) -> Any:
        """An operand that the rule gives nothing gets no zeros, which an infinity could meet."""

        def pulled(own: Arrays) -> Any:
            floats, pull = residuals[1] or self.vjp(residuals[0])[:2]
            return pull({k: own[k] if k in own else jnp.zeros_like(x) for k, x in floats.items()})[0]

        cotangents = {k: x for k, x in enumerate(changes) if not isinstance(x, SymbolicZero)}
        run, graph = self.fused(pulled, cotangents, has_kernels=residuals[0] is not None)
        found = {k: x for (k, x), y in zip(run(cotangents).items(), graph.outputs) if y.uniform != 0}
        return None, {k: found.get(k) for k in range(len(self.operands))}

    def run(self, value: Callable[[], list[Any]], known: Mapping[Value, Any]) -> list[Any]:
        jaxpr, constants = opened(value)

        def call(own: Sequence[Any], _: Arrays) -> Any:
            return jaxpr_as_fun(jaxpr)(*own)

        function: Any
        if self.call.name == "custom_jvp_call":
            (function := jax.custom_jvp(call)).defjvp(self.jvp, symbolic_zeros=True)
        else:
            (function := jax.custom_vjp(call)).defvjp(self.forward, self.backward, symbolic_zeros=True)
        return list(function(constants, {k: known[x] for k, x in enumerate(self.operands)}))


def _is_whole(equation: Equation) -> bool:
    return equation.name == "custom_jvp_call" and not equation.on_xla and not is_elementwise(equation)


def _is_root(equation: Equation) -> bool:
    """From JAX 0.11 on, `custom_root` is no `custom_jvp`."""
    return type(equation.params.get("_prim")).__name__ == "CustomRoot"


def _without_rule(equation: Equation, args: Sequence[Any]) -> Any:
    if _is_root(equation):
        return equation.original.primitive.to_lojax(*args, **equation.params)
    return jaxpr_as_fun(equation.params["call_jaxpr"])(*args) if _is_whole(equation) else equation.run(args)


def _after(call: Equation, equations: Sequence[Equation], least: int = 0) -> list[Equation]:
    """It, and those that read from it by way of values of so many elements."""
    made, found = set[Value](), []
    for own in equations:
        if own is call or not made.isdisjoint(own.operands):
            made.update(x for x in own.results if x.size >= least)
            found.append(own)
    return found


def with_calls_grown(graph: Graph) -> Graph:
    """A call with a `custom_jvp` that gives pairs, as a norm of differences does, takes in what reduces them."""
    equations = [Written([own], own.results).as_call() if _is_root(own) else own for own in graph.equations]
    calls = [] if any(own.original.effects for own in equations) else list(filter(_is_whole, equations))
    pairs = Pairs(graph if calls else None)
    for call in calls:
        least = GROWTH * max((pairs.bases.get(x) or pairs.size(x) for x in call.operands), default=1)
        later = _after(call, equations)
        steps = needed(later, [y for own in _after(call, later, least) for y in own.results])
        before, after = [own for own in equations if own not in later], [own for own in later if own not in steps]
        read = {*graph.outputs, *(x for own in after for x in own.operands)}
        results = [y for own in steps for y in own.results if y in read]
        is_reduced = len(steps) > 1 and all(y.size < least for y in results)
        if is_reduced and all(flow_of(own) or _is_whole(own) for own in steps):
            equations = [*before, Written(steps, results).as_call(), *after]
    return Graph(graph.inputs, equations, graph.outputs)
