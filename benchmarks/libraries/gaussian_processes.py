"""Gaussian processes and other uses of their kernels. GPJax and tinygp ask their users for f64."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import gpjax
import jax
import jax.numpy as jnp
import lineax
import paramax
import tinygp

from benchmarks.libraries.program import Program, length, normal

NEEDS_F64 = True


def _data(points: int, dimensions: int) -> tuple[jax.Array, jax.Array]:
    x = normal(0, points, dimensions)
    return x, jnp.sin(x.sum(1)) + normal(1, points, scale=0.3)


def _kernel(logs: jax.Array) -> tinygp.kernels.Kernel:
    return jnp.exp(logs[0]) * tinygp.kernels.ExpSquared(jnp.exp(logs[1]))


def exact_likelihood() -> Program:
    """tinygp: the marginal likelihood of 1,024 points, by a Cholesky factor of all their pairs."""

    def loss(logs: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return -tinygp.GaussianProcess(_kernel(logs), x, diag=jnp.exp(logs[2])).log_probability(y)

    return Program(loss, (jnp.array([0.0, 0.0, -1.0]), *_data(length(1024), 3)))


def sparse_regression() -> Program:
    """GPJax: the collapsed bound for 10,000 points, with 128 inducing points."""
    x, y = _data(length(10_000, 1100), 4)
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=gpjax.kernels.Matern52())
    family = gpjax.variational_families.CollapsedVariationalGaussian(
        prior * gpjax.likelihoods.Gaussian(), normal(2, 128, 4)
    )

    def loss(family: Any, data: gpjax.Dataset) -> jax.Array:
        return -gpjax.objectives.collapsed_elbo(paramax.unwrap(family), data)

    return Program(loss, (family, gpjax.Dataset(x, y[:, None])), eqx.filter_value_and_grad)


def conjugate_gradients() -> Program:
    """tinygp and JAX's `cg`, a `custom_linear_solve`: the error on 256 held-out points of a fit to 2,048."""

    def loss(logs: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        kernel, known = _kernel(logs), x[256:]
        gram = kernel(known, known) + tinygp.noise.Diagonal(jnp.full(len(known), jnp.exp(logs[2])))
        weights, _ = jax.scipy.sparse.linalg.cg(lambda v: gram @ v, y[256:], tol=1e-6)
        return jnp.square(kernel(x[:256], known) @ weights - y[:256]).mean()

    return Program(loss, (jnp.array([-1.0, 0.0, 0.0]), *_data(length(2304, 556), 3)))


def lineax_solve() -> Program:
    """tinygp and Lineax's `CG`: the term of the likelihood that measures the fit to 2,048 points."""

    def loss(logs: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        gram = _kernel(logs)(x, x) + jnp.exp(logs[2]) * jnp.eye(len(x))
        operator = lineax.MatrixLinearOperator(gram, lineax.positive_semidefinite_tag)
        return y @ lineax.linear_solve(operator, y, lineax.CG(rtol=1e-6, atol=1e-6)).value / 2

    return Program(loss, (jnp.array([-1.0, 0.0, 0.0]), *_data(length(2048), 3)))


def mean_discrepancy() -> Program:
    """GPJax: the maximum mean discrepancy of two samples of 2,048 points in 8 dimensions."""
    kernel = paramax.unwrap(gpjax.kernels.RBF(lengthscale=3.0))

    def loss(x: jax.Array, y: jax.Array) -> jax.Array:
        within, between, others = (kernel.cross_covariance(a, b).mean() for a, b in ((x, x), (x, y), (y, y)))
        return within - 2 * between + others

    return Program(loss, (normal(0, length(2048), 8), normal(1, length(2048), 8) + 0.5))


def variational_classifier() -> Program:
    """GPJax: the bound of a classifier on a batch of 4,096 points in 8 dimensions, with 256 inducing points."""
    x, y = _data(4096, 8)
    kernel = gpjax.kernels.Matern32(lengthscale=jnp.full(8, 2.0))
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Constant(), kernel=kernel)
    family = gpjax.variational_families.WhitenedVariationalGaussian(
        prior * gpjax.likelihoods.Bernoulli(), normal(2, 256, 8), normal(3, 256, 1), 0.5 * jnp.eye(256)
    )

    def loss(family: Any, data: gpjax.Dataset) -> jax.Array:
        return -gpjax.objectives.elbo(paramax.unwrap(family), data)

    return Program(loss, (family, gpjax.Dataset(x, (y[:, None] > 0).astype(x.dtype))), eqx.filter_value_and_grad)


def sampled_improvement() -> Program:
    """GPJax: the improvement at 4,096 starts, in 8 functions drawn by 512 Fourier features from a fit to 512."""
    x, y = _data(512, 6)
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=gpjax.kernels.RBF(n_dims=6))
    posterior = paramax.unwrap(prior * gpjax.likelihoods.Gaussian(0.3)).condition(gpjax.Dataset(x, y[:, None]))
    draws = posterior.sample_approx(8, jax.random.key(0), num_features=512)
    return Program(lambda starts: -jax.nn.softplus(draws(starts) - y.max()).mean(), (normal(2, 4096, 6),))


def leave_one_out() -> Program:
    """GPJax: the probability of each of 768 points given the others, under a periodic plus a rational kernel."""
    x, y = _data(768, 2)
    kernel = gpjax.kernels.Periodic(period=6.0) + gpjax.kernels.RationalQuadratic(lengthscale=jnp.ones(2))
    model = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=kernel) * gpjax.likelihoods.Gaussian(0.3)

    def loss(model: Any, data: gpjax.Dataset) -> jax.Array:
        return -gpjax.objectives.conjugate_loocv(paramax.unwrap(model), data)

    return Program(loss, (model, gpjax.Dataset(x, y[:, None])), eqx.filter_value_and_grad)


PROGRAMS = exact_likelihood, sparse_regression, conjugate_gradients, lineax_solve, mean_discrepancy
FRESH = variational_classifier, sampled_improvement, leave_one_out
