"""Where the passes get their decisions from.

A pass that could go several ways asks a chooser. The chooser lists the ways, says which it prefers, and hands both to
the scheduler. That takes the way which the caller has forced, or else the preferred one, and writes it down.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeVar

from lowering.decisions import Choice, Decision, Schedule
from lowering.ir.nodes import Node
from lowering.ir.types import Dim
from lowering.machine import Machine
from lowering.options import Options
from lowering.schedule.blocking import Blocking

C = TypeVar("C", bound=Choice)


class Scheduler:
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

    def decide(self, kind: str, subject: str, preferred: C, ways: Iterable[C]) -> C:
        """A question that comes again is one decision. A forced choice that is not among the ways is ignored."""
        listed = tuple(dict.fromkeys([*ways, preferred]))
        if len(listed) == 1:
            return preferred
        question = kind, subject, preferred, listed
        if question not in self.made:
            self.counts[kind] += 1
            name = f"{kind}.{self.counts[kind]}"
            choice = self.forced[name] if self.forced.get(name) in listed else preferred
            self.made[question] = Decision(name, subject, choice, tuple(way for way in listed if way != choice))
        return listed[listed.index(self.made[question].choice)]

    def agrees(self, kind: str, subject: str, preferred: bool) -> bool:
        return self.decide(kind, subject, "yes" if preferred else "no", ("yes", "no")) == "yes"


def described(what: str, length: Dim, node: Node | None = None) -> str:
    """A subject, such as "the fold over 4096 at kernel.py:12"."""
    place = f" at {node.source}" if node is not None and node.source else ""
    return f"{what} over {length if isinstance(length, int) else 'a runtime length'}{place}"
