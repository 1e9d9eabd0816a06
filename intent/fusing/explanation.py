"""What `intent.fuse` did with a function, for people."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from intent.fusing.left import left_by
from intent.fusing.regions import Region, passed_as
from intent.fusing.rewritten import Rewritten
from intent.plans import Plan
from lowering import ops
from lowering.errors import IntentError, Source
from lowering.ir.nodes import postorder

_MOST_COUNTED = {False: 1 << 36, True: 1 << 24}
"""Bytes of pairs whose blocks are counted in a moment: from ranges, and where a mask may have to be computed."""


class Explanation:
    """`plans` has the forward plan of each region, and `declined` the pairs that stay with XLA, the largest first."""

    def __init__(self, rewritten: Rewritten, plans: Sequence[Plan], source: Source | None) -> None:
        """`source` stands in where the user has no line, as in a library's function."""
        left = dict.fromkeys(dataclasses.replace(own, source=own.source or source) for own in left_by(rewritten))
        self._left = sorted(left, key=lambda own: (-own.bytes, not own.are_pairs))
        self.plans, self.schedule = list(plans), rewritten.schedule()
        self.declined = [own for own in self._left if own.are_pairs]
        self._sites, self._regions = rewritten.sites, rewritten.regions

    def _savings(self) -> Iterator[str]:
        saved: dict[str, tuple[float, float, int]] = {}
        for region in self._regions:
            weights = self._sites.planned(region)
            saved[region.site] = weights.plain - weights.fused, weights.plain, region.saved_bytes
        for (gain, plain, size), count in sorted(Counter(saved.values()).items(), key=lambda own: -own[0][0] * own[1]):
            site = next(site for site in saved if saved[site] == (gain, plain, size))
            time = f"and {gain * 1e3:,.2f} of" if gain >= 0 else f"but adds {-gain * 1e3:,.2f} to"
            others = f"; so do {count - 1} more" if count > 2 else "; so does 1 more" * (count - 1)
            time = f", {time} XLA's {plain * 1e3:,.2f} ms" * math.isfinite(gain)  # the reference has no estimate
            memory = f"saves {size / (1 << 20):,.1f} MiB" if size else "saves what follows its products"
            yield f"  {site} {memory}{time}{others}"

    def _lines(self) -> Iterator[str]:
        count, kernels = len(self._regions), len({region.call for region in self._regions})
        declined = f", {len(self.declined)} declined" * bool(self.declined)
        yield f"{self._sites.function}: {_counted(count, 'region')} in {_counted(kernels, 'kernel')}{declined}"
        yield from self._savings()
        left: dict[str, list[str | None]] = {}
        for own in dict.fromkeys([*self._left[:1], *self.declined]):
            left.setdefault(str(own), []).append(own.site)
        for position, (text, sites) in enumerate(left.items()):
            yield f"\n{'also' if position else 'the largest thing that is'} left: {text}"
            yield from [f"  site: {', '.join(filter(None, sites))}"] * any(sites)
        yield from self._details()

    def _details(self) -> Iterator[str]:
        alike: dict[str, dict[str, None]] = {}
        counts: dict[tuple[Any, ...], str] = {}
        for region, plan in zip(self._regions, self.plans):
            if (key := (region.call, *((x.number, x.shape) for x in region.operands))) not in counts:
                counts[key] = _blocks(region, plan)
            sources = (f"{source}: {source.text}" for source in region.sources)
            text = "\n  ".join([f"{plan.backend} back end, taken since {region.reason}", *sources, *plan.notes])
            alike.setdefault(text, {})[f"{region.site}, blocks: {counts[key]}"] = None
        yield from ("\n".join(["", *sites, f"  {text}"]) for text, sites in alike.items())

    def __repr__(self) -> str:
        return "\n".join(self._lines())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def numbers_of(region: Region) -> list[Any]:
    """Those of its inputs that are known without a run, and the shapes of the others."""
    pairs = ((x.number, passed_as(x)) for x in region.operands)
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) if own is None else np.asarray(own, x.dtype) for own, x in pairs]


def _blocks(region: Region, plan: Plan) -> str:
    program = plan.program
    tests = any(getattr(node.op, "blocks", None) is ops.Blocks.TESTED for node in postorder(program.body.roots))
    if region.saved_bytes <= _MOST_COUNTED[tests or bool(program.temporaries)]:
        with contextlib.suppress(IntentError):  # data decide
            return str(Plan(program, numbers_of(region)).blocks)
    return "not counted here; `.plans[k].blocks` counts them"
