"""`intent.fuse`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from types import MethodType
from typing import Any

import jax
import numpy as np

from intent.fusing import arguments
from intent.fusing.comparison import Comparison, compared
from intent.fusing.explanation import Explanation, numbers_of
from intent.fusing.regions import Region, passed_as, plain
from intent.fusing.rewritten import Rewritten, prepared
from intent.fusing.weighing import IS_DIFFERENTIATED, Sites
from intent.importing.graph import traced_constants
from intent.kernels import compiler_options
from intent.plans import Plan
from intent.runtime.signature import is_shape
from intent.tracing.scopes import user_line
from lowering import build
from lowering.errors import IntentError
from lowering.jax_internals import Tracer, has_tangent, is_tracing, jaxpr_as_fun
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
        self._static = _static_places(function, **static)
        bound = arguments.in_order(arguments.bound_in(function))
        self._modules, self._is_equinox = arguments.modules_in(bound), arguments.has_equinox_module(bound)
        """Of nnx, that the function is or holds. They come first among those of a call."""
        self._compiled = {
            is_traced: self._jitted(self._traced(functools.partial(self._run, is_traced), is_traced), **donated)
            for is_traced in (False, True)
        }
        """Outside a trace, nobody can differentiate it."""

    def __repr__(self) -> str:
        return f"<intent.fuse of {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._called(self._compiled[is_tracing()], self._static, args, kwargs)

    def _called(self, jitted: Any, static: Set[int | str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs, modules = self._hidden(args, kwargs, static)
        token = IS_DIFFERENTIATED.set(is_tracing() and any(map(has_tangent, jax.tree.leaves((args, kwargs)))))
        try:
            result = jitted(*args, **kwargs)
        finally:
            IS_DIFFERENTIATED.reset(token)
        if modules:
            result, changes = result
            arguments.update(modules, changes)
        return arguments.shown(result, modules)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        args, kwargs, modules = self._hidden(args, kwargs)
        lowered = self._compiled[is_tracing()].lower(*args, **kwargs)
        is_plain = not modules and not arguments.hides_anything((lowered.args_info, lowered.out_info))
        return lowered if is_plain else _Lowered(lowered, self._called)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        args, kwargs, modules = self._hidden(args, kwargs)
        result = self._jitted(self._traced(_as_written, is_tracing())).eval_shape(*args, **kwargs)
        return arguments.shown(result[0] if modules else result, modules)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What is fused for these arguments, which may be shapes, and what is left. Nothing runs."""
        args, kwargs, _ = self._hidden(args, kwargs)
        found: list[Explanation] = []
        has_values = not any(is_shape(x) or isinstance(x, Tracer) for x in jax.tree.leaves((args, kwargs)))
        inputs = functools.cache(lambda: self._inputs(args, kwargs))

        def analyse(jaxpr: Any, _: Any) -> None:
            rewritten, plans = self._rewritten(jaxpr, True), []
            for k, region in enumerate(rewritten.regions):
                program = region.call.plan()
                can_run = has_values and not jaxpr.effects and "float8" not in program.settings
                types = map(passed_as, region.operands)
                later = [_Later(inputs, k, place, x.shape, x.dtype) for place, x in enumerate(types)]
                plans.append(Plan(program, later if can_run else numbers_of(region)))
            found.append(Explanation(rewritten, plans, self._source))

        self._jitted(self._traced(analyse)).trace(*args, **kwargs)
        return found[0]

    def compare(self, /, *args: Any, **kwargs: Any) -> Comparison:
        """Runs it beside the plain function under `jax.jit`, with gradients where there are any, and measures both."""
        args, kwargs, _ = self._hidden(args, kwargs)
        if is_tracing() or any(map(is_shape, jax.tree.leaves((args, kwargs)))):
            raise IntentError(f"{self._name}: compare runs the function, so it needs arrays, outside any trace")
        functions = self._traced(_as_written), self._traced(functools.partial(self._run, True))
        return compared(functions, self._jitted, args, kwargs)

    def _hidden(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], static: Set[int | str] | None = None
    ) -> tuple[Any, Any, list[Any]]:
        """The arguments as `jax.jit` can take them, and the nnx modules among them."""
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        static = self._static if static is None else static
        static = {*static, *(k for k in range(len(args)) if k - len(args) in static)}
        moving = {place: x for place, x in given.items() if place not in static}
        is_traced = arguments.is_data if is_tracing() else self._traced_at_the_top([*moving.values()])
        moving = {place: arguments.in_order(x) for place, x in moving.items()} if is_tracing() else moving
        modules = [*self._modules, *arguments.modules_in([*moving.values()])]
        given |= {place: arguments.hidden(x, is_traced, modules) for place, x in moving.items()}
        state = {_STATE: arguments.split(modules)} if modules else {}
        return [given[k] for k in range(len(args))], {name: given[name] for name in kwargs} | state, modules

    def _traced_at_the_top(self, tree: Any) -> Callable[[Any], bool]:
        return arguments.is_array if self._is_equinox or arguments.has_equinox_module(tree) else arguments.is_numeric

    def _jitted(self, function: Callable[..., Any], **donated: Any) -> Any:
        return jax.jit(functools.wraps(self._function, updated=())(function), **self._jit, **donated)

    def _traced(self, use: Callable[[Any, Any], Any], is_inside: bool = False) -> Callable[..., Any]:
        """`use` gets the function's jaxpr, which has captured the arguments, and the shapes of its results.

        If the call `is_inside` another trace, its results are passed on as its arguments are.
        """

        def traced(*args: Any, **kwargs: Any) -> Any:
            state = kwargs.pop(_STATE, None)

            def call(modules: Sequence[Any] = ()) -> Any:
                named = {name: arguments.shown(x, modules) for name, x in kwargs.items()}
                copies = dict(zip(map(id, self._modules), modules))
                function = arguments.bound_to(self._function, copies) if copies else self._function
                result = function(*(arguments.shown(x, modules) for x in args), **named)
                if is_inside:
                    return arguments.hidden(arguments.in_order(result), arguments.is_data, modules)
                return arguments.hidden(result, self._traced_at_the_top(result), modules)

            whole = functools.partial(arguments.with_changes, call, state) if state else call
            jaxpr, shapes = jax.make_jaxpr(whole, return_shape=True)()
            with build.setting(source=self._source):  # for a library's function, in which the user has no line
                return use(jaxpr, shapes)

        return traced

    def _rewritten(self, jaxpr: Any, has_gradient: bool) -> Rewritten:
        graph = prepared(jaxpr)
        rewritten = Rewritten(graph, Sites(self._name, graph, self._options, self._prefer, has_gradient))
        rewritten.schedule()
        return rewritten

    def _run(self, has_gradient: bool, jaxpr: Any, shapes: Any) -> Any:
        if not (rewritten := self._rewritten(jaxpr, has_gradient)).regions:
            return _as_written(jaxpr, shapes)
        return jax.tree.unflatten(jax.tree.structure(shapes), rewritten.run(traced_constants(jaxpr)))

    def _inputs(self, args: Any, kwargs: Any) -> dict[int, Sequence[Any]]:
        """What each region is first called with."""
        found: dict[int, Sequence[Any]] = {}

        def record(position: int, *arrays: Any) -> None:
            found.setdefault(position, arrays)

        def run(jaxpr: Any, _: Any) -> None:
            rewritten = self._rewritten(jaxpr, True)

            def observe(region: Region, arrays: Sequence[Any]) -> None:
                position = rewritten.regions.index(region)
                jax.debug.callback(functools.partial(record, position), *map(plain, arrays))

            rewritten.run(traced_constants(jaxpr), observe=observe)

        self._jitted(self._traced(run))(*args, **kwargs)
        jax.effects_barrier()
        return found


