"""The primitives that hold functions: loops, branches, checkpoints, linear solves and maps over a mesh. Each is made
again around its fused bodies."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax import lax

from intent.importing.custom import is_elementwise
from intent.importing.graph import Equation
from intent.importing.unrolled import CUSTOM
from lowering.jax_internals import eval_jaxpr, scan_counts

T = TypeVar("T")
Function = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Body:
    jaxpr: Any
    fixed: dict[int, int]
    """The inputs that are always one operand of the equation, with that operand's position."""


def _from(first: int, count: int) -> dict[int, int]:
    return {position: first + position for position in range(count)}


def bodies_of(equation: Equation) -> list[Body]:
    params, count = equation.params, len(equation.operands)
    match equation.name:
        case "scan":
            return [Body(params["jaxpr"], _from(0, scan_counts(params)[0]))]
        case "while":
            test, body = params["cond_nconsts"], params["body_nconsts"]
            return [Body(params["cond_jaxpr"], _from(0, test)), Body(params["body_jaxpr"], _from(test, body))]
        case "cond" if params.get("branches_platforms") is None:
            return [Body(branch, _from(1, count - 1)) for branch in params["branches"]]
        case "remat2" | "checkpoint" if not params["differentiated"] and isinstance(params["prevent_cse"], bool):
            return [Body(params["jaxpr"], _from(0, count))]
        case "shard_map" | "jit":
            return [Body(params["jaxpr"], {})]
        case "custom_linear_solve":
            counts = params["const_lengths"]
            return [Body(own, _from(sum(counts[:k]), counts[k])) for k, own in enumerate(params["jaxprs"]) if own]
    is_ruled = equation.name in CUSTOM and not equation.original.effects and not is_elementwise(equation)
    return [Body(params["call_jaxpr"], _from(0, count))] if is_ruled else []


def opened(function: Callable[..., Any], *types: Any) -> tuple[Any, list[Any]]:
    """Its jaxpr, which first takes the arrays that it closed over; and those."""
    closed = jax.make_jaxpr(function)(*types)
    jaxpr = jax.make_jaxpr(lambda constants, *own: eval_jaxpr(closed.jaxpr, constants, *own))(closed.consts, *types)
    return jaxpr, list(closed.consts)


def _mapped(equation: Equation, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    params = equation.params
    settings = {"mesh": params["mesh"], "axis_names": params["newly_manual_axes"], "check_vma": params["check_vma"]}
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, **settings)


def as_if_inside(equation: Equation, analyse: Callable[[], T]) -> T:
    """Whatever is traced for the body of a `shard_map` needs its axes to be bound."""
    if equation.name != "shard_map":
        return analyse()
    found: list[T] = []
    with equation.original.ctx.manager:
        jax.make_jaxpr(_mapped(equation, lambda: found.append(analyse()), (), None))()
    return found[0]


def _scan(equation: Equation, body: Function, arrays: Sequence[Any]) -> list[Any]:
    params, (constants, carried) = equation.params, scan_counts(equation.params)

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body([*arrays[:constants], *carry, *xs])
        return results[:carried], results[carried:]

    first, xs = list(arrays[constants : constants + carried]), list(arrays[constants + carried :])
    length = None if xs else params["length"]  # JAX takes a symbolic one only from a shape
    last, ys = lax.scan(step, first, xs, length, params["reverse"], params["unroll"])
    return [*last, *ys]


def _while(equation: Equation, test: Function, body: Function, arrays: Sequence[Any]) -> list[Any]:
    middle = equation.params["cond_nconsts"]
    end = middle + equation.params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return test([*arrays[:middle], *carry])[0]

    def step(carry: list[Any]) -> list[Any]:
        return body([*arrays[middle:end], *carry])

    if not equation.params["cond_jaxpr"].out_avals[0].shape:
        return lax.while_loop(goes_on, step, list(arrays[end:]))

    def mapped_step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        """Under `vmap` each example has its own test, along the leading axes, and keeps its values once that fails."""
        is_running, carry = state
        masks = (lax.broadcast_in_dim(is_running, x.shape, range(is_running.ndim)) for x in carry)
        carry = list(map(lax.select, masks, step(carry), carry))
        return goes_on(carry), carry

    first = list(arrays[end:])
    return lax.while_loop(lambda state: state[0].any(), mapped_step, (goes_on(first), first))[1]


def _solve(equation: Equation, functions: Sequence[Function], arrays: Sequence[Any]) -> list[Any]:
    """Of the operator, its transpose and their solvers. JAX's own rules then differentiate it, through the operator."""
    jaxprs, counts = equation.params["jaxprs"], equation.params["const_lengths"]

    def fused(k: int) -> tuple[Any, list[Any]]:
        function, fixed = functions[sum(map(bool, jaxprs[:k]))], arrays[sum(counts[:k]) :][: counts[k]]
        return opened(lambda *own: function([*fixed, *own]), *jaxprs[k].in_avals[counts[k] :])

    bodies, constants = zip(*(fused(k) if own else (None, []) for k, own in enumerate(jaxprs)))
    operands = [*itertools.chain(*constants), *arrays[sum(counts) :]]
    return equation.run(operands, jaxprs=jaxprs._make(bodies), const_lengths=counts._make(map(len, constants)))


def run_around(equation: Equation, functions: Sequence[Function], arrays: Sequence[Any]) -> list[Any]:
    """A fixed operand that no function reads may be None."""
    params = equation.params

    def spread(*own: Any) -> tuple[Any, ...]:
        return tuple(functions[0](own))

    match equation.name:
        case "scan":
            return _scan(equation, functions[0], arrays)
        case "while":
            return _while(equation, functions[0], functions[1], arrays)
        case "custom_linear_solve":
            return _solve(equation, functions, arrays)
        case "cond":
            return list(lax.switch(arrays[0], functions, arrays[1:]))
        case "shard_map":
            return list(_mapped(equation, spread, params["in_specs"], params["out_specs"])(*arrays))
        case "jit":
            return equation.run(arrays, jaxpr=jax.make_jaxpr(spread)(*params["jaxpr"].in_avals))
    return list(jax.checkpoint(spread, prevent_cse=params["prevent_cse"], policy=params["policy"])(*arrays))
