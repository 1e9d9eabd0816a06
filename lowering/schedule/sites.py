"""The places where a plan could go several ways, and the scheduler that says which way each takes.

A *site* is named for what it is about: its kind, the arrays that its statement writes or its value reads, and its
lengths, as in `tile:y[384]`. Those outlast the passes' rewrites, the decisions at other sites, and the lines of the
user's file. Only sites that agree in all of them are told apart by their order, as `tile:y[384]#2`.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from lowering import ops
from lowering.decisions import Choice, Decision, Schedule
from lowering.ir.nodes import Node, buffers
from lowering.ir.types import Buffer, Dim
from lowering.machine import Machine
from lowering.options import Options
from lowering.schedule.blocking import Blocking

C = TypeVar("C", bound=Choice)
_MOST_NAMES = 3


@dataclass(frozen=True)
class Site:
    name: str
    subject: str
    """What it is about, for people."""

    @staticmethod
    def of(kind: str, subject: str, arrays: Iterable[Buffer], lengths: Sequence[Dim | str] = ()) -> Site:
        names = "+".join(sorted({re.sub(r"\W", "_", own.home.name) for own in arrays})[:_MOST_NAMES])
        sizes = ",".join("n" if isinstance(length, Node) else str(length) for length in lengths)
        return Site(f"{kind}:{names}" + f"[{sizes}]" * bool(lengths), subject)

    @staticmethod
    def at(kind: str, what: str, node: Node, length: Dim | None = None) -> Site:
        """Of a loop or a value. Its subject is like "the fold over 4096 at kernel.py:12"."""
        over = "" if length is None else f" over {length if isinstance(length, int) else 'a runtime length'}"
        place = f" at {node.source}" if node.source else ""
        arrays = buffers([node], ops.Store) or buffers([node])
        return Site.of(kind, what + over + place, arrays, () if length is None else [length])


class Scheduler:
    """A pass asks it at each site. It takes the way that the options force, or else the first guess, and records it."""

    def __init__(self, machine: Machine, blocking: Blocking, options: Options) -> None:
        self.machine, self.blocking, self.options = machine, blocking, options
        self.forced = dict(options.schedule)
        self.made: dict[Hashable, Decision] = {}
        self.counts: Counter[str] = Counter()

    @property
    def schedule(self) -> Schedule:
        return Schedule(tuple(self.made.values()))

    def trial(self) -> Scheduler:
        """One that decides alike, for passes whose result is thrown away."""
        twin = copy.copy(self)
        twin.made, twin.counts = dict(self.made), Counter(self.counts)
        return twin

    def _record(self, key: Hashable, site: Site, taken: C, ways: Sequence[C], is_legal: Callable[[Choice], bool]) -> C:
        """A forced choice that is not legal is passed over here. `Schedule.misfit` finds it in the finished plan."""
        if key not in self.made:
            self.counts[site.name] += 1
            name = site.name + f"#{self.counts[site.name]}" * (self.counts[site.name] > 1)
            choice = self.forced[name] if name in self.forced and is_legal(self.forced[name]) else taken
            self.made[key] = Decision(name, site.subject, choice, tuple(way for way in ways if way != choice))
        return cast(C, self.made[key].choice)

    def decide(self, site: Site, guess: C, ways: Iterable[C], about: Node | None = None) -> C:
        """A question that comes again is one decision, unless it is `about` another value."""
        listed = tuple(dict.fromkeys([*ways, guess]))
        if len(listed) == 1:
            return guess
        return self._record((site.name, guess, listed, about), site, guess, listed, listed.__contains__)

    def agrees(self, site: Site, guess: bool, about: Node | None = None) -> bool:
        return self.decide(site, "yes" if guess else "no", ("yes", "no"), about) == "yes"

    def step(self, site: Site, loop: Node, found: int, ways: Sequence[int], most: int) -> int:
        """The `ways` are worth a try, but any step up to `most` may be forced, as any may be `found` by a search."""
        if len(ways) <= 1:
            return found
        return self._record(loop, site, found, ways, lambda step: isinstance(step, int) and 1 <= step <= most)
