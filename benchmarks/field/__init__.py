"""Programs from across the field, written as a user would write them, each beside its best peers."""

from benchmarks.field import algebra, pairwise, scans, sparse, statistics, stencils
from benchmarks.field.entry import Entry
from benchmarks.harness import Rows, Settings


def entries(settings: Settings) -> list[Entry]:
    families = sparse, stencils, scans, statistics, algebra, pairwise
    return [entry for family in families for entry in family.entries(settings)]


def rows(settings: Settings) -> Rows:
    for entry in entries(settings):
        yield from entry.rows(settings)
