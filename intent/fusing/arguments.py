"""What a model's arguments hold beside arrays, on its way through `jax.jit`: flags, functions, and Flax's state."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from types import CodeType, MethodType
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Passed:
    """A leaf that is not traced. Calls share a trace only where such leaves are equal."""

    key: Any
    leaf: Any = field(compare=False)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Module:
    position: int


class _InOrder(dict[Any, Any]):
    """Stands for a dict whose keys JAX would sort."""


jax.tree_util.register_pytree_node(
    _InOrder, lambda own: (tuple(own.values()), tuple(own)), lambda keys, values: _InOrder(zip(keys, values))
)


@functools.lru_cache(1024)
def _globals_of(code: CodeType) -> tuple[str, ...]:
    """The names that it reads, or that a function or a comprehension inside it does."""
    inner = (name for own in code.co_consts if inspect.iscode(own) for name in _globals_of(own))
    read = (own.argval for own in dis.get_instructions(code) if own.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return tuple(sorted({*read, *inner}))


def _key(x: Any, depth: int = 8) -> Any:
    """An object whose hash says nothing of its contents may have changed since the last call, and equals no other.

    What a module names is taken to stay as it is, as `jax.jit` takes it. Any other function counts with what it reads.
    """
    is_named = getattr(sys.modules.get(getattr(x, "__module__", "")), getattr(x, "__name__", ""), None) is x
    if x is None or is_named or inspect.ismodule(x):
        return type(x), x
    if (isinstance(x, tuple) or type(x) is list) and depth:
        return type(x), *(_key(own, depth - 1) for own in x)
    if type(x) is functools.partial and depth:
        return type(x), _key((x.func, x.args, *x.keywords.items()), depth)
    if inspect.isfunction(x) and depth:
        with contextlib.suppress(ValueError):  # a variable that it reads has no value yet
            read = *(own.cell_contents for own in x.__closure__ or ()), *map(x.__globals__.get, _globals_of(x.__code__))
            return x, _key((x.__defaults__, *read, *(x.__kwdefaults__ or {}).values(), *vars(x).values()), depth)
    if isinstance(x, float | complex):
        return type(x), repr(x)  # which tells -0.0 from 0.0
    is_value = isinstance(x, Hashable) and type(x).__hash__ is not object.__hash__
    if is_value and not isinstance(x, tuple) and not inspect.ismethod(x):
        if is_dataclass(x):
            return type(x), _key(tuple(getattr(x, own.name, None) for own in fields(x)), depth)
        with contextlib.suppress(TypeError):  # it holds a list or an array
            return type(x), hash(x), x
    return object()


def is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMm"
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct) or hasattr(x, "aval")


def is_numeric(x: Any) -> bool:
    return is_array(x) or (isinstance(x, int | float | complex) and not isinstance(x, bool | enum.Enum))


def is_data(x: Any) -> bool:
    """An array, but not one of NumPy's integers or booleans, which serve as lengths and flags."""
    return is_array(x) and not isinstance(x, np.integer | np.bool_)


def _is_unsorted(x: Any) -> bool:
    try:
        return type(x) is dict and list(x) != sorted(x)
    except TypeError:
        return True


def in_order(tree: Any) -> Any:
    """The tree with dicts that keep their order, until they are `shown`."""

    def kept(x: Any) -> Any:
        return _InOrder({key: in_order(own) for key, own in x.items()}) if _is_unsorted(x) else x

    return _mapped(tree, lambda x: _is_unsorted(x) or _is_module(x), kept)


def _is_module(x: Any) -> bool:
    """Of Flax's nnx, whose calls change their objects in place."""
    return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def has_equinox_module(tree: Any) -> bool:
    """Its flags and numbers are leaves, and are not meant to be traced."""
    kind = getattr(sys.modules.get("equinox"), "Module", ())
    return bool(kind) and any(isinstance(x, kind) for x in jax.tree.leaves(tree, lambda x: isinstance(x, kind)))


def modules_in(tree: Any) -> list[Any]:
    return list(filter(_is_module, jax.tree.leaves(tree, _is_module)))


def hidden(tree: Any, is_traced: Callable[[Any], bool], modules: Sequence[Any]) -> Any:
    """The tree with no other leaves than those to trace. Each of the modules is known by its position."""
    places = {id(own): _Module(position) for position, own in enumerate(modules)}

    def hide(x: Any) -> Any:
        return places.get(id(x)) or (x if is_traced(x) else _Passed(_key(x), x))

    return _mapped(tree, lambda x: id(x) in places, hide)


def shown(tree: Any, modules: Sequence[Any]) -> Any:
    def show(x: Any) -> Any:
        if isinstance(x, _InOrder):
            return {key: shown(own, modules) for key, own in x.items()}
        return x.leaf if isinstance(x, _Passed) else modules[x.position] if isinstance(x, _Module) else x

    return _mapped(tree, lambda x: isinstance(x, _Passed | _Module | _InOrder), show)


def hides_anything(tree: Any) -> bool:
    def is_hidden(x: Any) -> bool:
        return isinstance(x, _Passed | _Module | _InOrder)

    return any(map(is_hidden, jax.tree.leaves(tree, is_hidden)))


def bound_in(function: Any) -> list[Any]:
    """What a callable brings along: itself, the object of a method, and the arguments of a `partial`."""
    if isinstance(function, functools.partial):
        return [*bound_in(function.func), *function.args, *function.keywords.values()]
    return [function.__self__ if inspect.ismethod(function) else function]


def bound_to(function: Any, copies: Mapping[int, Any]) -> Any:
    """With a copy in the place of each module that it brings along, given by that module's `id`."""

    def copied(tree: Any) -> Any:
        return _mapped(tree, _is_module, lambda x: copies.get(id(x), x))

    if isinstance(function, functools.partial):
        return functools.partial(bound_to(function.func, copies), *copied(function.args), **copied(function.keywords))
    return MethodType(function.__func__, copied(function.__self__)) if inspect.ismethod(function) else copied(function)


def _mapped(tree: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    new = list(map(change, leaves))
    return tree if all(map(operator.is_, new, leaves)) else jax.tree.unflatten(structure, new)


def split(modules: list[Any]) -> Any:
    """Their structure and their state, in which an object that they share stays one."""
    return sys.modules["flax.nnx"].split(modules)


def with_changes(function: Callable[[Sequence[Any]], Any], parts: Any) -> tuple[Any, Mapping[Any, Any]]:
    """The result of a function of the modules that `split` took apart, and the state that it changed."""
    nnx = sys.modules["flax.nnx"]
    modules = nnx.merge(*jax.tree.map(lambda x: x, parts))
    before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(modules))}
    result = function(modules)
    after = nnx.to_flat_state(nnx.state(modules))
    changed = [(path, x) for path, x in after if [*map(id, jax.tree.leaves(x))] != [*map(id, before.get(path, ()))]]
    return result, nnx.from_flat_state(changed)


def update(modules: list[Any], changes: Mapping[Any, Any]) -> None:
    sys.modules["flax.nnx"].update(modules, changes)
