"""`intent.fuse`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

import jax
import numpy as np

from intent.fusing.explanation import Explanation
from intent.fusing.regions import Region, plain
from intent.fusing.rewritten import Rewritten, prepared
from intent.kernels import compiler_options
from intent.plans import Plan
from intent.runtime.signature import is_shape
from intent.tracing.scopes import user_line
from lowering import build
from lowering.errors import IntentError
from lowering.jax_internals import jaxpr_as_fun
from lowering.options import Options


class Fused:
    """A JAX function whose pairs are never stored. Call it like that function under `jax.jit`."""

    def __init__(self, function: Callable[..., Any], static: Mapping[str, Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._static, self._options = function, static, options
        self._name = getattr(function, "__name__", type(function).__name__)
        self._source = user_line((__name__,))
        self._compiled = self._jitted(self._run)

    def __repr__(self) -> str:
        return f"<intent.fuse of {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _jitted(self, use: Callable[[Any, Any], Any]) -> Any:
        """`use` gets the function's jaxpr, which has captured the arguments, and the shapes of its results."""

        @functools.wraps(self._function, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            jaxpr, shapes = jax.make_jaxpr(lambda: self._function(*args, **kwargs), return_shape=True)()
            with build.setting(source=self._source):  # for a library's function, in which the user has no line
                return use(jaxpr, shapes)

        return jax.jit(traced, **self._static)

    def _run(self, jaxpr: Any, shapes: Any) -> Any:
        rewritten = Rewritten(prepared(jaxpr), self._options)
        outputs = rewritten.run(()) if rewritten.regions else jaxpr_as_fun(jaxpr)()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What is fused for these arguments, which may be shapes. If data decide which blocks are skipped, and the
        function has no side effect, it is run to count them."""
        found: list[tuple[Rewritten, bool]] = []

        def analyse(jaxpr: Any, _: Any) -> None:
            found.append((Rewritten(prepared(jaxpr), self._options), not jaxpr.effects))

        self._jitted(analyse).trace(*args, **kwargs)
        ((rewritten, is_pure),) = found
        plans = [Plan(region.call.plan()) for region in rewritten.regions]
        has_values = not any(map(is_shape, jax.tree.leaves((args, kwargs))))
        if is_pure and has_values and (wanted := [k for k, plan in enumerate(plans) if _needs_data(plan)]):
            for position, arrays in self._inputs(wanted, args, kwargs).items():
                plans[position] = Plan(plans[position].program, arrays)
        return Explanation(self._name, rewritten.regions, plans, rewritten.declined)

    def _inputs(self, wanted: Sequence[int], args: Any, kwargs: Any) -> dict[int, list[Any]]:
        """What some regions are first called with."""
        found: dict[int, list[Any]] = {}

        def record(position: int, *arrays: Any) -> None:
            found.setdefault(position, list(map(np.asarray, arrays)))

        def run(jaxpr: Any, _: Any) -> None:
            rewritten = Rewritten(prepared(jaxpr), self._options)

            def observe(region: Region, arrays: Sequence[Any]) -> None:
                if (position := rewritten.regions.index(region)) in wanted:
                    jax.debug.callback(functools.partial(record, position), *map(plain, arrays))

            rewritten.run((), observe=observe)

        self._jitted(run)(*args, **kwargs)
        jax.effects_barrier()
        return found


def _needs_data(plan: Plan) -> bool:
    try:
        return plan.blocks is None
    except IntentError:
        return True


def fuse(
    function: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The same function, with a kernel wherever it makes a large value from small ones and reduces it again.

    Whatever cannot be taken, or would not gain, stays with XLA. `.explain(*arguments)` says what was done.
    """
    if function is None:
        return functools.partial(fuse, static_argnums=static_argnums, static_argnames=static_argnames, options=options)
    if not callable(function):
        raise IntentError(f"intent.fuse takes a function, not {type(function).__name__}")
    names = static_argnames if isinstance(static_argnames, str | None) else tuple(static_argnames)
    static = {"static_argnums": static_argnums, "static_argnames": names}
    return Fused(function, static, compiler_options("intent.fuse", {} if options is None else options))
