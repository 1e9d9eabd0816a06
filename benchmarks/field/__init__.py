"""Programs from across the field, written as a user would write them, each beside its best peers."""

from benchmarks.field import algebra, pairwise, scans, sparse, statistics, stencils
from benchmarks.harness import Rows, Settings


def rows(settings: Settings) -> Rows:
    for family in (sparse, stencils, scans, statistics, algebra, pairwise):
        for entry in family.entries(settings):
            yield from entry.rows(settings)
