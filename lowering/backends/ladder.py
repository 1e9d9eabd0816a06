"""The site `blocks`: a back end offers targets from large blocks to small, and the search goes down them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from lowering.decisions import Decision
from lowering.ir.nodes import Program
from lowering.options import Options
from lowering.passes.pipeline import Target
from lowering.schedule.search import Candidate, search

T = TypeVar("T")
Rung: TypeAlias = tuple[Target, T]


def forced_blocks(targets: Sequence[Target], options: Options) -> list[Target]:
    """The one that the schedule names, if it does."""
    return [target for target in targets if str(target.blocking) == dict(options.schedule).get("blocks")][:1]


def descend(
    targets: Sequence[Target], options: Options, judge: Callable[[Target], Candidate[T]], enough: float = math.inf
) -> Candidate[Rung[T]]:
    """Until one fits, and then while smaller blocks are faster, and more than `enough` seconds are left."""
    ladder = forced_blocks(targets, options) or (targets[:1] if options.tile and options.chunk else targets)

    def measure(position: int) -> Candidate[Rung[T]]:
        own = judge(ladder[position])
        return Candidate((ladder[position], own.found), own.seconds, own.flaws, own.fits)

    def below(best: Rung[T]) -> list[range]:
        return [range(ladder.index(best[0]) + 1, len(ladder))]

    return search(measure(0), below, measure, math.inf if options.is_strict else enough)


def with_decision(plan: Program, site: str, subject: str, choice: str, others: Iterable[str]) -> Program:
    """The plan with a choice among whole plans at the head of its schedule. With no other way, there is no site."""
    decision = Decision(site, subject, choice, tuple(others))
    return dataclasses.replace(plan, schedule=plan.schedule.after(decision)) if decision.others else plan


def with_blocks(plan: Program, chosen: Target, targets: Sequence[Target]) -> Program:
    others = (str(target.blocking) for target in targets if target.blocking != chosen.blocking)
    return with_decision(plan, "blocks", "the sizes that all steps start from", str(chosen.blocking), others)
