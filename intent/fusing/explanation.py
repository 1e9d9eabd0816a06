"""What `intent.fuse` did with a function, for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from intent.fusing.regions import Region
from intent.fusing.rewritten import Rewritten
from intent.plans import Plan
from lowering.errors import IntentError


class Explanation:
    """`plans` has the forward plan of each region, and `declined` the pairs that stay with XLA, with the reasons."""

    def __init__(self, rewritten: Rewritten, plans: Sequence[Plan]) -> None:
        self.plans, self.declined, self.schedule = list(plans), rewritten.declined, rewritten.schedule()
        self._name, self._regions = rewritten.sites.function, rewritten.regions

    def _lines(self) -> Iterator[str]:
        count, kernels = len(self._regions), len({region.call for region in self._regions})
        taken = f"{_counted(count, 'region')} in {_counted(kernels, 'kernel')}"
        yield f"{self._name}: {taken}, {len(self.declined)} declined"
        alike: dict[str, list[str]] = {}
        for region, plan in zip(self._regions, self.plans):
            alike.setdefault(_described(region, plan), []).append(region.site)
        yield from (f"\n{', '.join(sites)} {text}" for text, sites in alike.items())
        yield from (f"\n{own}" for own in self.declined)

    def __repr__(self) -> str:
        return "\n".join(self._lines())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _described(region: Region, plan: Plan) -> str:
    try:
        blocks = str(plan.blocks)
    except IntentError:
        blocks = "which are skipped depends on the values"
    lines = [
        f"on the {plan.backend} back end, that no longer holds {region.saved_bytes / (1 << 20):,.1f} MiB of pairs",
        *(f"{source}: {source.text}" for source in region.sources),
        f"taken since {region.reason}",
        f"blocks: {blocks}",
        *plan.notes,
    ]
    return "\n  ".join(lines)
