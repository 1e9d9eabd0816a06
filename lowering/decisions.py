"""A schedule as data: every choice that shaped a plan. None of them changes what the plan computes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

Choice: TypeAlias = int | str
Choices: TypeAlias = tuple[tuple[str, Choice], ...]
"""Some decisions by name, each with the choice that it must take."""
_LINE = re.compile(r"schedule (\w+\.\d+) = (.*?), for (.*); or (.*)")


def _choice(text: str) -> Choice:
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else text


@dataclass(frozen=True)
class Decision:
    name: str
    """Its kind and its number among those of that kind, such as `step.2`."""
    subject: str
    """What it is about, for people."""
    choice: Choice
    others: tuple[Choice, ...]
    """What else it could have been."""

    @property
    def kind(self) -> str:
        return self.name.partition(".")[0]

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

    def changed(self, name: str, choice: Choice) -> Choices:
        """The same choices but one. Unless that is only a step, later decisions are left to the choosers again, since
        their names may then mean other loops."""
        names = [decision.name for decision in self]
        kept = self.choices if name.startswith("step.") else self.choices[: names.index(name)]
        return tuple((dict(kept) | {name: choice}).items())
