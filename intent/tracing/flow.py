"""One run of a rewritten function: its variables, its jumps and its branches."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, TypeAlias

from intent.tracing import scopes, trees
from intent.tracing.joining import UNBOUND, ArmVariables, Unusable, identifier, join, run_arm, truth
from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor
from lowering import build
from lowering.errors import Source
from lowering.scoping import assigned

Thunk: TypeAlias = Callable[[], Any]
CONTINUE, BREAK, RETURN, VALUE = "<continue>", "<break>", "<return>", "<value>"
FLAGS = (CONTINUE, BREAK, RETURN)


@dataclass
class OpenLoop:
    parallel: bool = False
    ends_by_break: bool = False
    """Whether the code after it can count on what is set before a `break`: it has an `else`, or no other end."""


class Checkpoint:
    """The state of a function, to go back to when a piece of it must be traced again."""

    def __init__(self, flow: Flow) -> None:
        self.flow, self.values = flow, flow.values()
        self.regions, self.effects = len(build.state.regions), len(build.state.regions[-1])
        self.scopes = len(scopes.trace().scopes)
        self.containers: list[tuple[str, Any, Any]] = []
        pending, seen = list(self.values.items()), set()
        for name, value in pending:
            if isinstance(value, list | dict | set) and id(value) not in seen:
                seen.add(id(value))
                self.containers.append((name, value, copy.copy(value)))
                pending += [(name, item) for item in self._items(value)]

    @staticmethod
    def _items(container: Any) -> list[Any]:
        return list(container.values() if isinstance(container, dict) else container)

    def _changes(self) -> Iterator[tuple[str, Any, Any]]:
        for name, now, then in self.containers:
            if len(now) != len(then) or any(map(operator.is_not, self._items(now), self._items(then))):
                yield name, now, then

    def forbid_mutation(self, what: str) -> None:
        for name, now, _ in self._changes():
            advice = "assign a new tuple or record to the variable, or store into an Out parameter"
            fail(f"the {type(now).__name__} '{name}' is changed inside this {what}, which is traced once: {advice}")

    def restore(self) -> None:
        self.flow.assign(self.values)
        del scopes.trace().scopes[self.scopes :], build.state.regions[self.regions :]
        del build.state.regions[-1][self.effects :]
        for _, now, then in self._changes():
            now.clear()
            (now.extend if isinstance(now, list) else now.update)(then)


class Flow:
    """Jumps are flags, kept beside the user's variables so that branches and loops treat both alike."""

    def __init__(self, variables: FunctionType, captured: Collection[str]) -> None:
        self.cells = dict(zip(variables.__code__.co_freevars, variables.__closure__ or ()))
        self.cells |= {flag: CellType(False) for flag in FLAGS} | {VALUE: CellType()}
        self.captured = captured
        """The variables that inner functions see, which may be read at any time."""
        self.loops: list[OpenLoop] = []
        self.undecided = False
        """Whether the innermost branch is a runtime one."""
        self.last_return: Source | None = None
        self.depth = len(scopes.trace().scopes)

    def __getitem__(self, name: str) -> Any:
        try:
            return self.cells[name].cell_contents
        except ValueError:
            return UNBOUND

    def values(self) -> dict[str, Any]:
        return {name: self[name] for name in self.cells}

    def assign(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if value is UNBOUND:
                del self.cells[name].cell_contents
            else:
                self.cells[name].cell_contents = value

    def name(self, names: Collection[str]) -> None:
        """Give nodes the author's names, for plans and messages."""
        for name in names:
            value = self[name]
            if isinstance(value, Tensor | trees.Record) and name != "_":
                for path, leaf in trees.leaves(value).items():
                    if type(leaf) is Tensor:
                        scopes.name_once(leaf._node, identifier(name, path))

    def jump(self, kind: str, value: Any = None) -> None:
        left = {"continue": [], "break": self.loops[-1:], "return": self.loops}[kind]
        if any(loop.parallel for loop in left):
            fail(f"a parallel loop has no order, so it cannot {kind}: use `continue`, or an ordered loop")
        self.assign({f"<{kind}>": True} | ({VALUE: value} if kind == "return" else {}))
        if kind == "return":
            self.last_return = scopes.user_line()

    def raising(self) -> None:
        if self.undecided:
            fail("a kernel cannot raise on a runtime condition: store a flag into an Out parameter and test it outside")

    def side_effect(self, target: str) -> None:
        if len(open_scopes := scopes.trace().scopes) > self.depth:
            fail(f"{target} cannot be set in a {open_scopes[-1].what}, which is traced once: use a local variable")

    def operations(self) -> int:
        return scopes.trace().operations

    def tried(self, operations: int) -> None:
        if self.operations() != operations:
            fail("`except` cannot catch what happens when a kernel runs: test with `if`, or use I.gather's `valid`")

    def result(self) -> Any:
        value = self[VALUE]
        return fail(value.reason, self.last_return) if isinstance(value, Unusable) else value

    def jumped(self) -> bool | Tensor:
        flags = [self[flag] for flag in FLAGS if self[flag] is not False]
        return bool(flags) and (any(flag is True for flag in flags) or functools.reduce(operator.or_, flags))

    def branch(self, condition: Any, taken: Thunk, otherwise: Thunk, live: Collection[str]) -> None:
        condition = truth(condition)
        if isinstance(condition, Tensor):
            return self._fork(condition, taken, otherwise, live, skips=False)
        with assigned(self, undecided=False):
            (taken if condition else otherwise)()

    def guard(self, rest: Thunk, live: Collection[str]) -> None:
        """Run `rest` unless a jump was made."""
        jumped = self.jumped()
        if not isinstance(jumped, Tensor):
            if not jumped:
                rest()
            return
        undecided = [flag for flag in FLAGS if self[flag] is not False]

        def proceed() -> None:
            self.assign(dict.fromkeys(FLAGS, False))
            rest()

        def skip() -> None:
            self.assign(dict.fromkeys(undecided if len(undecided) == 1 else (), True))

        self._fork(jumped, skip, proceed, live, skips=True)

    def _fork(self, condition: Tensor, taken: Thunk, otherwise: Thunk, live: Collection[str], skips: bool) -> None:
        start = Checkpoint(self)
        names = [name for name in self.cells if name in live or name in self.captured or name.startswith("<")]
        own = [name for name in names if name in live and not name.startswith("<")]
        exits = []

        def arm(block: Thunk) -> ArmVariables:
            with assigned(self, undecided=True):
                block()
            start.forbid_mutation("runtime branch")
            exits.append(self[BREAK] is True and self.loops[-1].ends_by_break)
            gone = self.jumped() is True or (skips and block is taken)
            dead = own if self[RETURN] is True else ()
            outcome = ArmVariables({name: self[name] for name in names}, [VALUE, *(own if gone else ())], dead)
            self.assign(start.values)
            return outcome

        arms = [run_arm(condition, functools.partial(arm, block)) for block in (taken, otherwise)]
        if any(exits):
            arms = [(ArmVariables(outcome.values, [VALUE, *own], outcome.dead), region) for outcome, region in arms]
        self.assign(join(condition, arms, names))
