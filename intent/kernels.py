"""`@intent.kernel`: the object that users call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from intent.language.annotations import ConstexprSpec
from intent.plans import Plan
from intent.runtime import dynamic
from intent.runtime.call import Call
from intent.runtime.keys import Traces, matmul_precision, precision_for
from intent.runtime.records import is_ever_tuned, tuned
from intent.runtime.sharding import ShardedCall, is_assignment, sharded
from intent.runtime.signature import Binding, Signature, nearest, parameters_of
from intent.runtime.trace import trace_kernel
from intent.tracing.scopes import fail, is_tracing
from intent.tracing.tracebacks import user_frames
from lowering.backends.dispatch import BACKENDS
from lowering.buckets import bucket
from lowering.errors import IntentError
from lowering.ir.fingerprint import fingerprint
from lowering.ir.nodes import Program
from lowering.limits import deep_recursion
from lowering.options import PRECISIONS, Options


def _is_size(value: Any, least: int) -> bool:
    return type(value) is int and least <= value < 1 << 62


def _is_schedule(value: Any) -> bool:
    entries = value.items() if isinstance(value, Mapping) else [(None, None)]
    return value is None or all(isinstance(name, str) and type(way) in (int, str) for name, way in entries)


_OPTIONS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "backend": (lambda value: value is None or value in BACKENDS, "one of " + ", ".join(BACKENDS)),
    "tile": (lambda value: value is None or _is_size(value, 1), "a positive integer"),
    "chunk": (lambda value: value is None or _is_size(value, 1), "a positive integer"),
    "interpret": (lambda value: isinstance(value, bool), "True or False"),
    "precision": (lambda value: value is None or value in PRECISIONS, "'default', 'high' or 'highest'"),
    "emitter": (lambda value: value in (None, "mosaic", "triton"), "'mosaic' or 'triton'"),
    "target": (lambda value: value is None or isinstance(value, str), "the name of a platform or a device"),
    "schedule": (_is_schedule, "a mapping from the names of sites to their ways, as `plan.schedule` is"),
    "dims": (
        lambda value: isinstance(value, Mapping) and all(_is_size(size, 0) for size in value.values()),
        "a mapping from shape symbols to lengths",
    ),
    "dynamic": (
        lambda value: isinstance(value, tuple | list) and all(isinstance(symbol, str) for symbol in value),
        'a tuple of shape symbols, such as ("N",)',
    ),
    "mesh": (lambda value: value is None or isinstance(value, jax.sharding.Mesh), "a jax.sharding.Mesh"),
    "shard": (is_assignment, "a mapping from shape symbols to axes of the mesh"),
}


def _check_options(error: Callable[[str], IntentError], settings: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in settings.items():
        if name not in known:
            raise error(f"there is no option '{name}'; {nearest(name, known)}")
        accepts, expected = _OPTIONS[name]
        if not accepts(value):
            raise error(f"the option {name} must be {expected}, but got {value!r}")


def compiler_options(owner: str, settings: Any) -> Options:
    """A user's options for programs that have no shape symbols, and of which there may be several."""
    if not isinstance(settings, Mapping):
        raise IntentError(f"{owner}: 'options' must be a dict, but got {type(settings).__name__}")
    known = [field.name for field in dataclasses.fields(Options) if field.name in _OPTIONS]
    _check_options(lambda message: IntentError(f"{owner}: {message}"), settings, known)
    return Options(**{**settings, "schedule": tuple((settings.get("schedule") or {}).items())})


