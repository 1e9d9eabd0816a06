"""A jaxpr as one list of equations, with the calls that change nothing inlined."""

from __future__ import annotations

import functools
import math
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowering.errors import Source
from lowering.jax_internals import Jaxpr, JaxprEqn, Literal, Tracer, jaxprs_in_params, source_info_util

_LIBRARIES = (
    *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)
_JAX = os.path.dirname(jax.__file__) + os.sep
_CALLS = "closed_call", "eval_jaxpr"
_RULES_FOR_MEMORY = ("_softmax", "_logsumexp_impl")
"""From JAX 0.12 on these have custom rules. Each gives its function's own derivative, and only saves residuals."""


@dataclass(eq=False)
class Value:
    aval: Any
    maker: Equation | None = None
    known: Any = None
    """The array itself, for a literal or a captured one."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        """Its elements. A symbolic length counts as 1, since no kernel takes such a value."""
        return math.prod(length for length in self.shape if isinstance(length, int))

    @property
    def number(self) -> Any:
        """The value of one element that is known while tracing, or None."""
        is_known = self.known is not None and {*self.shape} <= {1} and not isinstance(self.known, Tracer)
        return np.asarray(self.known).item() if is_known and isinstance(self.aval.dtype, np.dtype) else None

    @property
    def uniform(self) -> Any:
        """The one number that all its elements hold, if that is known."""
        return self.maker.operands[0].uniform if self.maker and self.maker.name == "broadcast_in_dim" else self.number


@dataclass(eq=False)
class Equation:
    original: JaxprEqn
    operands: list[Value]
    written_as: JaxprEqn
    """The equation whose traceback is the user's. A library's jitted function keeps that of its first caller."""
    calls: tuple[Equation, ...] = ()
    """The calls from which it was inlined, the outermost first."""
    on_xla: Callable[[Sequence[Any]], list[Any]] | None = None
    """What XLA is to run in its place, if this spelling suits only a kernel."""
    results: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.results = [Value(variable.aval, self) for variable in self.original.outvars]

    @property
    def name(self) -> str:
        return str(self.original.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.original.params

    @functools.cached_property
    def source(self) -> Source | None:
        traceback = self.written_as.source_info.traceback
        frames: Sequence[Any] = traceback.frames if traceback else ()
        own = next((frame for frame in frames if not frame.file_name.startswith(_LIBRARIES)), None)
        return own and Source(own.file_name, own.line_num)

    def run(self, arrays: Sequence[Any], **changes: Any) -> list[Any]:
        """Binds it again, as JAX would."""
        primitive, written = self.original.primitive, self.written_as.source_info
        names = source_info_util.current_name_stack() + written.name_stack
        with source_info_util.user_context(written.traceback, name_stack=names), self.original.ctx.manager:
            if self.on_xla:
                return self.on_xla(arrays)
            found = primitive.bind(*arrays, **primitive.get_bind_params({**self.params, **changes}))
        return list(found) if primitive.multiple_results else [found]


@dataclass(frozen=True)
class Graph:
    inputs: list[Value]
    equations: list[Equation]
    outputs: list[Value]

    @staticmethod
    def of(jaxpr: Any, known: Mapping[int, Value] | None = None, holds_tracers: bool = True) -> Graph:
        """`known` gives values of another graph that stand for some inputs.

        A graph that outlasts a trace must not hold its tracers. Its `traced_constants` are then its last inputs.
        """
        variables = getattr(jaxpr, "jaxpr", jaxpr).invars
        inputs = [(known or {}).get(position) or Value(own.aval) for position, own in enumerate(variables)]
        equations: list[Equation] = []
        constants = _constants(jaxpr)
        outputs = _inline(jaxpr, inputs, equations, constants=constants)
        for value in (x for x in constants if isinstance(x.known, Tracer) and not holds_tracers):
            value.known = None
            inputs.append(value)
        return Graph(inputs, needed(equations, outputs), outputs)

    @functools.cached_property
    def differentiated(self) -> set[Equation]:
        """Those that a cotangent can reach, since no `stop_gradient` stands on some way from them to an output."""
        reached, found = set(self.outputs), set()
        for own in reversed(self.equations):
            if own.original.effects or (own.name != "stop_gradient" and not reached.isdisjoint(own.results)):
                found.add(own)
                reached.update(own.operands)
        return found

    def captured(self) -> list[Value]:
        """The arrays and tracers that the function closed over."""
        used = (*(value for equation in self.equations for value in equation.operands), *self.outputs)
        return list(dict.fromkeys(value for value in used if value.known is not None and value.number is None))


def traced_constants(jaxpr: Any) -> list[Any]:
    return [x for x in getattr(jaxpr, "consts", ()) if isinstance(x, Tracer)]


def _constants(closed: Any) -> list[Value]:
    variables = getattr(closed, "jaxpr", closed).constvars
    return [Value(own.aval, known=array) for own, array in zip(variables, getattr(closed, "consts", ()))]


def is_float(value: Any) -> bool:
    """Of a value, or of a jaxpr's own variable or literal."""
    return _is_floating(getattr(value.aval, "dtype", None))


