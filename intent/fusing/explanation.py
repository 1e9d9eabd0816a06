"""What `intent.fuse` did with a function, for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from intent.fusing.regions import Region
from intent.fusing.rewritten import Declined
from intent.plans import Plan
from lowering.errors import IntentError


class Explanation:
    """`plans` has the forward plan of each region, and `declined` the pairs that stay with XLA, with the reasons."""

    def __init__(
        self, name: str, regions: Sequence[Region], plans: Sequence[Plan], declined: Sequence[Declined]
    ) -> None:
        self.plans, self.declined = list(plans), list(declined)
        self._name, self._regions = name, regions

    def _lines(self) -> Iterator[str]:
        count, kernels = len(self._regions), len({region.call for region in self._regions})
        taken = f"{_counted(count, 'region')} in {_counted(kernels, 'kernel')}"
        yield f"{self._name}: {taken}, {len(self.declined)} declined"
        for text, times in Counter(map(_described, self._regions, self.plans)).items():
            yield f"\n{'a region' if times == 1 else f'{times} regions, each'} {text}"
        if self.declined:
            yield ""
        yield from map(str, self.declined)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__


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
