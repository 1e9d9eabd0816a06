"""Optimal transport with OTT, whose log-sum-exp has a `custom_jvp`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from ott.geometry import costs, grid, pointcloud
from ott.solvers import linear, quadratic
from ott.tools import sinkhorn_divergence, soft_sort

from benchmarks.libraries.program import Program, length, normal


def sinkhorn() -> Program:
    """The entropic cost between two clouds of 2,048 points in 16 dimensions."""

    def loss(x: jax.Array, y: jax.Array) -> jax.Array:
        return linear.solve(pointcloud.PointCloud(x, y, epsilon=2.0)).reg_ot_cost

    return Program(loss, (normal(0, length(2048), 16), normal(1, length(2048), 16) + 0.5))


def divergence() -> Program:
    """The Sinkhorn divergence of two shapes of 1,024 points, at the default regularisation."""

    def loss(x: jax.Array, y: jax.Array) -> jax.Array:
        return sinkhorn_divergence.sinkdiv(x, y)[0]

    return Program(loss, (normal(0, length(1024), 3), normal(1, length(1024), 3, scale=0.5) + 1))


def transported_labels() -> Program:
    """Labels that are carried between clouds of 1,024 points. The plan is differentiated implicitly."""

    def loss(x: jax.Array, y: jax.Array, labels: jax.Array, wanted: jax.Array) -> jax.Array:
        plan = linear.solve(pointcloud.PointCloud(x, y, epsilon=2.0))
        return ((len(y) * plan.apply(labels) - wanted) ** 2).mean()

    n = length(1024)
    return Program(loss, (normal(0, n, 16), normal(1, n, 16), normal(2, n), normal(3, n)))


def gromov_wasserstein() -> Program:
    """The entropic Gromov-Wasserstein cost between 256 points in 3 dimensions and 256 in 8."""

    def loss(x: jax.Array, y: jax.Array) -> jax.Array:
        spaces = (pointcloud.PointCloud(own, scale_cost="mean") for own in (x, y))
        return quadratic.solve(*spaces, epsilon=0.1).reg_gw_cost

    return Program(loss, (normal(0, 256, 3), normal(1, 256, 8)))


def soft_ranks() -> Program:
    """Spearman's loss for 16 lists of 256 scores, whose ranks are found by transport onto a line."""

    def loss(scores: jax.Array, wanted: jax.Array) -> jax.Array:
        return jnp.square((soft_sort.ranks(scores) - wanted) / scores.shape[1]).mean()

    return Program(loss, (normal(0, 16, 256), jnp.argsort(normal(1, 16, 256)).astype(jnp.float32)))


def entropic_map() -> Program:
    """The map between two clouds of 1,024 cells in 32 dimensions moves 4,096 others, whose fates are known."""

    def loss(y: jax.Array, x: jax.Array, others: jax.Array, fates: jax.Array) -> jax.Array:
        potentials = linear.solve(pointcloud.PointCloud(x, y, epsilon=4.0)).to_dual_potentials()
        return ((potentials.transport(others) - fates) ** 2).mean()

    others = normal(2, 4096, 32)
    return Program(loss, (normal(0, 1024, 32) + 0.5, normal(1, 1024, 32), others, others + 0.5))


def image_on_grid() -> Program:
    """The entropic cost between two images of 64 x 64, as masses on a grid, whose kernel is applied axis by axis."""

    def loss(logits: jax.Array, wanted: jax.Array) -> jax.Array:
        geometry = grid.Grid(grid_size=(64, 64), epsilon=0.01)
        return linear.solve(geometry, jax.nn.softmax(logits.ravel()), wanted.ravel()).reg_ot_cost

    distances = jnp.square(jnp.indices((64, 64)) / 64 - 0.4).sum(0)
    return Program(loss, (normal(0, 64, 64, scale=0.5), jax.nn.softmax(-10 * distances, axis=(0, 1))))


def time_warping() -> Program:
    """The barycentre of 16 series of 256 steps in 12 dimensions, under soft dynamic time warping."""
    warping = costs.SoftDTW(gamma=1.0)

    def loss(centre: jax.Array, series: jax.Array) -> jax.Array:
        return jax.vmap(warping, (None, 0))(centre, series).mean() / len(centre)

    series = normal(0, 16, 256, 12, scale=0.1).cumsum(1)
    return Program(loss, (series.mean(0), series))


PROGRAMS = sinkhorn, divergence, transported_labels
FRESH = gromov_wasserstein, soft_ranks, entropic_map, image_on_grid, time_warping
