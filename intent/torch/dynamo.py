"""A call under `torch.compile`, whose guards cannot see what a JAX function reads.

So each call in a graph gets one more guard, which traces the function again. Whatever cannot be guarded in that way
breaks the graph, and runs eagerly.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch.autograd import forward_ad

from intent.runtime.keys import exactly
from intent.torch.assignments import reads_pending_assignment
from intent.torch.calls import input_names, traced
from intent.torch.dispatch import operator
from intent.torch.exchange import TensorSpec
from intent.torch.programs import NamedInput, Recording
from intent.torch.trees import Outline, filled, outlined
from intent.torch.variables import Uncompilable, answer, answering, guarded_value


class _GraphCall:
    """One call in a graph."""

    def __init__(self, function: Callable[..., Any], outline: Outline, tensors: Sequence[Any]) -> None:
        forms = [TensorSpec(shape, dtype) for shape, dtype, _ in tensors]
        self._function, self._outline = function, outlined(filled(outline, iter(forms)), TensorSpec, [])
        self._inputs = tuple(map(NamedInput, input_names(function, self._outline), forms))
        self._active = tuple(place for place, (*_, requires_grad) in enumerate(tensors) if requires_grad)
        self._dual = tuple(place for place, form in enumerate(forms) if form.dtype.is_floating_point)
        self._dual *= forward_ad._current_level >= 0
        self.programs, self.results = self._traced()

    def _traced(self) -> tuple[list[Recording], Outline]:
        """The derivatives too, since a custom rule may change by itself."""
        program, results = traced(self._function, self._outline, self._inputs, is_compiled=True)
        programs = [program]
        if program.moving and self._active:
            programs.append(program.backward(self._active, program.moving))
        if program.moving and self._dual:
            programs.append(program.vjp(self._dual, program.moving))
        return programs, results

    def is_current(self) -> bool:
        programs, results = self._traced()
        is_alike = all(map(Recording.computes_as, programs, self.programs))
        return is_alike and (results, exactly(results)) == (self.results, exactly(self.results))


_SITES: list[_GraphCall] = []


def _attribute(name: str) -> Any:
    question, _, number = name.rpartition("_")
    if question not in ("is_current", "results"):
        raise AttributeError(name)
    site = _SITES[int(number)]
    return site.is_current() if question == "is_current" else site.results


# A guard reads a module's attribute anew before each run, where it would only trace a property's code once.
_guarded = types.ModuleType("guarded")
_guarded.__getattr__ = _attribute  # type: ignore[method-assign]


@answering
def _add_site(call: Any, translator: Any) -> tuple[int, str]:
    """Its number, and the name of its program."""
    try:
        function, outline, tensors = guarded_value(call, translator)
    except RecursionError:
        raise Uncompilable("a wrapped function is given a function that refers to itself") from None
    if reads_pending_assignment(translator, [function, outline]):
        raise Uncompilable("a wrapped function may read something that the compiled code has just assigned to")
    try:
        site = _GraphCall(function, outline, tensors)
    except Exception as error:  # the eager call will raise it again, as it is
        raise Uncompilable(f"a wrapped function raised {type(error).__name__}: {error}") from error
    if not site.is_current():
        raise Uncompilable("a wrapped function does something else each time that it is traced")
    _SITES.append(site)
    return len(_SITES) - 1, site.programs[0].name


def compiled_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tensors: list[torch.Tensor] = []
    outline = outlined((args, kwargs), torch.Tensor, tensors, is_compiled=True)
    forms = tuple([(tuple(own.shape), own.dtype, own.requires_grad and torch.is_grad_enabled()) for own in tensors])
    subject = function, outline, forms  # noqa: F841  # `_add_site` reads it
    comptime(_add_site)
    number, name = answer()
    assert getattr(_guarded, f"is_current_{number}")
    return filled(getattr(_guarded, f"results_{number}"), iter(operator(name, tensors)))