@functools.lru_cache(256)
def _is_floating(dtype: Any) -> bool:
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.floating))


def holds(eqn: JaxprEqn, test: Callable[[JaxprEqn], bool]) -> bool:
    """Whether it passes the test, or for one that has bodies, whether any equation in them does."""
    if not eqn.params:
        return test(eqn)
    seen: set[Jaxpr] = set()
    pending = [eqn]
    while pending:
        own = pending.pop()
        bodies = set(jaxprs_in_params(own.params))
        if not bodies and test(own):
            return True
        pending += [inner for body in bodies - seen for inner in body.eqns]
        seen |= bodies
    return False


def needed(equations: Sequence[Equation], outputs: Iterable[Value]) -> list[Equation]:
    wanted, kept = set(outputs), []
    for equation in reversed(equations):
        if equation.original.effects or not wanted.isdisjoint(equation.results):
            kept.append(equation)
            wanted.update(equation.operands)
    return kept[::-1]


def respell(equation: Equation, function: Callable[..., Any], operands: Sequence[Value]) -> list[Equation]:
    """Makes it the last step of a function, and gives the earlier ones. It stays as it is if a mesh forbids that."""
    try:
        with equation.original.ctx.manager:
            jaxpr = jax.make_jaxpr(function)(*(x.aval for x in operands))
    except Exception:  # JAX's errors about explicit shardings have no public class
        return []
    steps: list[Equation] = []
    (result,) = _inline(jaxpr, operands, steps, equation.written_as, equation.calls)
    if result.aval.sharding.spec != equation.results[0].aval.sharding.spec:
        return []
    equation.original, equation.operands = steps[-1].original, steps[-1].operands
    return steps[:-1]


def _has_plain_derivative(function: Any) -> bool:
    origin = function.jaxpr.debug_info
    return origin.func_name in _RULES_FOR_MEMORY and (origin.func_filename or "").startswith(_JAX)


def _body(eqn: JaxprEqn) -> Any:
    """The jaxpr that an equation only calls."""
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        placed = (*params["in_shardings"], *params["out_shardings"])
        return None if any(isinstance(own, jax.sharding.Sharding) for own in placed) else params["jaxpr"]
    if name in _CALLS or (name == "custom_jvp_call" and _has_plain_derivative(params["call_jaxpr"])):
        return params["call_jaxpr"]
    if type(params.get("_prim")).__name__ == "_RootLinearMap":  # the derivative that `custom_root` solves for
        with eqn.ctx.manager:
            return jax.make_jaxpr(functools.partial(eqn.primitive.to_lojax, **params))(*(x.aval for x in eqn.invars))
    # Such branches differ only in what a kernel language can lower, and the last is XLA's.
    if name == "cond" and params.get("branches_platforms") == (("mosaic",), None):
        return params["branches"][-1]
    return None


def _is_library(jaxpr: Any) -> bool:
    return (jaxpr.jaxpr.debug_info.func_filename or "<frozen").startswith(_LIBRARIES)


def _inline(
    closed: Any,
    arguments: Sequence[Value],
    into: list[Equation],
    caller: JaxprEqn | None = None,
    calls: tuple[Equation, ...] = (),
    constants: Sequence[Value] = (),
) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, constants or _constants(closed)))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atoms: Iterable[Any]) -> Iterator[Value]:
        return (Value(atom.aval, known=atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms)

    for eqn in jaxpr.eqns:
        equation = Equation(eqn, list(read(eqn.invars)), caller or eqn, calls)
        if (body := _body(eqn)) is None:
            into.append(equation)
        else:
            passed = equation.operands[1:] if equation.name == "cond" else equation.operands
            within = (*calls, equation) if equation.name in ("jit", "custom_jvp_call") else calls
            equation.results = _inline(body, passed, into, equation.written_as if _is_library(body) else None, within)
        values.update(zip(eqn.outvars, equation.results))
    return list(read(jaxpr.outvars))
