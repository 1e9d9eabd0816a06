"""`wrap`, and the object that it gives."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from intent.torch.calls import input_names, traced
from intent.torch.dispatch import call
from intent.torch.dynamo import compiled_call
from intent.torch.exchange import autocast_dtype, form_of
from intent.torch.programs import NamedInput
from intent.torch.trees import filled, outlined
from lowering.errors import IntentError
from lowering.jax_internals import Tracer

_DESCRIPTION = "__module__", "__name__", "__qualname__", "__doc__"


@torch.compiler.disable
def _eager_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tensors: list[Any] = []
    outline = outlined((args, kwargs), torch.Tensor | torch.fx.Proxy | Tracer, tensors)
    if tensors and all(isinstance(own, Tracer) for own in tensors):  # one wrapped function calls another
        return function(*args, **kwargs)
    inputs = tuple([NamedInput(name, form_of(name, own)) for name, own in zip(input_names(function, outline), tensors)])
    program, results = traced(function, outline, inputs, autocast_dtype(tensors[0]) if tensors else None)
    return filled(results, iter(call(program, tensors)))


class Wrapped:
    """It acts as a function does, but can be pickled under any name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function, _DESCRIPTION, ())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled_call(self.function, args, kwargs)
        return _eager_call(self.function, args, kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        """In a class it becomes a method. Dynamo would call a `__get__` for the attributes of instances too."""
        setattr(owner, name, self._torchdynamo_orig_callable)

    def __repr__(self) -> str:
        return f"intent.torch.wrap({self.function!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if possible: pickle would not find a function whose name a decorator has taken."""
        with contextlib.suppress(AttributeError, ImportError, KeyError, ValueError):
            name = vars(self)["__qualname__"]
            named = pkgutil.resolve_name(path := f"{self.__module__}:{name}")
            if named is self:
                return name
            if named is self.function:
                return _wrap_named, (path,)
        return wrap, (self.function,)

    @functools.cached_property
    def _torchdynamo_orig_callable(self) -> Callable[..., Any]:
        """What `torch.compile(self)` compiles. It counts its traces for each code object, and gives up after a few."""

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        wrapped.__code__ = wrapped.__code__.replace(co_name=getattr(self, "__name__", "wrapped"))
        return functools.update_wrapper(wrapped, self, _DESCRIPTION, ())

    @property
    def _torchdynamo_wrapper_id(self) -> int:
        return id(self)


# After a graph break, the whole call then runs eagerly. Dynamo would otherwise compile its parts one by one.
skip_code(Wrapped.__call__.__code__)


def _wrap_named(path: str) -> Wrapped:
    return Wrapped(pkgutil.resolve_name(path))


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel, or any JAX function of arrays, as a function of tensors that PyTorch can differentiate and compile.

    Tensors may be nested in tuples, lists, dictionaries, dataclasses and other pytrees. Every other argument is a
    constant of the program. The function is traced at each call, and compiled when it does something new.
    """
    if not callable(function):
        raise IntentError(f"intent.torch.wrap takes a kernel or a function, not {type(function).__name__}")
    return Wrapped(function)
