"""`for` and `while`: run by Python where that is right and cheap, and traced into one region otherwise."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType
from typing import Any, TypeAlias

from intent.tracing import scopes
from intent.tracing.carrying import Carry, Variables
from intent.tracing.domain import Domain, LoopSteps, Parallel
from intent.tracing.flow import BREAK, CONTINUE, RETURN, Checkpoint, Flow, OpenLoop, Thunk
from intent.tracing.joining import Unusable, is_missing, same, truth
from intent.tracing.scopes import LimitError, fail
from intent.tracing.tensor import Tensor
from lowering import build, ops
from lowering.errors import IntentError
from lowering.ir.intervals import lower, upper
from lowering.ir.nodes import Node, Region
from lowering.ops import control
from lowering.scoping import assigned
from lowering.thresholds import LONG_LOOP

VariableNames: TypeAlias = Collection[str]
SHORT, SHORT_NEST = 8, 64
"""A static `range` unrolls if it has at most SHORT steps, and SHORT_NEST with the unrolled loops around it."""
SHORT_WHILE = 32
"""Loops that halve or double a Python number end sooner than this."""
SHORT_STATIC = 256
"""A `range` that computes a Python number unrolls up to this length, so that the number stays static."""


@dataclass(frozen=True)
class _TracedLoop:
    flow: Flow
    variables: Variables

    @contextmanager
    def opened(self, state: OpenLoop, otherwise: Thunk | None) -> Iterator[None]:
        flow = self.flow
        flow.loops.append(state)
        try:
            yield
        finally:
            flow.loops.pop()
        broke = flow[BREAK]
        flow.assign({BREAK: False})
        if otherwise:
            flow.branch(broke, lambda: None, lambda: flow.guard(otherwise, self.variables.after), self.variables.after)

    def step(self, body: Thunk) -> None:
        """One iteration, unless the loop was left."""

        def whole() -> None:
            body()
            self.flow.assign({CONTINUE: False})

        self.flow.guard(whole, self.variables.head)

    def unroll(self, items: Iterable[Any], body: Callable[[Any], None]) -> None:
        for item in items:
            scopes.spend_step()
            self.step(functools.partial(body, item))
            if self.flow.jumped() is True:
                break

    def counted(self, steps: LoopSteps, body: Callable[[Any], None]) -> Carry:
        begin, end = build.index(steps.begin), build.index(steps.end)
        place = control.counter(begin, end)

        def iteration() -> None:
            self.step(lambda: body(steps.item(Tensor(place, steps.weak))))

        certain = upper(begin) < lower(end) or self.flow.loops[-1].ends_by_break
        loop = Carry(self.flow, self.variables, certain)
        loop.trace([place], iteration, begin.free | end.free)
        exits = [k for k, (name, _) in enumerate(loop.slots) if name in (BREAK, RETURN)]
        if not exits or upper(end) - lower(begin) <= LONG_LOOP:  # it idles through the steps after an exit
            loop.finish(build.results(build.assemble(ops.Loop(), (begin, end, *loop.initial), [loop.body])))
            return loop
        seen = [build.param(param.type) for param in loop.body.params]
        going = functools.reduce(lambda test, k: test & ~seen[k + 1], exits, seen[0] < end)
        advancing = Region(loop.body.params, loop.body.effects, (place + 1, *loop.body.results))
        regions = [Region(tuple(seen), (), (going,)), advancing]
        loop.finish(build.results(build.assemble(ops.While(), (begin, *loop.initial), regions))[1:])
        return loop

    def static_range(self, steps: LoopSteps, body: Callable[[Any], None]) -> None:
        """Unroll if the range is short, or if the body turns out to need Python's own values."""
        assert isinstance(steps.begin, int) and isinstance(steps.end, int)
        count, trace, start = steps.end - steps.begin, scopes.trace(), Checkpoint(self.flow)
        refusal = None
        short = count <= 1 or (count <= SHORT and count * trace.unrolled <= SHORT_NEST)
        if not short and not any(isinstance(value, Iterator) for value in start.values.values()):
            try:
                loop = self.counted(steps, body)
                static = loop.is_all_static or (loop.has_static and count <= SHORT_STATIC)
                if not static and not loop.lost:
                    return
            except LimitError:
                raise
            except Exception as error:  # unrolling meets it again if it is a real one
                refusal = error
            start.restore()
        try:
            with assigned(trace, unrolled=trace.unrolled * max(count, 1)):
                self.unroll(steps, body)
        except LimitError:
            if isinstance(refusal, IntentError):
                raise LimitError(f"{refusal.message} (the loop is too long to unroll)", refusal.source) from None
            raise

    def parallel(self, loop: Parallel, body: Callable[[Any], None]) -> None:
        flow, start = self.flow, Checkpoint(self.flow)
        where = f"the parallel loop at {scopes.user_line()}"
        advice = "store it, or use a reduction or an ordered loop"

        def changed() -> list[str]:
            for place in loop:
                self.step(functools.partial(body, place))
            start.forbid_mutation("parallel loop")
            return [name for name in self.variables.assigned if not same(flow[name], start.values[name])]

        def unusable(names: Iterable[str], how: str) -> dict[str, Any]:
            return {name: Unusable(f"'{name}' cannot be carried {how} {where}: {advice}") for name in names}

        names = changed()
        exposed = [name for name in names if name in self.variables.head or name in flow.captured]
        if stale := [name for name in exposed if not is_missing(start.values[name])]:
            # The body may have read the values from before the loop. A second trace stops at the line that does.
            start.restore()
            flow.assign(unusable(stale, "from one iteration to the next of"))
            changed()
        flow.assign(unusable(names, "out of"))

    def conditional(self, test: Thunk, body: Thunk, first: bool | Tensor) -> Carry:
        """A `while`. Its condition is one more variable, set at the end of the body, so a `break` skips the test."""
        flow, name = self.flow, f"<going {len(self.flow.loops)}>"
        endless = []

        def retest() -> None:
            flow.assign({name: truth(test())})
            endless.append(flow[name] is True)

        def iteration() -> None:
            flow.assign({BREAK: False, RETURN: False, name: False})
            self.step(body)
            flow.guard(retest, self.variables.head)

        flow.cells[name] = CellType(first)
        try:
            loop = Carry(flow, self.variables, first is True or flow.loops[-1].ends_by_break)
            loop.trace([], iteration, first.node.free if isinstance(first, Tensor) else frozenset())
            if (name, "") not in loop.slots and first is True:
                scopes.refuse("this loop never ends: its condition is always true, and nothing breaks out of it")
            seen: Sequence[Node] = [build.param(param.type) for param in loop.body.params]
            going = seen[loop.slots.index((name, ""))] if (name, "") in loop.slots else flow[name].node
            regions = [Region(tuple(seen), (), (going,)), loop.body]
            loop.finish(build.results(build.assemble(ops.While(), loop.initial, regions)))
        finally:
            del flow.cells[name]
        if first is True and all(endless) and flow[BREAK] is False:
            flow.assign({RETURN: True})
        return loop

    def python_while(self, test: Thunk, body: Thunk, patient: bool) -> str:
        """Iterate while all is static. Says whether the loop ended, or met a "runtime" value, or is "long"."""
        before = scopes.trace().operations
        for count in itertools.count():
            going = truth(test()) if (jumped := self.flow.jumped()) is False else jumped is not True and jumped
            if going is not True:
                return "runtime" if isinstance(going, Tensor) else "ended"
            if not patient and count >= SHORT_WHILE and scopes.trace().operations > before:
                break
            scopes.spend_step()
            self.step(body)
        return "long"


