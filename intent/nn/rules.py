"""Masks and scores as values: a function with its constants, which select a program, and its arrays, which do not."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np

import intent
from intent.nn.arguments import as_array
from intent.tracing.functions import call
from lowering.errors import IntentError

_PLAIN = (bool, int, float, str, type(None), type(intent.language.f32))
_MAX_DEPTH = 8


def _names(code: types.CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part)]
    return [*code.co_names, *inner]


def _meaning(value: Any, depth: int = 0) -> Hashable:
    """A key that is equal for values that must trace alike. Raises LookupError if something could change unseen."""
    if isinstance(value, _PLAIN):
        return type(value).__name__, repr(value)
    home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    if isinstance(home, str) and (home == "math" or home.startswith("intent.language")):
        return value
    if depth < _MAX_DEPTH and type(value) is tuple:
        return tuple([_meaning(part, depth + 1) for part in value])
    if depth < _MAX_DEPTH and isinstance(value, types.FunctionType) and not (value.__kwdefaults__ or vars(value)):
        seen = [cell.cell_contents for cell in value.__closure__ or ()]
        seen += [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        return value.__code__, _meaning((value.__defaults__, *seen), depth + 1)
    raise LookupError


@dataclass(frozen=True)
class _Written:
    """A user's function. A lambda that is written inside a loop is a new object each time, but needs no new program."""

    role: str
    key: Hashable
    function: Callable[..., Any] = field(compare=False)

    def __call__(self, *arguments: Any) -> Any:
        return call(self.role, self.function, *arguments)


@dataclass(frozen=True, eq=False)
class Rule:
    function: Callable[..., Any]
    constants: tuple[tuple[str, Any], ...] = ()
    parts: dict[str, Any] = field(default_factory=dict)
    """Arrays and other rules."""

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments, **dict(self.constants), **self.parts)

    @classmethod
    def bound(cls, function: Callable[..., Any], **named: Any) -> Self:
        constants, parts = [], {}
        for name, value in named.items():
            if isinstance(value, (*_PLAIN, np.number)):
                constants.append((name, value.item() if isinstance(value, np.number) else value))
            else:
                parts[name] = value if isinstance(value, Rule) else as_array(name, value)
        return cls(function, tuple(constants), parts)

    @classmethod
    def of(cls, function: Any) -> Self:
        """A plain function as a rule, which can then be composed."""
        if isinstance(function, cls):
            return function
        role = f"{cls.__name__.lower()}_fn"
        if isinstance(function, Rule) or not callable(function) or inspect.isclass(function):
            raise IntentError(f"'{role}' must be a function or a {cls.__name__}, but got {type(function).__name__}")
        try:
            key = _meaning(function)
        except (LookupError, ValueError):
            key = function if isinstance(function, Hashable) else id(function)
        return cls(_Written(role, key, function))


def _both(*arguments: Any, left: Mask, right: Mask) -> Any:
    return left(*arguments) & right(*arguments)


def _either(*arguments: Any, left: Mask, right: Mask) -> Any:
    return left(*arguments) | right(*arguments)


def _opposite(*arguments: Any, mask: Mask) -> Any:
    return ~intent.language.cast(mask(*arguments), intent.language.bool)


def _chained(score: Any, *arguments: Any, first: Score, second: Score) -> Any:
    return second(first(score, *arguments), *arguments)


class Mask(Rule):
    """`mask(b, h, i, j, *operands)`: whether query i sees key j. Compose with `&`, `|` and `~`, functions too."""

    def __and__(self, other: Any) -> Mask:
        return Mask.bound(_both, left=self, right=Mask.of(other))

    def __or__(self, other: Any) -> Mask:
        return Mask.bound(_either, left=self, right=Mask.of(other))

    def __invert__(self) -> Mask:
        return Mask.bound(_opposite, mask=self)

    def __bool__(self) -> bool:
        raise IntentError("masks compose with &, | and ~, not with `and`, `or` and `not`")

    __rand__, __ror__ = __and__, __or__


class Score(Rule):
    """`score(s, b, h, i, j, *operands)`: a new score. `first >> second` applies both in turn, functions too."""

    def __rshift__(self, other: Any) -> Score:
        return Score.bound(_chained, first=self, second=Score.of(other))

    def __rrshift__(self, other: Any) -> Score:
        return Score.of(other) >> self


for _kind in (Mask, Score):
    jax.tree_util.register_dataclass(_kind, data_fields=["parts"], meta_fields=["function", "constants"])


def pack(mask_fn: Any, score_fn: Any, operands: Any = (), *others: Any) -> tuple[list[Any], Any]:
    """The arrays for a kernel, and the hashable structure whose `unflatten` gives these arguments back from them."""
    if not isinstance(operands, tuple | list):
        raise IntentError(f"'operands' must be a tuple of arrays, but got {type(operands).__name__}")
    mask = None if mask_fn is None else Mask.of(mask_fn)
    score = None if score_fn is None else Score.of(score_fn)
    arrays = tuple([as_array(f"operands[{n}]", operand) for n, operand in enumerate(operands)])
    return jax.tree.flatten((mask, score, arrays, *others))


def broadcast_read(name: str, array: Any, *place: Any) -> Any:
    """`array[place]`, where missing leading axes and axes of length 1 stretch. A Python number is its own value."""
    if isinstance(array, int | float):
        return array
    if array.ndim > len(place):
        raise IntentError(f"'{name}' can have at most {len(place)} axes, but its shape is {list(array.shape)}")
    own = place[len(place) - array.ndim :]
    return array[tuple(0 if length == 1 else index for index, length in zip(own, array.shape))]
