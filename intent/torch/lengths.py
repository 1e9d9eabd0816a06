"""The lengths that `torch.compile` leaves open, and how those of a function's results follow from them.

JAX traces for fixed shapes only. So the rule is a guess, made from a few traces, and a guard tests it at every call.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource

from intent.torch.exchange import TensorSpec
from intent.torch.families import Forms
from intent.torch.variables import Uncompilable

Place = tuple[int, int]
"""An input, and one of its axes."""


class OpenForms:
    """Those of the tensors in a graph. Each length is a number, or an expression in Dynamo's symbols."""

    def __init__(self, fakes: Sequence[torch.Tensor], translator: Any) -> None:
        self._dtypes, shapes = [fake.dtype for fake in fakes], translator.output.shape_env
        self._shapes = [[x.node.expr if isinstance(x, torch.SymInt) else x for x in fake.shape] for fake in fakes]
        places = [(k, axis, own) for k, shape in enumerate(self._shapes) for axis, own in enumerate(shape)]
        self.places: dict[Any, Place] = {}
        """For each symbol, the simplest length that depends on it."""
        for k, axis, length in sorted(places, key=lambda place: len(getattr(place[2], "free_symbols", ()))):
            for symbol in sorted(getattr(length, "free_symbols", ()), key=str):
                self.places.setdefault(symbol, (k, axis))
        if not self.places.keys() <= shapes.backed_var_to_val.keys():
            raise Uncompilable("a wrapped function is given a tensor whose shape depends on data")
        self.now = {symbol: int(shapes.backed_var_to_val[symbol]) for symbol in self.places}
        self._sources = {symbol: shapes.var_to_sources[symbol][0] for symbol in self.places}
        self._globals = translator.output.root_tx.f_globals

    def at(self, values: Mapping[Any, int]) -> Forms:
        shapes = [[x if isinstance(x, int) else int(x.xreplace(values)) for x in shape] for shape in self._shapes]
        return tuple([TensorSpec(tuple(shape), dtype) for shape, dtype in zip(shapes, self._dtypes)])

    def guard(self, accepts: Callable[[Forms], bool]) -> None:
        """The graph will run only for forms that are accepted."""

        def test(variables: Mapping[str, Any]) -> bool:
            scope = {"G": self._globals, "L": variables}
            return accepts(self.at({x: source.get_value(scope, {}, {}) for x, source in self._sources.items()}))

        def wrapped_function(builder: Any, guard: Any) -> None:
            reason = "a wrapped function does what it did, and its results have the expected shapes"
            builder.guard_manager.root.add_epilogue_lambda_guard(test, [reason], guard.user_stack)

        install_guard(GlobalStateSource().make_guard(wrapped_function))


class _Length(NamedTuple):
    """One of a result."""

    known: int
    slopes: dict[Place, Fraction]
    is_product: bool

    def at(self, forms: Forms, known: Forms) -> Any:
        now, before = ([own[k].shape[axis] for k, axis in self.slopes] for own in (forms, known))
        if self.is_product:
            factor = Fraction(self.known, math.prod(before))
            return math.prod(now) * factor.numerator // factor.denominator
        terms = zip(self.slopes.values(), now, before)
        return self.known + sum((new - old) * slope.numerator // slope.denominator for slope, new, old in terms)


def guessed_results(
    inputs: OpenForms, results: Callable[[Forms], Sequence[TensorSpec]]
) -> Callable[[Forms], list[TensorSpec]]:
    """Doubles each symbol in turn. A length of a result is taken for a product of those that move it, or else a sum."""
    known = inputs.at(inputs.now)
    first, probes = results(known), dict[Place, tuple[int, Sequence[TensorSpec]]]()
    moved: set[Any] = set()
    for symbol, (k, axis) in inputs.places.items():
        # The function may need lengths to be equal that Dynamo tells apart, or may not take another length at all.
        for together in ({symbol}, {own for own, value in inputs.now.items() if value == inputs.now[symbol]} - moved):
            with contextlib.suppress(Exception):
                if symbol not in moved:
                    forms = inputs.at(inputs.now | {own: 2 * inputs.now[own] for own in together})
                    step, found = forms[k].shape[axis] - known[k].shape[axis], results(forms)
                    if step and [len(own.shape) for own in found] == [len(own.shape) for own in first]:
                        probes[k, axis] = step, found
                    moved |= together

    def length(number: int, own_axis: int) -> _Length:
        own, slopes = first[number].shape[own_axis], {}
        for place, (step, found) in probes.items():
            if change := found[number].shape[own_axis] - own:
                is_rounded = abs(change) < abs(step)
                slopes[place] = Fraction(1, round(step / change)) if is_rounded else Fraction(change, step)
        is_proportional = all(slope * known[k].shape[axis] == own for (k, axis), slope in slopes.items())
        return _Length(own, slopes, len(slopes) > 1 and is_proportional)

    lengths = [[length(number, axis) for axis in range(len(form.shape))] for number, form in enumerate(first)]
    return lambda forms: [
        TensorSpec(tuple([own.at(forms, known) for own in shape]), form.dtype) for shape, form in zip(lengths, first)
    ]
