"""Why pairs stay with XLA, and what the user could write instead."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Advice(StrEnum):
    RESPELL = "spell that step with the primitives that docs/fuse.md lists, or reduce the pairs before it"
    RETURN_LESS = "return what is computed from them, or fuse the function that computes it"
    SHOW_LESS = "give it a sum or a maximum of them"
    REDUCE_INSIDE = "reduce the pairs inside it, or call the plain function"
    FUSE_INSIDE = "fuse the function that you pass to it"
    PREFER_MEMORY = "pass prefer='memory' if you would pay in time"
    UNFORCE = "drop its entry"
    LEAVE = "leave them"
    PICK = "pick from the pairs with take_along_axis, and take squared lengths as (x * x).sum(1)"
    SHORTEN = "shorten the formula, or compute what depends on one side alone before the two meet"
    COMPUTE_INSIDE = "compute that array from small ones, inside the fused function"


class Reason(NamedTuple):
    text: str
    advice: Advice = Advice.RESPELL


class TooLong(Exception):
    """A kernel would take too long to compile."""
