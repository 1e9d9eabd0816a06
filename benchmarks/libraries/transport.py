"""Optimal transport with OTT, whose log-sum-exp has a `custom_jvp`."""

from __future__ import annotations

import jax
from ott.geometry import pointcloud
from ott.solvers import linear
from ott.tools import sinkhorn_divergence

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


PROGRAMS = sinkhorn, divergence, transported_labels
