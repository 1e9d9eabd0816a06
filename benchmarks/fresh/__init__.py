"""Sets of ten programs of the suite's kinds, each written and first measured before the compiler had seen it."""

from collections.abc import Callable
from functools import partial

from benchmarks.fresh import fifth, first, fourth, second, seventh, sixth, third
from benchmarks.harness import Rows, Settings
from benchmarks.suite import rows_of

SETS: dict[str, Callable[[Settings], Rows]] = {
    file.__name__.rpartition(".")[2]: partial(rows_of, file)
    for file in (first, second, third, fourth, fifth, sixth, seventh)
}
