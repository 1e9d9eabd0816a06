"""Takes the tensors out of nested arguments or results, and puts others in their places.

An *outline* is what remains: `(build, context, keys, branches)`, where `build(context, keys, values)` makes a node
anew. It is made of plain tuples, by code that `torch.compile` can trace.
"""

from __future__ import annotations

import collections
import dataclasses
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch
from torch.utils._pytree import SUPPORTED_NODES

from intent.torch.variables import attribute_names

Outline = tuple[Any, Any, tuple[Any, ...], tuple[Any, ...]]
_SLOT: Outline = None, None, (), ()
_PLAIN = bool, int, float, str, types.NoneType, types.FunctionType, type


def _static(value: Any, keys: Any, values: Any) -> Any:
    return value


def _sequence(kind: Any, keys: Any, values: list[Any]) -> Any:
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def _dictionary(_: None, keys: Any, values: list[Any]) -> Any:
    return dict(zip(keys, values))


def _own_dictionary(context: Any, keys: Any, values: list[Any]) -> Any:
    """Of a subclass. As for a record, neither its constructor nor its `__setitem__` is run."""
    kind, count, is_its_attributes = context
    base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    made = base.__new__(kind)
    for key, value in zip(keys[:count], values):
        base.__setitem__(made, key, value)
    for name, value in zip(keys[count:], values[count:]):
        object.__setattr__(made, name, value)
    if is_its_attributes:
        object.__setattr__(made, "__dict__", made)
    return made


def _record(kind: type, keys: Any, values: list[Any]) -> Any:
    """Its constructor is not run, since that may check for tensors, or change the fields a second time."""
    record: Any = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
    for key, value in zip(keys, values):
        object.__setattr__(record, key, value)
    return record


def _node_of_pytorch(context: Any, keys: Any, values: list[Any]) -> Any:
    return SUPPORTED_NODES[context[0]].unflatten_fn(values, context[1])


def _node_of_jax(structure: Any, keys: Any, values: list[Any]) -> Any:
    return structure.unflatten(values)


@torch.compiler.assume_constant_result
def _is_jax_node(kind: type) -> bool:
    return jax.tree_util.is_tree_node(kind)


@torch.compiler.assume_constant_result
def _is_record(kind: type) -> bool:
    """Whether it is a container whose attributes are all that it holds."""
    is_container = dataclasses.is_dataclass(kind) or jax.tree_util.is_tree_node(kind)
    return kind is types.SimpleNamespace or (is_container and kind.__new__ is object.__new__)  # type: ignore[comparison-overlap]


@torch.compiler.assume_constant_result
def _slots(kind: type) -> tuple[str, ...]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return tuple(member.__name__ for member in members if isinstance(member, types.MemberDescriptorType))


@torch.compiler.assume_constant_result
def _has_dictionary(kind: type) -> bool:
    return kind.__dictoffset__ != 0


def _attributes(tree: Any) -> tuple[str, ...]:
    factory = ("default_factory",) if isinstance(tree, collections.defaultdict) else ()
    return *factory, *_slots(type(tree)), *(attribute_names(tree) if _has_dictionary(type(tree)) else ())


def _opened(tree: Any, is_compiled: bool) -> tuple[Any, Any, Sequence[Any], Sequence[Any]] | None:
    """How to build a node again, and its keys and branches."""
    if isinstance(tree, _PLAIN):
        return None
    kind = type(tree)
    if kind is not dict and not isinstance(tree, tuple | list) and kind in SUPPORTED_NODES:
        branches, context = SUPPORTED_NODES[kind].flatten_fn(tree)
        return _node_of_pytorch, (kind, context), range(len(branches)), branches
    if isinstance(tree, tuple | list):
        return _sequence, kind, range(len(tree)), tree
    # `torch.compile` cannot trace JAX's own flattening, but can read attributes.
    if kind is not dict and _is_jax_node(kind) and not (is_compiled and _is_record(kind)):
        paths, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda branch: branch is not tree)
        keys = [getattr(path[0], "name", place) for place, (path, _) in enumerate(paths)]
        return _node_of_jax, structure, keys, [branch for _, branch in paths]
    if kind is dict:
        return _dictionary, None, list(tree), list(tree.values())
    if isinstance(tree, dict):
        is_its_attributes = _has_dictionary(kind) and tree.__dict__ is tree
        names = () if is_its_attributes else _attributes(tree)
        branches = [*tree.values(), *[getattr(tree, name) for name in names]]
        return _own_dictionary, (kind, len(tree), is_its_attributes), [*tree, *names], branches
    if _is_record(kind):
        names = _attributes(tree)
        return _record, kind, names, [getattr(tree, name) for name in names]
    return None


def is_node(tree: Any) -> bool:
    return _opened(tree, False) is not None


def outlined(tree: Any, kinds: Any, taken: list[Any], is_compiled: bool = False) -> Outline:
    """Appends to `taken` the leaves of these kinds."""
    if isinstance(tree, kinds):
        taken.append(tree)
        return _SLOT
    if (opened := _opened(tree, is_compiled)) is not None:
        (build, context, keys, branches), before = opened, len(taken)
        outlines = tuple([outlined(branch, kinds, taken, is_compiled) for branch in branches])
        if is_compiled or len(taken) > before:
            return build, context, tuple(keys), outlines
    return _static, tree, (), ()


def filled(outline: Outline, supply: Iterator[Any]) -> Any:
    build, context, keys, branches = outline
    return next(supply) if build is None else build(context, keys, [filled(branch, supply) for branch in branches])


def paths(outline: Outline, name: str) -> list[str]:
    """How the user would write each leaf that was taken."""
    build, _, keys, branches = outline
    if build is None:
        return [name]
    has_items = build in (_dictionary, _own_dictionary)
    steps = [f".{key}" if isinstance(key, str) and not has_items else f"[{key!r}]" for key in keys]
    return [path for step, branch in zip(steps, branches) for path in paths(branch, name + step)]
