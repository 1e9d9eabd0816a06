"""Programs of every kind of loop, written as a user would write them, each beside its strongest peers."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

from benchmarks.harness import Rows, Settings
from benchmarks.suite import (
    attention,
    layouts,
    loops,
    monoids,
    norms,
    pairs,
    products,
    reductions,
    scans,
    sorting,
    sparse,
    stencils,
    variants,
)
from benchmarks.suite.entry import Entry

_FILES = products, pairs, stencils, sparse, reductions, monoids, norms, scans, sorting, layouts, loops


def entries(settings: Settings) -> list[Entry]:
    """Of every kind but attention."""
    return [entry for file in _FILES for entry in file.entries(settings)]


def rows_of(file: ModuleType, settings: Settings) -> Rows:
    for entry in file.entries(settings):
        yield from entry.rows(settings)


def _attention_rows(settings: Settings) -> Rows:
    yield from attention.rows(settings)
    yield from rows_of(variants, settings)
    if settings.with_peers:
        yield from variants.cost_rows(settings)


KINDS: dict[str, Callable[[Settings], Rows]] = {
    "attention": _attention_rows,
    **{file.__name__.rpartition(".")[2]: partial(rows_of, file) for file in _FILES},
}