class Kernel:
    """A traced function. Pass every parameter but the `Out`s; the writable ones come back."""

    def __init__(self, function: Callable[..., Any], settings: Mapping[str, Any] | None = None) -> None:
        functools.update_wrapper(self, function)
        del self.__dict__["__wrapped__"]  # the function's signature is not the call's
        self._function, self._settings = function, dict(settings or {})
        self._signature = Signature(function.__name__, parameters_of(function))
        known = {field.name for field in dataclasses.fields(Options)} - {"schedule"}
        self._options = Options(**{name: value for name, value in self._settings.items() if name in known})
        if (schedule := self._settings.get("schedule")) is not None:
            self._options = self._options.scheduled(schedule)
        self._calls = Traces(function.__name__)
        self._buckets = Traces(function.__name__)
        """The calls with dynamic lengths: by their arguments' buckets, and by what their programs compute."""
        self._variants: dict[Any, Kernel] = {}

    def __repr__(self) -> str:
        return f"<intent kernel {self._signature.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a function by its name. Where the kernel has taken that name, the way leads through it."""
        function = self._function
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(function.__qualname__)(sys.modules[function.__module__])._function is function:
                function.__qualname__ += "._function"
        return type(self), (function, self._settings)

    def options(self, **settings: Any) -> Kernel:
        """The same kernel, compiled another way. `docs/api.md` lists the options."""
        _check_options(self._signature.error, settings, _OPTIONS)
        symbols = self._signature.symbols
        for symbol in (*settings.get("dims", ()), *settings.get("dynamic", ()), *(settings.get("shard") or ())):
            if symbol not in symbols:
                raise self._signature.error(f"there is no shape symbol '{symbol}'; {nearest(str(symbol), symbols)}")
        settings = {name: dict(value) if isinstance(value, Mapping) else value for name, value in settings.items()}
        settings |= {name: tuple(value) for name, value in settings.items() if isinstance(value, list)}
        key = tuple(
            (name, tuple(value.items()) if isinstance(value, dict) else value) for name, value in settings.items()
        )
        if key not in self._variants:
            self._variants[key] = type(self)(self._function, {**self._settings, **settings})
        return self._variants[key]

    def _bind(self, values: Sequence[Any]) -> Binding:
        return self._signature.bind(values, self._settings.get("dims", {}))

    def _trace(self, values: Sequence[Any]) -> Program:
        """With only those lengths dynamic that the option names."""
        binding = self._bind(values)
        return self._program(self._signature.bucketed(binding, self._asked(binding)))

    def _asked(self, binding: Binding) -> dict[str, str]:
        symbols = self._settings.get("dynamic", ()) if self._is_on_one_device else ()
        return dynamic.asked(symbols, binding.sizes, self._settings.get("dims", ()))

    def _program(self, binding: Binding) -> Program:
        with deep_recursion():
            return trace_kernel(self._function, self._signature, binding)

    def _new_call(self, binding: Binding) -> Call | ShardedCall:
        symbols = self._asked(binding)
        return self._for_bucket(binding, symbols) if symbols else self._call(self._program(binding))

    @property
    def _is_on_one_device(self) -> bool:
        return self._settings.get("mesh") is None and self._settings.get("shard") is None

    def _for_bucket(self, binding: Binding, symbols: Mapping[str, str]) -> Call | ShardedCall:
        """Constants that differ with the lengths, as a mask does that reads arrays, may still trace alike."""
        bucketed, known = self._signature.bucketed(binding, symbols), self._buckets.known
        key = bucketed.key, matmul_precision()
        if (call := known.get(key)) is None:
            program = self._program(bucketed)
            meaning = fingerprint(program), matmul_precision()
            call = known[key] = known[meaning] = known.get(meaning) or self._call(program)
        sizes = {**binding.sizes, **{leader: binding.sizes[own] for own, leader in symbols.items()}}
        if self._may_overrun(call.program, sizes):
            self._program(binding)  # for its error, if there is one
        return call

    def _may_overrun(self, program: Program, sizes: Mapping[str, Any]) -> bool:
        """The trace of a bucket refuses only what passes the bucket's end."""
        return dynamic.has_extent_past(program, sizes) or dynamic.has_index_past(program, sizes)

    def _call(self, program: Program) -> Call | ShardedCall:
        precision = self._options.precision or precision_for(matmul_precision())

        def compiled(part: Program) -> Call:
            return Call(part, dataclasses.replace(tuned(part, self._options), precision=precision), part)

        if self._is_on_one_device:
            return compiled(program)
        return sharded(program, self._signature, self._settings.get("mesh"), self._settings.get("shard"), compiled)

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Call | ShardedCall, list[Any]]:
        """The program for these arguments, and its inputs."""
        signature = self._signature
        if is_tracing():
            fail(f"a kernel cannot call the kernel {signature.name}: share code through an @intent.fn helper")
        values = signature.arrange(args, kwargs)
        key = signature.key(values), matmul_precision()
        if (call := self._calls.known.get(key)) is None:
            call = self._calls.known[key] = self._new_call(self._bind(values))
        arrays = [x for p, x in zip(signature.passed, values) if not isinstance(p.spec, ConstexprSpec)]
        return call, arrays

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with user_frames:
            call, arrays = self._prepare(args, kwargs)
            for buffer, array in zip(call.program.inputs, arrays):
                if isinstance(array, jax.ShapeDtypeStruct):
                    raise self._signature.error(f"'{buffer.name}' is only a shape: pass an array, or use .lower()")
            outputs = call(*arrays)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for a call with these arguments. Any array or scalar may be a `jax.ShapeDtypeStruct`."""
        with user_frames:
            call, arrays = self._prepare(args, kwargs)
            return Plan(call.plan(), arrays, self._signature, call if isinstance(call, Call) else None)


class Layer(Kernel):
    """A kernel whose setting `lengths` names the symbols that are dynamic unless something speaks against it.

    Symbols that begin with `OPERAND` are a caller's arrays', which often run along the same axes.
    """

    OPERAND = "operand"

    def _may_overrun(self, program: Program, sizes: Mapping[str, Any]) -> bool:
        """A layer checks its own arrays. But a caller's function may read an operand along a longer axis."""
        lengths = {sizes.get(symbol, 0) for symbol in self._signature.symbols}
        operands = {sizes[symbol] for symbol in self._followers} & {sizes[symbol] for symbol in program.buckets}
        is_shorter = any(own < length <= bucket(own) for own in operands for length in lengths)
        return is_shorter or dynamic.has_index_past(program, sizes)

    @property
    def _followers(self) -> list[str]:
        return [symbol for symbol in self._signature.symbols if symbol.startswith(self.OPERAND)]

    def _asked(self, binding: Binding) -> dict[str, str]:
        named = super()._asked(binding)
        return dynamic.following(named, self._followers, binding.sizes) | named

    def _new_call(self, binding: Binding) -> Call | ShardedCall:
        symbols = dynamic.unasked(self._settings["lengths"], self._followers, binding.sizes)
        exact = functools.cache(functools.partial(super()._new_call, binding))
        is_free = self._is_on_one_device and dynamic.is_free(self._options)
        if not symbols or "dynamic" in self._settings or not is_free:
            return exact()
        if is_ever_tuned(self._signature.name) and tuned(self._program(binding), self._options).record:
            return exact()
        try:
            call = self._for_bucket(binding, symbols)
        except Exception:  # a caller's function needs a length as a number, or the fault recurs with the true shapes
            return exact()
        # The names in a schedule hold lengths, so it is either a bucket's or one length's.
        is_exact = self._options.is_strict and not _has_plan(call) and _has_plan(exact())
        return exact() if is_exact else call


def _has_plan(call: Call | ShardedCall) -> bool:
    try:
        call.plan()
    except IntentError:
        return False
    return True


def kernel(function: Callable[..., Any]) -> Kernel:
    """Marks an entry point. Every parameter needs an annotation from `intent.language`."""
    if not inspect.isfunction(function):
        raise IntentError(f"@intent.kernel goes on a function, not on {type(function).__name__}")
    return Kernel(function)
