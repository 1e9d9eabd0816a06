"""A library's own primitive that reduces pairs, as a linear solve does, and that evaluates itself by calling JAX.

Its value is fused from that evaluation. Its rules are its own: when JAX differentiates, transposes or maps the fused
call, it does so to the primitive as written, with the steps that make its pairs, and the outcome is fused in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from intent.fusing.nesting import opened
from intent.fusing.pairs import Pairs
from intent.fusing.rules import Arrays, Ruled, Written
from intent.importing.evaluation import evaluation
from intent.importing.graph import Equation, Value
from lowering.jax_internals import Primitive, ad, batching, jaxpr_as_fun, mlir

_fused_p = Primitive("intent_fused")
"""It takes the constants of its `jaxpr`, which gives its value, and then the operands of what is `written`."""
_fused_p.multiple_results = True


def entered(equation: Equation, pairs: Pairs) -> Equation:
    """A call of its evaluation, in whose place XLA runs the primitive. Any other equation stays as it is."""
    if not any(x in pairs for x in equation.operands) or (jaxpr := evaluation(equation)) is None:
        return equation
    written = Written([equation], equation.results)

    def value(arrays: Arrays) -> Any:
        given = {written.operands[k]: x for k, x in arrays.items()}
        return jaxpr_as_fun(jaxpr)(*(given.get(x, x.known) for x in equation.operands))

    call = written.as_call(value)
    call.calls = equation.calls
    call.on_xla = lambda arrays: written.plain(dict(enumerate(arrays[-len(written.operands) :])))[1]
    return call


class Foreign(Ruled):
    def run(self, value: Callable[[], list[Any]], known: Mapping[Value, Any]) -> list[Any]:
        jaxpr, constants = opened(value)
        return list(_fused_p.bind(*constants, *(known[x] for x in self.operands), jaxpr=jaxpr, written=self))

    def own(self, arguments: Sequence[Any]) -> dict[int, Any]:
        return dict(enumerate(arguments[-len(self.operands) :]))


def _value(*arrays: Any, jaxpr: Any, written: Foreign) -> Any:
    return jaxpr_as_fun(jaxpr)(*arrays[: len(jaxpr.in_avals)])


def _jvp(primals: Sequence[Any], changes: Sequence[Any], *, jaxpr: Any, written: Foreign) -> Any:
    arrays, tangents = written.own(primals), {k: x for k, x in written.own(changes).items() if type(x) is not ad.Zero}
    moving = {k: arrays[k] for k in tangents}
    results, found = written.changed(lambda own: written.plain({**arrays, **own}), moving, tangents)
    return results, [found.get(k, ad.Zero(jax.typeof(y).to_tangent_aval())) for k, y in enumerate(results)]


def _transpose(changes: Sequence[Any], *operands: Any, jaxpr: Any, written: Foreign) -> list[Any]:
    arrays = written.own(operands)
    linear = {k: x.aval for k, x in arrays.items() if ad.is_undefined_primal(x)}
    floats = (k for k, y in enumerate(jaxpr.out_avals) if jnp.issubdtype(y.dtype, jnp.inexact))
    cotangents = {k: ad.instantiate_zeros(changes[k]) for k in floats}

    def pulled(given: Arrays) -> Any:
        return jax.linear_transpose(lambda own: written.plain({**arrays, **own})[0], linear)(given)[0]

    found = written.fused(pulled, cotangents)[0](cotangents)
    return [None] * len(jaxpr.in_avals) + [found.get(k) for k in arrays]


def _batch(operands: Sequence[Any], dims: Sequence[int | None], *, jaxpr: Any, written: Foreign) -> Any:
    arrays = written.own(operands)
    results = written.fused(jax.vmap(lambda own: written.plain(own)[1], (written.own(dims),)), arrays)[0](arrays)
    return results, [0] * len(results)


_fused_p.def_impl(_value)
_fused_p.def_abstract_eval(lambda *_, jaxpr, written: jaxpr.out_avals)
mlir.register_lowering(_fused_p, mlir.lower_fun(_value, multiple_results=True))
ad.primitive_jvps[_fused_p] = _jvp
ad.primitive_transposes[_fused_p] = _transpose
batching.primitive_batchers[_fused_p] = _batch