@dataclass(frozen=True)
class _Stage:
    """One of JAX's, for a function that takes or gives what `jax.jit` cannot."""

    _stage: Any
    _called: Callable[..., Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)


class _Lowered(_Stage):
    def compile(self, *args: Any, **kwargs: Any) -> _Compiled:
        return _Compiled(self._stage.compile(*args, **kwargs), self._called)


class _Compiled(_Stage):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Without the static arguments."""
        return self._called(self._stage, frozenset(), args, kwargs)


@dataclass(frozen=True)
class _Later:
    """An input of a region, for which the function is run only if a plan's blocks depend on it and are asked for."""

    inputs: Callable[[], Mapping[int, Sequence[Any]]]
    region: int
    position: int
    shape: tuple[int, ...]
    dtype: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.region not in self.inputs():
            raise IntentError("which blocks run depends on the data, and these arguments never reach the region")
        return np.asarray(self.inputs()[self.region][self.position], dtype)

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


def _as_written(jaxpr: Any, shapes: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)())


def _static_places(function: Callable[..., Any], static_argnums: Any, static_argnames: Any) -> set[int | str]:
    """The positions and the names under which a static argument may come."""
    given = ([own] if isinstance(own, int | str) else own or () for own in (static_argnums, static_argnames))
    places = set[int | str]().union(*given)
    with contextlib.suppress(TypeError, ValueError):
        places.update(*(own for own in enumerate(inspect.signature(function).parameters) if places.intersection(own)))
    return places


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
    or you `prefer="memory"`. `.explain(*arguments)` says what was done, and `.compare(*arguments)` measures it. The
    other arguments are those of `jax.jit`.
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
