"""`intent.fuse`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

import jax

from intent.fusing import arguments
from intent.fusing.explanation import Explanation
from intent.fusing.regions import Region, plain
from intent.fusing.rewritten import Rewritten, prepared
from intent.fusing.weighing import Sites
from intent.kernels import compiler_options
from intent.plans import Plan
from intent.runtime.signature import is_shape
from intent.tracing.scopes import user_line
from lowering import build
from lowering.errors import IntentError
from lowering.jax_internals import is_tracing, jaxpr_as_fun
from lowering.options import Options

_STATE = "_intent_state"
"""The keyword under which the state of nnx modules passes through `jax.jit`."""


class Fused:
    """A JAX function whose pairs are never stored. Call it like that function under `jax.jit`."""

    def __init__(
        self, function: Callable[..., Any], static: Mapping[str, Any], options: Options, prefer: str, **donated: Any
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._jit, self._options, self._prefer = function, static, options, prefer
        self._name = getattr(function, "__name__", type(function).__name__)
        self._source = user_line((__name__,))
        self._compiled, self._static = self._jitted(self._run, **donated), _static_places(function, **static)

    def __repr__(self) -> str:
        return f"<intent.fuse of {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result, modules = self._apply(self._compiled, args, kwargs)
        if modules:
            result, changes = result
            arguments.update(modules, changes)
        return arguments.shown(result, modules)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        return self._apply(self._compiled.lower, args, kwargs)[0]

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        result, modules = self._apply(self._compiled.eval_shape, args, kwargs)
        return arguments.shown(result[0] if modules else result, modules)

    def _apply(self, jitted: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Its result, and the nnx modules among the arguments. Inside a trace, what is no array stays untraced."""
        is_traced = arguments.is_array if is_tracing() else lambda _: True
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        static = self._static.union(k for k in range(len(args)) if k - len(args) in self._static)
        modules = arguments.modules_in([x for place, x in given.items() if place not in static])
        given |= {place: arguments.hidden(x, is_traced, modules) for place, x in given.items() if place not in static}
        args, kwargs = [given[k] for k in range(len(args))], {name: given[name] for name in kwargs}
        return jitted(*args, **kwargs, **({_STATE: arguments.split(modules)} if modules else {})), modules

    def _jitted(self, use: Callable[[Rewritten, Any, Any], Any], **donated: Any) -> Any:
        """`use` gets the function's steps, its jaxpr, which has captured the arguments, and its results' shapes."""

        @functools.wraps(self._function, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            state = kwargs.pop(_STATE, None)

            def call(modules: Sequence[Any] = ()) -> Any:
                named = {name: arguments.shown(x, modules) for name, x in kwargs.items()}
                result = self._function(*(arguments.shown(x, modules) for x in args), **named)
                return arguments.hidden(result, arguments.is_numeric, modules)

            whole = functools.partial(arguments.with_changes, call, state) if state else call
            jaxpr, shapes = jax.make_jaxpr(whole, return_shape=True)()
            with build.setting(source=self._source):  # for a library's function, in which the user has no line
                rewritten = Rewritten(prepared(jaxpr), Sites(self._name, self._options, self._prefer))
                rewritten.schedule()
                return use(rewritten, jaxpr, shapes)

        return jax.jit(traced, **self._jit, **donated)

    def _run(self, rewritten: Rewritten, jaxpr: Any, shapes: Any) -> Any:
        outputs = rewritten.run(()) if rewritten.regions else jaxpr_as_fun(jaxpr)()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What is fused for these arguments, which may be shapes. If data decide which blocks are skipped, and the
        function has no side effect, it is run to count them."""
        found: list[tuple[Rewritten, bool]] = []
        self._apply(self._jitted(lambda own, jaxpr, _: found.append((own, not jaxpr.effects))).trace, args, kwargs)
        ((rewritten, is_pure),) = found
        plans = [Plan(region.call.plan()) for region in rewritten.regions]
        has_values = not any(map(is_shape, jax.tree.leaves((args, kwargs))))
        if is_pure and has_values and (wanted := [k for k, plan in enumerate(plans) if _needs_data(plan)]):
            for position, arrays in self._inputs(wanted, args, kwargs).items():
                plans[position] = Plan(plans[position].program, arrays)
        return Explanation(rewritten, plans)

    def _inputs(self, wanted: Sequence[int], args: Any, kwargs: Any) -> dict[int, Sequence[Any]]:
        """What some regions are first called with."""
        found: dict[int, Sequence[Any]] = {}

        def run(rewritten: Rewritten, *_: Any) -> None:
            def observe(region: Region, arrays: Sequence[Any]) -> None:
                if (position := rewritten.regions.index(region)) in wanted:
                    jax.debug.callback(lambda *own: found.setdefault(position, own), *map(plain, arrays))

            rewritten.run((), observe=observe)

        self._apply(self._jitted(run), args, kwargs)
        jax.effects_barrier()
        return found


def _static_places(function: Callable[..., Any], static_argnums: Any, static_argnames: Any) -> set[int | str]:
    """The positions and the names under which a static argument may come."""
    given = ([own] if isinstance(own, int | str) else own or () for own in (static_argnums, static_argnames))
    places = set[int | str]().union(*given)
    with contextlib.suppress(TypeError, ValueError):
        places.update(*(own for own in enumerate(inspect.signature(function).parameters) if places.intersection(own)))
    return places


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
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    prefer: str = "speed",
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The same function, with a kernel wherever it makes a large value from small ones and reduces it again.

    Whatever cannot be taken stays with XLA. So does what the cost model expects to be slower, unless it saves 512 MiB
    or you `prefer="memory"`. `.explain(*arguments)` says what was done. The other arguments are those of `jax.jit`.
    """
    names = static_argnames if isinstance(static_argnames, str | None) else tuple(static_argnames)
    static: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": names}
    donated: dict[str, Any] = {"donate_argnums": donate_argnums, "donate_argnames": donate_argnames}
    if prefer not in ("speed", "memory"):
        raise IntentError(f"intent.fuse: 'prefer' must be 'speed' or 'memory', but got {prefer!r}")
    if function is None:
        return functools.partial(fuse, **static, **donated, prefer=prefer, options=options)
    if not callable(function):
        raise IntentError(f"intent.fuse takes a function, not {type(function).__name__}")
    checked = compiler_options("intent.fuse", {} if options is None else options)
    return Fused(function, static, checked, prefer, **donated)
