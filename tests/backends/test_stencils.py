"""Time steps of stencils, and indices that are affine in pieces, against NumPy."""

import re

import jax
import numpy as np
import pytest
from backends.instructions import assembly

import intent
import intent.language as I
from lowering.backends.native import backend, engine
from lowering.cpus import CPUS

F = I.f32
RUNNABLE = [name for name, cpu in CPUS.items() if engine.runs_here(cpu)] or ["cpu"]
GRID = 301, 333


def whole_numbers(*shapes):
    generator = np.random.default_rng(0)
    return [generator.integers(-9, 10, shape).astype(np.float32) for shape in shapes]


def around(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def heat(u, v, t):
    u[1:-1, 1:-1] = around(u) / 4


def heat_with_walls(u, v, t):
    u[1:-1, 1:-1] = around(u) / 4
    u[0, :] = u[1, :] + v[t, :]


def in_turns(u, v, t):
    u[1:, :] = u[:-1, :] - v[1:, :]
    u[:, :-1] = u[:, 1:] / 2


def wave(u, v, t):
    new = around(u) / 2 - v[1:-1, 1:-1]
    v[...] = u[...]
    u[1:-1, 1:-1] = new


def fields(u, v, t):
    u[1:, :] = u[1:, :] - (v[1:, :] - v[:-1, :]) / 2
    v[:-1, :] = v[:-1, :] - (u[1:, :] - u[:-1, :]) / 2


def stepping(step, fixed=None):
    @intent.kernel
    def steps(u: I.InOut[F, GRID], v: I.InOut[F, GRID], count: I.i32):
        for t in range(1, count if fixed is None else fixed):
            step(u, v, t)

    return steps


def check_steps(kernel, step, count):
    u, v = whole_numbers(GRID, GRID)
    found = np.array(kernel(u, v, count))
    for t in range(1, count):
        step(u, v, t)
    np.testing.assert_array_equal(found, (u, v))


@pytest.mark.parametrize("step", [heat, heat_with_walls, in_turns, wave, fields])
def test_any_number_of_steps(step):
    kernel = stepping(step)
    for count in (-2, 1, 2, 3, 6, 44):
        check_steps(kernel, step, count)


@pytest.mark.parametrize(("step", "count"), [(heat, 4), (heat, 5), (wave, 2), (heat_with_walls, 4)])
def test_a_fixed_number_of_steps(step, count):
    check_steps(stepping(step, count), step, count)


@intent.kernel
def life(first: I.In[I.i8, GRID], last: I.Out[I.i8, GRID], count: I.i32):
    i, j = (I.indices(I.domain(0, n)) for n in GRID)
    cells = first[...]
    for _ in range(count):
        total = sum(cells[(i + a) % GRID[0], :][:, (j + b) % GRID[1]] for a in (-1, 0, 1) for b in (-1, 0, 1))
        cells = I.cast((total == 3) | ((total == 4) & (cells == 1)), I.i8)
    last[...] = cells


def test_a_carried_grid_that_wraps_around():
    cells = (whole_numbers(GRID)[0] > 2).astype(np.int8)
    found = life(cells, 3)
    assert "carry" not in str(life.lower(cells, 3))
    for _ in range(3):
        total = sum(np.roll(cells, (a, b), (0, 1)) for a in (-1, 0, 1) for b in (-1, 0, 1))
        cells = (total == 3) | ((total == 4) & (cells == 1))
    np.testing.assert_array_equal(found, cells)


def test_a_long_row_that_one_storing_loop_hands_to_another():
    @intent.kernel
    def totals(x: I.In[F, (4, 4, 200)], y: I.Out[F, (4, 4)], count: I.i32):
        row = I.zeros((200,), F)
        for i in range(count):
            for j in range(count):
                row = row + x[i, j]
                y[i, j] = row.sum()

    (x,) = whole_numbers((4, 4, 200))
    np.testing.assert_array_equal(totals(x, 4).ravel(), x.sum(2).cumsum())


PLACES = {
    "halves": lambda xp, d, n, shift: (d + n // 2) % n,
    "before": lambda xp, d, n, shift: (d - 1) % n,
    "clamped": lambda xp, d, n, shift: xp.minimum(d + 3, n - 1),
    "mirrored": lambda xp, d, n, shift: abs(d - 2),
    "pairs": lambda xp, d, n, shift: d ^ 1,
    "doubled": lambda xp, d, n, shift: d // 2,
    "rolled": lambda xp, d, n, shift: (d + shift) % n,
}


def picking(place, rows, n):
    @intent.kernel
    def picked(x: I.In[F, (rows, n)], y: I.Out[F, (rows, n)], shift: I.i32):
        y[...] = 2 * x[...] + x[:, place(I, I.indices(I.domain(0, n)), n, shift)]

    return picked


@pytest.mark.parametrize(
    ("name", "n", "target"),
    [(name, n, RUNNABLE[(j + k) % len(RUNNABLE)]) for j, name in enumerate(PLACES) for k, n in enumerate((330, 5000))],
)
def test_indices_in_pieces_and_their_gradients(name, n, target):
    x, weights = whole_numbers((19, n), (19, n))
    kernel, places = picking(PLACES[name], 19, n).options(target=target), PLACES[name](np, np.arange(n), n, -37)
    found, backward = jax.vjp(lambda x: kernel(x, -37), x)
    np.testing.assert_array_equal(found, 2 * x + x[:, places])
    expected = 2 * weights
    np.add.at(expected, (slice(None), places), weights)
    np.testing.assert_array_equal(backward(weights)[0], expected)


@pytest.mark.parametrize("name", [name for name in PLACES if name != "rolled"])
def test_known_pieces_need_no_gather(name):
    plan = picking(PLACES[name], 64, 330).options(target="avx512").lower(*whole_numbers((64, 330)), 0)
    ((_, code),) = backend.code(plan.program)
    assert "gather" not in code.text and re.search(r"vaddps.*zmm", assembly(code.text, CPUS["avx512"]))
