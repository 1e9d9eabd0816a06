"""Distances are as accurate as the plain formula's, wherever the points lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import intent
from intent import nn
from intent.nn import neighbors, pairwise
from tests.nn.dense import normal

pytestmark = pytest.mark.slow
X, Y = normal((150, 8), (300, 8))


def apart(points, distance):
    return points + np.float32(distance) * (np.arange(len(points)) % 2)[:, None].astype(np.float32)


def replaced(points, rows, value):
    points = points.copy()
    points[rows] = value
    return points


LAYOUTS = {
    "one cloud": (X, Y),
    "far from the origin": (X + 1e4, Y + 1e4),
    **{f"clusters {distance} apart": (apart(X, distance), apart(Y, distance)) for distance in (10, 100, 1e3, 1e5)},
    "an outlier": (X, replaced(Y, 7, 1e9)),
    "squares that overflow": (X, replaced(Y, slice(5), 1e30)),
    "points at infinity": (X, replaced(Y, slice(200, None), np.inf)),
    "nearly all at infinity": (X, replaced(Y, slice(2, None), -np.inf)),
    "a grid": (np.round(X), np.round(Y)),
    "tiny": (X * 1e-15, Y * 1e-15),
}


def squares(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(axis=2)


@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_neighbours(layout, k):
    with np.errstate(over="ignore"):
        expected = squares(*LAYOUTS[layout])
    distances, indices = nn.nearest_neighbors(*LAYOUTS[layout], k)
    assert_array_equal(indices, expected.argsort(axis=1, kind="stable")[:, :k])
    assert_allclose(distances, np.sort(expected, axis=1)[:, :k], rtol=1e-6)


def test_a_nan_is_the_nearest():
    _, indices = nn.nearest_neighbors(replaced(X, 0, np.nan), replaced(Y, 9, np.nan))
    assert_array_equal(indices[:, 0], [0] + [9] * 149)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logsumexp(layout):
    with jax.enable_x64():
        expected = np.asarray(jax.nn.logsumexp(-squares(*map(np.float64, LAYOUTS[layout])), axis=1))
    assert_allclose(nn.pairwise_logsumexp(*LAYOUTS[layout]), expected, rtol=3e-6, atol=3e-6)


@pytest.mark.parametrize("layout", ["one cloud", "clusters 100000.0 apart"])
def test_derivatives_of_a_logsumexp(layout):
    def derivatives(function):
        gradients = jax.grad(lambda *points: function(*points).sum(), (0, 1))(*LAYOUTS[layout])
        return *gradients, jax.jvp(function, LAYOUTS[layout], (X, Y))[1]

    plain = derivatives(lambda x, y: jax.nn.logsumexp(-squares(x, y), axis=1))
    for found, expected in zip(derivatives(nn.pairwise_logsumexp), plain):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_a_batch_of_which_one_has_clusters():
    x, y = (np.stack([points, apart(points, 1e5)]) for points in (X, Y))
    found = jax.grad(lambda x: jax.vmap(nn.pairwise_logsumexp)(x, y).sum())(x)
    expected = jax.grad(lambda x: jax.nn.logsumexp(-jax.vmap(squares)(x, y), axis=2).sum())(x)
    assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert_array_equal(jax.vmap(nn.nearest_neighbors)(x, y)[1][..., 0], jax.vmap(squares)(x, y).argmin(2))


@pytest.mark.parametrize("width", [8, 64])
def test_ordinary_points_need_only_the_contraction(width):
    x, y = map(jnp.asarray, normal((512, width), (1024, width)))
    kernels = neighbors.least_bounds, neighbors.distances_to, lambda x, y, is_proved, _: is_proved
    assert neighbors._by_candidates(x, y.at[900:].set(np.inf), 1, 2, kernels).mean() > 0.99
    assert pairwise._quickly(pairwise.logsumexp_over_pairs, x, y, jnp.zeros(1024), np.float32(1))[1]


def test_a_fused_function_keeps_its_differences():
    x, y = apart(np.tile(X, (2, 1)), 1e3), apart(np.tile(Y, (2, 1)), 1e3)
    fused = intent.fuse(lambda x, y: squares(x, y).min(axis=1))
    assert fused.explain(x, y).plans
    assert_allclose(fused(x, y), squares(x, y).min(axis=1), rtol=1e-6)


def test_only_rows_that_are_not_proved_are_searched_again():
    plan = neighbors.search_again.lower(X, Y, np.ones(150, bool), np.zeros((150, 1), np.int32))
    before, branch, _ = str(plan).partition("if ~")
    assert branch and "sum(" not in before
