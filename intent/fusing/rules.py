"""A function with a custom derivative that reduces pairs. Its value is fused, and so is its rule once JAX asks for it.

The rule is never interpreted: JAX differentiates the call as it is written, with the steps that make its pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from intent.fusing.nesting import Function, opened
from intent.importing.graph import Equation, Graph, Value
from lowering.jax_internals import jaxpr_as_fun

Arrays = Mapping[int, Any]
"""By their positions among the operands, or the results."""


class Ruled:
    def __init__(self, equations: Sequence[Equation], rewrite: Callable[[Any], Function], is_watched: bool) -> None:
        """The last equation is the call. `rewrite` fuses a jaxpr."""
        self.equations, self.call, self.rewrite, self.is_watched = equations, equations[-1], rewrite, is_watched
        made = {value for own in equations for value in own.results}
        self.operands = [*{x: None for own in equations for x in own.operands if x not in made and x.number is None}]

    def plain(self, arrays: Arrays) -> tuple[Arrays, list[Any]]:
        """The results that have derivatives, and all of them."""
        values = {self.operands[k]: x for k, x in arrays.items()}
        for own in self.equations:
            values.update(zip(own.results, own.run([values.get(x, x.known) for x in own.operands])))
        results = [values[x] for x in self.call.results]
        return {k: x for k, x in enumerate(results) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)}, results

    def shown(self, results: list[Any]) -> Any:
        """To a step that is not imported, which may see a NaN as the caller may."""
        return checkpoint_name(results, "intent_results") if self.is_watched else results

    def fused(self, function: Callable[[Any], Any], changes: Any) -> tuple[Callable[[Any], Any], Graph]:
        with self.call.original.ctx.manager:
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(changes)
            run = self.rewrite(jaxpr)
        return lambda own: jax.tree.unflatten(jax.tree.structure(shapes), run(jax.tree.leaves(own))), Graph.of(jaxpr)

    def jvp(self, primals: tuple[Any, Arrays], changes: tuple[Any, Arrays]) -> Any:
        arrays, tangents = primals[1], {k: x for k, x in changes[1].items() if not isinstance(x, SymbolicZero)}
        function, moving = lambda own: self.plain({**arrays, **own}), {k: arrays[k] for k in tangents}

        def linearized(own: Arrays) -> Any:
            """In a checkpoint the tangents get kernels of their own, which JAX can transpose."""
            _, linear, results = jax.linearize(function, moving, has_aux=True)
            return self.shown(results), jax.checkpoint(linear, prevent_cse=False)(own)

        try:
            run, _ = self.fused(linearized, tangents)
            results, found = run(tangents)
            jax.eval_shape(jax.linear_transpose(lambda own: run(own)[1], tangents), found)
        except Exception:  # a rule may be anything, and need not be linear unless JAX transposes it
            _, found, results = jax.jvp(function, [moving], [tangents], has_aux=True)
        return results, [found[k] if k in found else zero_from_primal(x, True) for k, x in enumerate(results)]

    def vjp(self, saved: tuple[Arrays, Arrays]) -> Any:
        return jax.vjp(lambda own: self.plain({**saved[0], **own}), saved[1], has_aux=True)

    def forward(self, _: Any, arrays: Arrays) -> Any:
        saved: Any = [{k: x.value for k, x in arrays.items() if x.perturbed == own} for own in (False, True)]
        return self.fused(lambda _: self.shown(self.vjp(saved)[2]), ())[0](()), saved

    def backward(self, saved: Any, changes: Sequence[Any]) -> Any:
        """It runs forward again. An operand that the rule gives nothing gets no zeros, which an infinity could meet."""

        def pulled(own: Arrays) -> Any:
            floats, pull, _ = self.vjp(saved)
            return pull({k: own[k] if k in own else jnp.zeros_like(x) for k, x in floats.items()})[0]

        cotangents = {k: x for k, x in enumerate(changes) if not isinstance(x, SymbolicZero)}
        run, graph = self.fused(pulled, cotangents)
        found = {k: x for (k, x), y in zip(run(cotangents).items(), graph.outputs) if not _is_zeros(y)}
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


def _is_zeros(x: Value) -> bool:
    return _is_zeros(x.maker.operands[0]) if x.maker and x.maker.name == "broadcast_in_dim" else x.number == 0
