"""All that Intent uses of JAX beyond its stable interface. `ruff` refuses these imports in any other file."""

# ruff: noqa: F401 (other files import these names from here)
from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from jax._src.config import explicit_x64_dtypes
from jax._src.core import trace_ctx
from jax._src.custom_partitioning import _custom_partitioning_lowering_rule, _sharding_callbacks
from jax._src.xla_bridge import backends_are_initialized
from jax.core import ShapedArray, Tracer, eval_jaxpr
from jax.extend import source_info_util
from jax.extend.backend import register_backend_cache
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun, jaxprs_in_params
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir


def is_tracing() -> bool:
    return not trace_ctx.is_top_level()


def has_tangent(x: Any) -> bool:
    """Whether it is a tracer of `jvp` or of `grad`."""
    return isinstance(x, Tracer) and hasattr(x, "tangent")


def is_in_branch() -> bool:
    """Whether JAX is tracing code that `vmap` may run for examples which then discard its results."""
    trace: Any = trace_ctx.trace
    while trace is not None:
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        if info and info.traced_for in ("cond", "switch", "while_cond", "while_body", "fori_loop"):
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def lower_partitioner(context: Any, operands: Sequence[Any], split: ClosedJaxpr, name: str) -> tuple[Any, Any]:
    """Lowers a `custom_partitioning` under a name in place of an address. The caller must keep its callbacks alive."""
    (equation,) = split.eqns
    results = _custom_partitioning_lowering_rule(context, *operands, **equation.params)
    callbacks = _sharding_callbacks.setdefault(name.encode(), context.module_context.keepalives.pop())
    # JAX has a setting that leaves the first out of its cache's key.
    for attribute in ("backend_config", "intent.program"):
        results[0].owner.attributes[attribute] = ir.StringAttr.get(name)
    return results, callbacks


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Of a scan's constants, and of its carried values."""
    if "ft_in" in params:  # from JAX 0.11
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def written_rule(params: Mapping[str, Any]) -> tuple[Any, ...]:
    """Of a `custom_jvp_call`: the function that was given to `defjvp`, and its `nondiff_argnums` arguments."""

    def held(function: Any) -> Mapping[str, Any]:
        return inspect.getclosurevars(function).nonlocals

    rule = held(held(params["jvp_jaxpr_fun"].f)["fn"])["jvp"]
    if getattr(rule.f, "__qualname__", "") == "lift_jvp.<locals>.jvp":  # the equation was bound again
        return written_rule(held(rule.f))
    static = [args[0] for step, args in rule.transforms if step.__name__ == "_prepend_static_args"]
    return rule.f, *(arg.val for args in static for arg in args)
