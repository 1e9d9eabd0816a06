"""For random predicates, data, lengths and tiles: a skipped block is empty, a full one is full, and results agree."""

import itertools
import operator
import random

import numpy as np
import pytest
from passes.styles import attend, dense, normal

import intent
import intent.language as I


def number(choose, depth):
    """A function of the array module, the two coordinates, a vector of data and a runtime scalar."""
    c = choose.randint(1, 9)
    if not depth:
        return choose.choice([
            lambda xp, i, j, data, s: i, lambda xp, i, j, data, s: j, lambda xp, i, j, data, s: i - j,
            lambda xp, i, j, data, s: j + s, lambda xp, i, j, data, s: data[i], lambda xp, i, j, data, s: data[j],
            lambda xp, i, j, data, s: 2 * j - i + c,
        ])  # fmt: skip
    a, b = number(choose, depth - 1), number(choose, choose.randrange(depth))
    return choose.choice([
        lambda *x: a(*x) // c, lambda *x: a(*x) % (4 * c), lambda *x: abs(a(*x) - c), lambda *x: a(*x) - b(*x),
        lambda *x: x[0].minimum(a(*x), b(*x) + c), lambda *x: x[0].maximum(a(*x), 3 * c), lambda *x: a(*x) * -c + 40,
        lambda *x: a(*x) >> c % 4, lambda *x: a(*x) & c,
    ])  # fmt: skip


def predicate(choose, depth):
    if not depth:
        a, b, c = number(choose, choose.randrange(3)), number(choose, choose.randrange(2)), choose.randint(-6, 12)
        compare = choose.choice([operator.lt, operator.le, operator.ge, operator.gt, operator.eq, operator.ne])
        return lambda *x: compare(a(*x), b(*x) + c)
    p, q = predicate(choose, depth - 1), predicate(choose, choose.randrange(depth))
    return choose.choice(
        [lambda *x: p(*x) & q(*x), lambda *x: p(*x) | q(*x), lambda *x: ~p(*x) & q(*x), lambda *x: p(*x) ^ q(*x)]
    )


@intent.kernel
def masked(
    q: I.In[I.f32, ("Q", "D")],
    k: I.In[I.f32, ("K", "D")],
    v: I.In[I.f32, ("K", "D")],
    data: I.In[I.i32, ("L",)],
    s: I.i32,
    out: I.Out[I.f32, ("Q", "D")],
    MASK: I.Constexpr,
):
    out[...] = attend(q, k, v, lambda i, j: MASK(I, i, j, data, s) & (i + j >= 0))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_blocks_are_what_the_plan_says(seed):
    choose = random.Random(seed)
    Q, K, tile, chunk = choose.randint(9, 60), choose.randint(9, 60), choose.randint(2, 8), choose.randint(2, 8)
    data, s = np.array([choose.randrange(6) for _ in range(60)], np.int32), choose.randint(-9, 9)
    data, mask = np.sort(data) if seed % 2 else data, predicate(choose, seed % 3)
    visible = np.broadcast_to(mask(np, np.arange(Q)[:, None], np.arange(K)[None], data, s), (Q, K))
    q, k, v = normal((Q, 4), (K, 4), (K, 4))
    kernel = masked.options(backend="xla" if seed % 6 == 0 else "native", tile=tile, chunk=chunk)

    blocks = kernel.lower(q, k, v, data, s, mask).blocks
    boxes = [visible[i : i + tile, j : j + chunk] for i, j in itertools.product(range(0, Q, tile), range(0, K, chunk))]
    if blocks.skipped + blocks.full + blocks.mixed:  # a mask that is false at compile time leaves no fold
        assert blocks.skipped + blocks.full + blocks.mixed == len(boxes)
    assert blocks.skipped <= sum(not box.any() for box in boxes)

    # Every weight is positive, so a wrongly skipped or unmasked element would show. So would an unseen value.
    unseen = ~visible.any(0)[:, None]
    found = kernel(q, np.where(unseen, np.nan, k), np.where(unseen, np.inf, v), data, s, mask)
    np.testing.assert_allclose(found, dense(q, k, v, visible), atol=2e-6)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_values_that_are_not_finite_reach_only_the_rows_that_see_them(backend):
    q, k, v = (np.array(x) for x in normal(*[(20, 4)] * 3))
    v[5, 0], v[9, 0], v[11, 1], v[13, 2] = np.inf, -np.inf, np.nan, -np.inf
    arguments = q, k, v, np.zeros(1, np.int32), 0, lambda xp, i, j, data, s: j <= i
    found = masked.options(backend=backend, tile=8, chunk=8)(*arguments)
    np.testing.assert_allclose(found, masked.options(backend="reference")(*arguments), atol=1e-6)
    assert np.isposinf(found[5:9, 0]).all() and np.isnan(found[9:, 0]).all() and np.isfinite(found[:5]).all()