def _as_steps(iterable: Any) -> LoopSteps | None:
    match iterable:
        case LoopSteps():
            return iterable
        case Domain():
            return LoopSteps(*iterable.bounds, unrolls=False)
        case range():
            return LoopSteps.of_range(iterable.start, iterable.stop, iterable.step)
        case Tensor():
            length = iterable.shape[0] if iterable.shape else fail("a scalar cannot be looped over: use range(n)")
            return LoopSteps(*Domain(0, length).bounds, item=iterable.__getitem__)
    return None


def for_loop(
    flow: Flow, iterable: Any, body: Callable[[Any], None], otherwise: Thunk | None, *names: VariableNames
) -> None:
    loop, steps = _TracedLoop(flow, Variables(*names)), _as_steps(iterable)
    with loop.opened(OpenLoop(isinstance(iterable, Parallel), otherwise is not None), otherwise):
        if isinstance(iterable, Parallel):
            loop.parallel(iterable, body)
        elif steps is None:
            loop.unroll(iterable, body)
        elif not (isinstance(steps.begin, int) and isinstance(steps.end, int)):
            loop.counted(steps, body)
        elif steps.begin < steps.end:
            (loop.static_range if steps.unrolls else loop.counted)(steps, body)


def while_loop(flow: Flow, test: Thunk, body: Thunk, otherwise: Thunk | None, *names: VariableNames) -> None:
    loop, start = _TracedLoop(flow, Variables(*names)), Checkpoint(flow)
    code = test.__code__
    constant = not code.co_freevars and not code.co_names  # as in `while True`
    with loop.opened(OpenLoop(ends_by_break=constant or otherwise is not None), otherwise):
        outcome = loop.python_while(test, body, patient=False)
        if outcome == "long" and not constant:
            start.restore()
            try:
                if not loop.conditional(test, body, truth(test())).lost:
                    return
            except LimitError:
                raise
            except Exception:  # the body needs Python's own values, or else unrolling meets the error again
                pass
            start.restore()
        if outcome == "long":
            outcome = loop.python_while(test, body, patient=True)
        if outcome == "runtime":
            start.restore()
            loop.conditional(test, body, truth(test()))
