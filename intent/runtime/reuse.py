"""What the compiler makes of a program, kept on disk under a key that holds everything which can change it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import numbers
import os
import pickle
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

from intent.runtime import edition
from intent.runtime.keys import matmul_precision
from lowering import build, cache, ops
from lowering.errors import IntentError, Source
from lowering.ir import builder, pickling
from lowering.ir.nodes import Node, Region, postorder
from lowering.ir.op import Op, attributes
from lowering.ir.types import Buffer, DType, Type
from lowering.limits import deep_recursion, no_collection, with_room_for_frames
from lowering.ops.custom import Rule
from lowering.scoping import assigned

T = TypeVar("T")
_UNFIT = KeyError, pickle.PicklingError, AttributeError, TypeError
"""From a value that holds a file or a rule which its key lacks, or something that pickle cannot take."""


class Key:
    """Of some values. It includes names and lines, since notes and errors quote them, but not the folders of files."""

    def __init__(self, *values: Any) -> None:
        self._numbers: dict[Node | Buffer, int] = {}
        self._files: dict[str, int] = {}
        self._rules: dict[str, Rule] = {}
        self._expanded: set[str] = set()
        self._is_in_rule = False
        settings = edition.NAME, jax.enable_x64.value, matmul_precision(), builder.state.source
        with deep_recursion():
            self.text = hashlib.sha256(repr(self._described((settings, values))).encode()).hexdigest()

    def _described(self, x: Any) -> Any:
        if x is None or type(x) in (int, str, bool, float):
            return x
        if isinstance(x, tuple | list):
            return [self._described(part) for part in x]
        if isinstance(x, Node):
            return "node", self._numbers.setdefault(x, len(self._numbers))
        if isinstance(x, DType | ops.Function | enum.Enum | numbers.Number):
            return type(x).__name__, repr(x)
        if isinstance(x, Op):
            return type(x).__name__, self._described([*attributes(x).values()])
        if isinstance(x, Source):
            return self._files.setdefault(x.file, len(self._files)), str(x)
        if isinstance(x, Region):
            return self._graph(x)
        if isinstance(x, Rule) and vars(x):
            self._rules.setdefault(str(x), x)
        if isinstance(x, str):
            return type(x).__name__, str(x)
        if isinstance(x, Mapping):
            return self._described([*x.items()])
        if isinstance(x, frozenset):
            return sorted(repr(self._described(part)) for part in x)
        if isinstance(x, Buffer):
            if x in self._numbers:
                return "buffer", self._numbers[x]
            self._numbers[x] = len(self._numbers)
        if dataclasses.is_dataclass(x):
            return type(x).__name__, self._described([getattr(x, field.name) for field in dataclasses.fields(x)])
        raise TypeError(f"a key cannot hold a {type(x).__name__}")

    def _graph(self, whole: Region) -> Any:
        def outline(region: Region) -> Any:
            return [(own, own.name) for own in region.params], region.effects, region.results

        found = []
        for node in postorder(whole.roots):
            regions = [outline(region) for region in node.regions]
            found.append(self._described((node, node.op, node.args, regions, node.name, node.source)))
            if isinstance(node.op, ops.CustomJVP) and node.op.rule in self._rules and not self._is_in_rule:
                found.append(self._rule(node.op.built, node))
        return found, self._described(outline(whole))

    def _rule(self, rule: Rule, node: Node) -> Any:
        """What one derivative takes from a user's rule. The name stands for its later orders in one process only."""
        if rule in self._expanded:
            return None
        self._expanded.add(rule)
        y, *operands = params = [build.param(Type(arg.dtype)) for arg in node.args]
        with build.setting(source=None):
            parts = [rule.value(y, operands), *rule.slopes(operands), *rule.slopes(operands, transposed=True)]
        nodes = tuple(part for part in parts if isinstance(part, Node))
        with assigned(self, _is_in_rule=True):
            return self._described([Region(tuple(params), (), nodes), parts])

    def name_of(self, x: Any) -> Hashable | None:
        """Files and users' rules belong to the process, so an entry only points at them."""
        if isinstance(x, Source):
            return self._files[x.file], x.line
        return str(self._rules[x]) if isinstance(x, Rule) and vars(x) else None

    def named(self, name: Any) -> Any:
        return self._rules[name] if isinstance(name, str) else Source(list(self._files)[name[0]], name[1])


def key_of(*values: Any) -> Key | None:
    """None if nothing made from these values may be kept."""
    if os.environ.get("INTENT_CACHE_PLANS") == "0" or edition.NAME is None:
        return None
    try:
        return Key(*values)
    except (IntentError, TypeError):  # as for a rule that cannot be imported, which no derivative may ever need
        return None


@no_collection()
def load(key: Key) -> Any:
    """None if there is no entry."""
    content = cache.recalled(key.text)
    return content and pickling.loads(zlib.decompress(content), key.named)


@no_collection()
def store(key: Key, value: T) -> T:
    """Gives the value as it will be loaded, so that this process goes on just as a later one will."""
    with contextlib.suppress(*_UNFIT):
        content = pickling.dumps(value, key.name_of)
        if edition.is_current():
            cache.keep(key.text, zlib.compress(content, 1))
        return pickling.loads(content, key.named)
    return value


@with_room_for_frames
def reused(values: tuple[Any, ...], make: Callable[[], T], unless: Callable[[T], bool] = lambda _: False) -> T:
    """What `make` gives, which must follow from the `values`. Errors are never kept."""
    if (key := key_of(*values)) is None:
        return make()
    if (found := load(key)) is not None:
        return found[0]
    made = make()
    return made if unless(made) else store(key, (made,))[0]


def result_of(function: Callable[..., T], *args: Any) -> T:
    """Of a pure function at the top of one of the compiler's modules."""

    def make() -> T:
        with deep_recursion():
            return function(*args)

    return reused((function.__module__, function.__qualname__, args), make)
