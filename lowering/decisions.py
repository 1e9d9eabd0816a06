"""A schedule as data: every choice that shaped a plan. None of them changes what the plan computes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

Choice: TypeAlias = int | str
Choices: TypeAlias = tuple[tuple[str, Choice], ...]
"""Some decisions by name, each with the choice that it must take."""
_LINE = re.compile(r"schedule (\w\S*) = (.*?), for (.*); or (.*)")


def _choice(text: str) -> Choice:
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else text


@dataclass(frozen=True)
class Decision:
    name: str
    """Its site's, such as `tile:y[384]`."""
    subject: str
    """What it is about, for people."""
    choice: Choice
    others: tuple[Choice, ...]
    """What else it could have been."""

    @property
    def kind(self) -> str:
        return re.split(r"\W", self.name)[0]

    @property
    def is_step(self) -> bool:
        return self.kind in ("tile", "chunk")

    def __str__(self) -> str:
        return f"schedule {self.name} = {self.choice}, for {self.subject}; or {', '.join(map(str, self.others))}"

    @staticmethod
    def parse(line: str) -> Decision | None:
        found = _LINE.fullmatch(line)
        return found and Decision(found[1], found[3], _choice(found[2]), tuple(map(_choice, found[4].split(", "))))


@dataclass(frozen=True)
class Schedule:
    decisions: tuple[Decision, ...] = ()
    """In the order in which the passes met them. An earlier one may decide which later ones there are."""

    def __iter__(self) -> Iterator[Decision]:
        return iter(self.decisions)

    @property
    def choices(self) -> Choices:
        """What makes the passes build the same plan again."""
        return tuple((decision.name, decision.choice) for decision in self)

    def after(self, *earlier: Decision) -> Schedule:
        return Schedule((*earlier, *self.decisions))

    def changed(self, decision: Decision, choice: Choice) -> Choices:
        """The same choices but one. Unless that is only a step, later sites get new first guesses, to suit it."""
        kept = self.choices if decision.is_step else self.choices[: self.decisions.index(decision)]
        return tuple((dict(kept) | {decision.name: choice}).items())

    def misfit(self, wanted: Choices, owner: str = "this plan") -> str | None:
        """What is wrong with the first of these choices that was not taken."""
        made = {decision.name: decision for decision in self}
        for name, choice in wanted:
            if name not in made:
                return f"the entry '{name}' names no site of {owner}, whose sites are: {', '.join(made) or 'none'}"
            if made[name].choice != choice:
                ways = ", ".join(map(repr, (made[name].choice, *made[name].others)))
                return f"the entry '{name}' cannot be {choice!r}; it can be: {ways}"
        return None
