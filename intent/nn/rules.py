"""Masks and scores as values: a function with its constants, which select a program, and its arrays, which do not."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

import intent
from intent.importing.graph import Graph
from intent.nn.arguments import as_array
from intent.runtime.keys import exactly
from intent.tracing import scopes
from intent.tracing.foreign import imported, with_jax_arrays
from intent.tracing.functions import call
from intent.tracing.indexing import Reference
from intent.tracing.tensor import Tensor, tensor
from lowering import build
from lowering.errors import IntentError
from lowering.ir.fingerprint import fingerprint
from lowering.ir.nodes import Node, Program
from lowering.ir.types import F32, F64, FROM_NUMPY, INDEX, Buffer, DType, Type
from lowering.limits import deep_recursion

_PLAIN = (bool, int, float, str, type(None), DType)


def _traced(role: str, function: Callable[..., Any], operands: Sequence[Any], score: DType) -> Hashable:
    """What the function does now, to any pair and to operands of these types. Raises if it cannot be traced."""
    buffers = tuple(Buffer(f"operand{n}", FROM_NUMPY[x.dtype], tuple(x.shape)) for n, x in enumerate(operands))
    scalars = [build.param(Type(dtype)) for dtype in (score, INDEX, INDEX, INDEX, INDEX)[role == "mask_fn" :]]

    def body(*_: Node) -> list[Node]:
        arrays = (Reference(buffer, buffer.dtype) for buffer in buffers)
        return [tensor(call(role, function, *map(Tensor, scalars), *arrays)).node]

    with deep_recursion(), scopes.tracing(), scopes.wrapping():
        return fingerprint(Program(role, buffers, (), build.region(scalars, body)))


@dataclass(frozen=True)
class _Written:
    """A user's function. It is compared by what it traces to: the function object says both too much and too little.

    A lambda that is written inside a loop is a new object each time, and a method may read state that has changed.
    """

    role: str
    function: Callable[..., Any] = field(compare=False)
    key: Hashable = None

    def __call__(self, *arguments: Any, captured: Sequence[Any] = ()) -> Any:
        return call(self.role, self.function, *arguments, *captured)

    def keyed(self, operands: Sequence[Any], score: DType) -> _Written:
        try:
            return replace(self, key=_traced(self.role, self.function, operands, score))
        except Exception:  # it lacks its operands here, or the kernel's own trace will report the fault, at its line
            return replace(self, key=_Untraced(self.function))


def _in_jax(written: _Written, operands: Sequence[Any], score: DType) -> tuple[_Written, tuple[Any, ...]] | None:
    """For one in `jax.numpy`. What it captured is passed, and so gets gradients. None if JAX cannot trace it either."""
    role = written.role
    scalars = [jax.ShapeDtypeStruct((), own) for own in (score.numpy, *[np.int32] * 4)[role == "mask_fn" :]]
    try:
        jaxpr, result = jax.make_jaxpr(with_jax_arrays(written.function), return_shape=True)(*scalars, *operands)
    except Exception:  # the kernel's own trace will report the fault, at its line
        return None
    if not isinstance(result, jax.ShapeDtypeStruct):
        return None
    graph = Graph.of(jaxpr)
    captured = tuple(jnp.asarray(value.known) for value in graph.captured())
    function = _Written(role, lambda *arguments: imported(graph, arguments)[0])
    return replace(function, key=_traced(role, function, [*operands, *captured], score)), captured


@dataclass(frozen=True)
class _Untraced:
    """The key of a function that could not be traced. Like any static argument of `jax.jit`, it stands for itself."""

    function: Callable[..., Any]

    def __hash__(self) -> int:
        return hash(type(self.function))


@dataclass(frozen=True, eq=False)
class PairRule:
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
                parts[name] = value if isinstance(value, PairRule) else as_array(name, value)
        return cls(function, tuple(constants), parts)

    @classmethod
    def of(cls, function: Any) -> Self:
        """A plain function as a rule, which can then be composed."""
        if isinstance(function, cls):
            return function
        role = f"{cls.__name__.lower()}_fn"
        if isinstance(function, PairRule) or not callable(function) or inspect.isclass(function):
            raise IntentError(f"'{role}' must be a function or a {cls.__name__}, but got {type(function).__name__}")
        return cls(_Written(role, function))

    def keyed(self, operands: Sequence[Any], score: DType) -> Self:
        """The same rule, with each function of the user's in it traced for this call."""
        function = self.function.keyed(operands, score) if isinstance(self.function, _Written) else self.function
        is_untraced = isinstance(function, _Written) and isinstance(function.key, _Untraced)
        if is_untraced and (found := _in_jax(cast(_Written, function), operands, score)):
            return replace(self, function=found[0], parts={"captured": found[1]})
        parts = {name: x.keyed(operands, score) if isinstance(x, PairRule) else x for name, x in self.parts.items()}
        return replace(self, function=function, parts=parts)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Hashable]:
        function = self.function
        key: Hashable = exactly(self.constants)
        if isinstance(function, _Written) and function.key is None:  # as an argument of `jax.jit`
            key = function.keyed((), F64 if jax.config.jax_enable_x64 else F32).key  # type: ignore[attr-defined]
        return (self.parts,), (function, self.constants, key)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        return cls(static[0], static[1], *children)


def _both(*arguments: Any, left: Mask, right: Mask) -> Any:
    return left(*arguments) & right(*arguments)


def _either(*arguments: Any, left: Mask, right: Mask) -> Any:
    return left(*arguments) | right(*arguments)


def _opposite(*arguments: Any, mask: Mask) -> Any:
    return ~intent.language.cast(mask(*arguments), intent.language.bool)


def _chained(score: Any, *arguments: Any, first: Score, second: Score) -> Any:
    return second(first(score, *arguments), *arguments)


class Mask(PairRule):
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


class Score(PairRule):
    """`score(s, b, h, i, j, *operands)`: a new score. `first >> second` applies both in turn, functions too."""

    def __rshift__(self, other: Any) -> Score:
        return Score.bound(_chained, first=self, second=Score.of(other))

    def __rrshift__(self, other: Any) -> Score:
        return Score.of(other) >> self


for _kind in (Mask, Score):
    jax.tree_util.register_pytree_node_class(_kind)


def pack(queries: Any, mask_fn: Any, score_fn: Any, operands: Any = (), *others: Any) -> tuple[list[Any], Any]:
    """The arrays for a kernel, and the hashable structure whose `unflatten` gives these arguments back from them."""
    if not isinstance(operands, tuple | list):
        raise IntentError(f"'operands' must be a tuple of arrays, but got {type(operands).__name__}")
    arrays = tuple([as_array(f"operands[{n}]", operand) for n, operand in enumerate(operands)])
    wide = F64 if queries.dtype == np.float64 else F32
    mask = None if mask_fn is None else Mask.of(mask_fn).keyed(arrays, wide)
    score = None if score_fn is None else Score.of(score_fn).keyed(arrays, wide)
    return jax.tree.flatten((mask, score, arrays, *others))


def broadcast_read(name: str, array: Any, *place: Any) -> Any:
    """`array[place]`, where missing leading axes and axes of length 1 stretch. A Python number is its own value."""
    if isinstance(array, int | float):
        return array
    if array.ndim > len(place):
        raise IntentError(f"'{name}' can have at most {len(place)} axes, but its shape is {list(array.shape)}")
    own = place[len(place) - array.ndim :]
    return array[tuple(0 if length == 1 else index for index, length in zip(own, array.shape))]
