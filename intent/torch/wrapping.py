"""`wrap`: from a call's arguments to the program for them, and from its flat results to the function's own."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from intent.kernels import Kernel
from intent.runtime.keys import Traces, exactly
from intent.torch.autograd import COMPILED, run_compiled, run_eagerly
from intent.torch.exchange import Form, form_of
from intent.torch.programs import Program
from intent.tracing.tensor import has_x64
from intent.tracing.tracebacks import user_frames
from lowering.errors import IntentError


class _Slot:
    """The class itself stands where a tensor was, in the *outline* of some arguments or results."""


class _CompiledResults:
    """Has each program's outline of results as an attribute. `torch.compile` would miss a dictionary's new keys."""


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Over tuples, lists and dictionaries, in code that `torch.compile` can trace."""
    if isinstance(tree, dict):
        return {key: _mapped(function, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        branches = [_mapped(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return function(tree)


def _outlined(tree: Any, kind: Any) -> tuple[Any, list[Any]]:
    """The outline, and the leaves of that kind which were taken out of it."""
    taken = []

    def leaf(value: Any) -> Any:
        if not isinstance(value, kind):
            return value
        taken.append(value)
        return _Slot

    return _mapped(leaf, tree), taken


def _filled(outline: Any, values: Sequence[Any]) -> Any:
    supply = iter(values)
    return _mapped(lambda leaf: next(supply) if leaf is _Slot else leaf, outline)


def _named_leaves(name: str, tree: Any) -> list[tuple[str, Any]]:
    if not isinstance(tree, dict | tuple | list):
        return [(name, tree)]
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [pair for key, branch in branches for pair in _named_leaves(f"{name}[{key!r}]", branch)]


def _key(tree: Any) -> Hashable:
    """Equal for the outlines that trace alike."""
    if tree is _Slot:
        return tree
    if isinstance(tree, dict):
        return dict, *[(key, _key(branch)) for key, branch in tree.items()]
    if isinstance(tree, tuple | list):
        return type(tree), *map(_key, tree)
    return tree, exactly(tree)


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    if isinstance(function, Kernel):
        return [parameter.name for parameter in function._signature.passed]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin may state no signature
        return []
    return [own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]


class _Programs:
    """One function's programs, each with the outline of its results."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.traces = Traces(self.name)

    def _leaves(self, outline: Any) -> list[tuple[str, Any]]:
        (args, kwargs), names = outline, dict(enumerate(_parameter_names(self.function)))
        named = [(names.get(place, f"args[{place}]"), arg) for place, arg in enumerate(args)] + list(kwargs.items())
        return [(f"'{path}'", leaf) for name, tree in named for path, leaf in _named_leaves(name, tree)]

    def _made(self, outline: Any, forms: Sequence[Form]) -> tuple[Program, Any]:
        results: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = _filled(outline, arrays)
            own, found = _outlined(self.function(*args, **kwargs), jax.Array | np.ndarray | np.generic)
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(own)):
                raise IntentError(f"{self.name} must return its arrays bare, or in tuples, lists and dictionaries")
            results.append(own)
            return list(map(jnp.asarray, found))

        names = [name for name, leaf in self._leaves(outline) if leaf is _Slot]
        for name, form in zip(names, forms):
            if not form.is_dense:
                raise IntentError(f"{name} is a sparse tensor: pass its indices and values, or call .to_dense()")
        with user_frames:
            return Program(flat, dict(zip(names, forms))), results[0]

    def find(self, outline: Any, forms: tuple[Form, ...]) -> tuple[Program, Any]:
        key = _key(outline), forms, has_x64()
        try:
            found = self.traces.known.get(key)
        except TypeError:
            name, leaf = next((name, leaf) for name, leaf in self._leaves(outline) if not isinstance(leaf, Hashable))
            raise IntentError(f"{name} must be a tensor or a hashable value, but got {type(leaf).__name__}") from None
        if found is None:
            found = self.traces.known[key] = self._made(outline, forms)
        return found


def _pinned(value: Any) -> Any:
    """Makes `torch.compile` trace again when the value changes, as JAX must."""
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return guard_scalar(value)
    if callable(value):
        id(value)  # without this, it compares functions by their code alone
    return value


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel, or any JAX function of arrays, as a function of tensors that has autograd and can be compiled.

    Tensors may be nested in tuples, lists and dictionaries. Every other argument is a static value.
    """
    if not callable(function):
        raise IntentError(f"intent.torch.wrap takes a kernel or a function, not {type(function).__name__}")
    programs = _Programs(function)

    @torch.compiler.assume_constant_result
    def registered(_: int, outline: Any, forms: tuple[Any, ...]) -> str:
        program, results = programs.find(outline, tuple(Form(*form) for form in forms))
        # PyTorch keeps compiled graphs on disk, so a name must never stand for other shapes in another process.
        shapes = repr((program.forward_types, program.backward_types, program.active, program.count))
        name = f"{programs.name}_{len(COMPILED)}_{hashlib.sha256(shapes.encode()).hexdigest()[:16]}"
        COMPILED[name] = program
        setattr(_CompiledResults, name, results)
        return name

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        outline, tensors = _outlined((args, kwargs), torch.Tensor)
        if torch.compiler.is_compiling():
            forms = tuple((tuple(map(guard_scalar, own.shape)), *form_of(own)[1:]) for own in tensors)
            name = registered(id(registered), _mapped(_pinned, outline), forms)
            return _filled(getattr(_CompiledResults, name), run_compiled(name, tensors))
        program, results = programs.find(outline, tuple(map(form_of, tensors)))
        return _filled(results, run_eagerly(program, tensors))

    # `torch.compile` counts its traces for each code object, and gives up after a few.
    wrapped.__code__ = wrapped.__code__.replace(co_name=programs.name)
    return functools.update_wrapper(wrapped, function, ("__name__", "__qualname__", "__doc__"), ())
