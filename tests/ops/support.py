"""The table of exceptions of docs/operators.md. Rewrite it with `PYTHONPATH=.:tests python -m ops.support`."""

from pathlib import Path

import jax
import jax.numpy as jnp
from ops.table import ROWS, Ops

from lowering.errors import Unsupported

BACKENDS = ("xla", "native", "gpu", "tpu")
PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
HEADER = "| operator | back end | runs as |\n|---|---|---|\n"
WHOLE, FORWARD_ONLY, FALLBACK = "yes", "gradient on XLA", "XLA"


def with_gradients(function, row):
    """A function of the row's arrays that gives the value and, where it is a float, one gradient for each float."""

    def both(*arrays):
        def of_floats(*floats):
            replaced = dict(zip(row.floats, floats))
            return function(*(replaced.get(k, x) for k, x in enumerate(arrays)))

        value, pull_back = jax.vjp(of_floats, *(arrays[k] for k in row.floats))
        weights = jnp.cos(jnp.arange(value.size, dtype=jnp.float32)).reshape(value.shape)
        return value, *pull_back(weights.astype(value.dtype))

    return both


def is_differentiable(row):
    value = jax.eval_shape(lambda *arrays: row.call(Ops("reference"), *arrays), *row.arrays)
    return bool(row.floats) and jnp.issubdtype(value.dtype, jnp.floating)


def lowered(row, backend, gradients=True):
    """What the back end supports of a row, and that much of it, lowered."""

    def forward(*arrays):
        return row.call(Ops(backend), *arrays)

    attempts = [lambda *arrays: (forward(*arrays),)]
    if gradients and is_differentiable(row):
        attempts.insert(0, with_gradients(forward, row))
    for status, attempt in zip((WHOLE, FORWARD_ONLY), attempts):
        try:
            return status, jax.jit(attempt).lower(*row.arrays)
        except Unsupported:
            continue
    return FALLBACK, None


def exceptions():
    lines = PAGE.read_text().partition(HEADER)[2].splitlines()
    return {(name, backend): status for name, backend, status in (line[2:-2].split(" | ") for line in lines)}


if __name__ == "__main__":
    found = [(name, backend, lowered(row, backend)[0]) for name, row in ROWS.items() for backend in BACKENDS]
    lines = [f"| {' | '.join(cells)} |\n" for cells in found if cells[2] != WHOLE]
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(lines))
