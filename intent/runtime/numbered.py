"""The migration of a tuning record of version 1, whose schedule numbers the sites of each kind: `axis.1`, `step.3`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator

from lowering.backends import dispatch
from lowering.decisions import Choices, Decision, Schedule
from lowering.ir.nodes import Program
from lowering.options import Options


def _numbered(schedule: Schedule) -> Iterator[tuple[str, Decision]]:
    """Sites with one subject and the same ways shared a number."""
    names: dict[Hashable, str] = {}
    counts = Counter[str]()
    for decision in schedule:
        kind = "step" if decision.is_step else decision.kind
        key = kind, decision.subject, decision.is_step or frozenset((decision.choice, *decision.others))
        if key not in names:
            counts[kind] += 1
            names[key] = f"{kind}.{counts[kind]}"
        yield names[key], decision


def by_site(program: Program, options: Options) -> Choices:
    """The whole schedule that the numbered one of the options leads to, and then any entries that found no site.

    Each choice may change which sites come after it, so they are forced one at a time.
    """
    old = dict(options.schedule)
    forced = dict(old)
    while True:
        schedule = dispatch.make_plan(program, dataclasses.replace(options, schedule=tuple(forced.items()))).schedule
        sites = [(name, decision) for name, decision in _numbered(schedule) if name in old]
        waiting = [(own.name, old[name]) for name, own in sites if own.choice != old[name] and own.name not in forced]
        if not waiting:
            taken = {name for name, decision in sites if decision.choice == old[name]}
            return (*schedule.choices, *(entry for entry in old.items() if entry[0] not in taken))
        forced.update(waiting[:1])
