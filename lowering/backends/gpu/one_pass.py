"""The choices that run a scan in one pass: each tile carries its own slice of the state, and so none is stored.

The tiles repeat whatever does not depend on the slice, so first guesses prefer summaries, states and outputs.
"""

from __future__ import annotations

import re

from lowering.decisions import Choices, Schedule


def cut_of_state(schedule: Schedule) -> Choices:
    """The cut that a plan with one staged scan has declined, of an axis that its state and outputs share."""
    if [own.choice for own in schedule if own.kind == "states"] != ["yes"]:
        return ()
    for own in schedule:
        if own.kind == "states":
            break
        if own.kind == "axis" and own.choice == "whole":
            return tuple((own.name, way) for way in own.others if re.fullmatch(r"cut \d+", str(way)))[:1]
    return ()


def kept_together(schedule: Schedule) -> Choices:
    """Given that cut: the state stays in its outputs' stage, at the tile that fills the cores."""
    together = tuple((own.name, "whole") for own in schedule if own.kind == "axis" and own.choice == "apart")
    return together and together + tuple((own.name, own.choice) for own in schedule if own.kind == "tile")[:1]


def unstaged(schedule: Schedule) -> Choices:
    return tuple((own.name, "no") for own in schedule if own.kind == "states")
