"""A call under `torch.compile`, whose guards cannot see what a JAX function reads.

So each call in a graph gets one more guard, which traces the function again. Whatever cannot be guarded in that way
breaks the graph, and runs eagerly.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo.comptime import comptime
from torch.autograd import forward_ad

from intent.runtime.keys import exactly
from intent.torch.assignments import reads_pending_assignment
from intent.torch.calls import input_names, traced
from intent.torch.dispatch import operator
from intent.torch.exchange import TensorSpec, autocast_dtype
from intent.torch.families import Family, Forms
from intent.torch.lengths import OpenForms, guessed_results
from intent.torch.programs import MOST_KEPT, NamedInput, Recording
from intent.torch.trees import Outline, filled, outlined
from intent.torch.variables import Uncompilable, answer, answering, guarded_value
from lowering.errors import IntentError


class _Callee(NamedTuple):
    """All that a call in a graph is, but for the forms of its tensors."""

    function: Callable[..., Any]
    outline: Outline
    requires_grad: tuple[bool, ...]
    autocast: torch.dtype | None
    has_tangents: bool


class _GraphCall:
    """One call in a graph, for fixed shapes."""

    def __init__(self, callee: _Callee, forms: Forms) -> None:
        self._callee, self._outline = callee, outlined(filled(callee.outline, iter(forms)), TensorSpec, [])
        self._inputs = tuple(map(NamedInput, input_names(callee.function, self._outline), forms))
        self._active = tuple(place for place, own in enumerate(callee.requires_grad) if own)
        self._dual = tuple(place for place, form in enumerate(forms) if form.dtype.is_floating_point)
        self._dual *= callee.has_tangents
        self.programs, self.results = self._traced()
        self.name = self.programs[0].name

    def _traced(self) -> tuple[list[Recording], Outline]:
        """The derivatives too, since a custom rule may change by itself."""
        callee = self._callee
        program, results = traced(callee.function, self._outline, self._inputs, callee.autocast, is_compiled=True)
        programs = [program]
        if program.moving and self._active:
            programs.append(program.backward(self._active, program.moving))
        if program.moving and self._dual:
            programs.append(program.vjp(self._dual, program.moving))
        return programs, results

    def gives(self, results: Outline) -> bool:
        return (results, exactly(results)) == (self.results, exactly(self.results))

    def is_current(self) -> bool:
        programs, results = self._traced()
        return all(map(Recording.computes_as, programs, self.programs)) and self.gives(results)


class _OpenCall:
    """One call in a graph that leaves lengths open. It has a call for each of the shapes that it has met lately."""

    def __init__(self, callee: _Callee, inputs: OpenForms) -> None:
        self._at = functools.lru_cache(MOST_KEPT)(functools.partial(_GraphCall, callee))
        self._first = self._at(inputs.at(inputs.now))
        underived = callee._replace(requires_grad=(), has_tangents=False)
        self._forms = guessed_results(inputs, lambda forms: _GraphCall(underived, forms).programs[0].results)
        self._family = Family([own.name for own in self._first.programs[0].inputs], self._member, self._forms)
        self.name, self.results = self._family.name, self._first.results

    def _fits(self, forms: Forms) -> bool:
        call = self._at(forms)
        return call.programs[0].results == self._forms(forms) and call.gives(self.results)

    def _member(self, forms: Forms) -> Recording:
        if not self._fits(forms):  # an exported graph has no guards
            shapes = ", ".join(map(str, forms))
            raise IntentError(
                f"for {shapes}, a wrapped function gives other results than its graph expects: trace it again"
            )
        return self._at(forms).programs[0]

    def accepts(self, forms: Forms) -> bool:
        try:
            return self._fits(forms) and self._at(forms).is_current()
        except Exception:  # the eager call will raise it again, as it is
            return False


_SITES: list[_GraphCall | _OpenCall] = []


def _attribute(name: str) -> Any:
    question, _, number = name.rpartition("_")
    if question not in ("is_current", "results"):
        raise AttributeError(name)
    site: Any = _SITES[int(number)]
    return site.is_current() if question == "is_current" else site.results


# A guard reads a module's attribute anew before each run, where it would only trace a property's code once.
_guarded = types.ModuleType("guarded")
_guarded.__getattr__ = _attribute  # type: ignore[method-assign]


@answering
def _add_site(call: Any, translator: Any) -> tuple[int, str, bool]:
    """Its number, the name of its program, and whether its shapes are fixed."""
    *fixed, tensors = call.items
    try:
        function, outline, requires_grad, autocast = (guarded_value(own, translator) for own in fixed)
    except RecursionError:
        raise Uncompilable("a wrapped function is given a function that refers to itself") from None
    if reads_pending_assignment(translator, [function, outline]):
        raise Uncompilable("a wrapped function may read something that the compiled code has just assigned to")
    callee = _Callee(function, outline, requires_grad, autocast, forward_ad._current_level >= 0)
    inputs = OpenForms([own.as_proxy().node.meta["example_value"] for own in tensors.items], translator)
    try:
        site = _OpenCall(callee, inputs) if inputs.places else _GraphCall(callee, inputs.at({}))
    except Exception as error:  # the eager call will raise it again, as it is
        raise Uncompilable(f"a wrapped function raised {type(error).__name__}: {error}") from error
    if not (site.accepts(inputs.at(inputs.now)) if isinstance(site, _OpenCall) else site.is_current()):
        raise Uncompilable("a wrapped function does something else each time that it is traced")
    if isinstance(site, _OpenCall):
        inputs.guard(site.accepts)
    _SITES.append(site)
    return len(_SITES) - 1, site.name, not inputs.places


def compiled_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tensors: list[torch.Tensor] = []
    outline = outlined((args, kwargs), torch.Tensor, tensors, is_compiled=True)
    requires_grad = tuple([own.requires_grad and torch.is_grad_enabled() for own in tensors])
    autocast = autocast_dtype(tensors[0]) if tensors else None
    subject = function, outline, requires_grad, autocast, tuple(tensors)  # noqa: F841  # `_add_site` reads it
    comptime(_add_site)
    number, name, is_fixed = answer()
    assert not is_fixed or getattr(_guarded, f"is_current_{number}")
    return filled(getattr(_guarded, f"results_{number}"), iter(operator(name, tensors)))
