"""Putting back the jitted calls that no region needed to look into.

Their derivatives then add up in the order that they did. Inlined, a layer norm's cotangents join the residual stream
one by one, and XLA computes that whole chain again for every layer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from intent.importing.graph import Equation, Value


class _Step(Protocol):
    operands: list[Value]
    results: list[Value]


S = TypeVar("S", bound=_Step)


def _can_stand_for(call: Equation, parts: Sequence[Equation], readers: dict[Value, set[object]]) -> bool:
    made = {value for part in parts for value in part.results}
    read = {value for part in parts for value in part.operands}
    hides_nothing = all(value in call.results or readers[value].issubset(parts) for value in made)
    needs_no_more = all(value in read or value.maker is None for value in call.operands)
    only_computes = all(value.maker and call in value.maker.calls for value in call.results)
    return hides_nothing and needs_no_more and only_computes and not call.original.effects


def with_calls_restored(steps: Sequence[S], outputs: Collection[Value]) -> list[S | Equation]:
    readers: dict[Value, set[object]] = defaultdict(set, {value: {None} for value in outputs})
    parts: dict[Equation, list[Equation]] = defaultdict(list)
    entered: set[Equation] = set()
    for step in steps:
        for value in step.operands:
            readers[value].add(step)
        if isinstance(step, Equation):
            for call in step.calls:
                parts[call].append(step)
        else:
            entered.update(call for value in step.results if value.maker for call in value.maker.calls)
    restored = {call for call, own in parts.items() if call not in entered and _can_stand_for(call, own, readers)}

    def outermost(step: S) -> S | Equation:
        return next((call for call in step.calls if call in restored), step) if isinstance(step, Equation) else step

    return list(dict.fromkeys(map(outermost, steps)))
