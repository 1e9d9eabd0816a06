"""Work and memory grow no faster than the program does: chains of stencils, long masks, ragged gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import intent
import intent.language as I
from lowering import cpus

F = I.f32


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def smoothed(xp, u, steps):
    for _ in range(steps):
        around = xp.pad(u, ((1, 1), (1, 1)))
        u = xp.tanh(u + 0.1 * (around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:] - 4 * u))
    return u


@intent.kernel
def chain(x: I.In[F, ("H", "W")], y: I.Out[F, ("H", "W")], STEPS: I.Constexpr[int]):
    y[:, :] = smoothed(I, x[:, :], STEPS)


@pytest.mark.parametrize("target", ["avx2", "h100", "tpu"])
def test_each_stencil_of_a_chain_is_computed_once(target):
    assert (
        str(chain.options(target=target).lower(jax.ShapeDtypeStruct((1024, 1024), jnp.float32), 6)).count("tanh(") == 6
    )


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_chain_of_stencils_and_its_gradient(backend):
    x, kernel = normal(203, 301), chain.options(backend=backend)
    found, expected = (jax.vjp(function, x) for function in (lambda x: kernel(x, 4), lambda x: smoothed(jnp, x, 4)))
    assert_allclose(found[0], expected[0], atol=1e-5)
    assert_allclose(found[1](x), expected[1](x), atol=1e-4)


def test_the_second_derivative_of_a_chain_of_stencils():
    def second(function):
        return jax.grad(lambda x: (jax.grad(lambda x: (function(x) ** 2).sum())(x) ** 2).sum())(normal(203, 301))

    assert_allclose(second(lambda x: chain(x, 2)), second(lambda x: smoothed(jnp, x, 2)), atol=1e-3)


@pytest.mark.parametrize("guard", ["data", "place", "branch", "loop"])
def test_a_masked_nan_stays_out_of_the_gradient_of_a_stencil(guard):
    @intent.kernel
    def masked(x: I.In[F, ("H", "W")], y: I.Out[F, (198, 300)], count: I.i32):
        u = I.tanh(I.sqrt(x[:, :])) * I.exp(I.sin(x[:, :]))
        total, v = u[:-2] + u[1:-1] + u[2:], x[1:-1]
        if guard == "data":
            v = I.select((x[:-2] > 0) & (v > 0) & (x[2:] > 0), total, 0.0)
        elif guard == "place":
            v = I.select(I.arange(198)[:, None] < 20, 0.0, I.concatenate([total[:, 9:], total[:, :9]], 1))
        elif guard == "branch":
            v = total if count > 0 else v
        else:
            for _ in range(count):
                v = v * total
        y[:, :] = v

    x = np.abs(normal(200, 300)) + 0.1
    x[5:9] = -1
    assert np.isfinite(jax.grad(lambda x: masked(x, 0).sum())(x)).all()


@pytest.mark.parametrize(
    "read",
    [
        lambda u, ids: u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:],
        lambda u, ids: u[:-3, 2:] + u[1:-2, 2:] + u[2:-1, 2:] + I.stop_gradient(u)[3:, 2:],
        lambda u, ids: (u[:-2] + u[1:-1] + u[2:])[:, :-1],
        lambda u, ids: u[ids],
    ],
    ids=["corners", "stopped", "cropped", "looked up"],
)
def test_a_nan_that_nothing_reads_stays_out_of_the_gradient(read):
    def function(x, ids):
        return read(I.tanh(I.sqrt(x[:, :])) * I.exp(I.sin(x[:, :])), ids[:])

    @intent.kernel
    def partly(x: I.In[F, ("H", "W")], ids: I.In[I.i32, ("N",)], y: I.Out[F, ()]):
        y[()] = I.reduce.sum(function(x, ids))

    x, ids = np.abs(normal(200, 300)) + 0.1, np.arange(2000, dtype=np.int32) % 199
    x[-1, -1] = -1
    assert np.isfinite(jax.grad(partly)(x, ids)).all()


@pytest.mark.parametrize(
    "step",
    [
        lambda u: smoothed(I, u, 1),
        lambda u: I.tanh(u[:-1, :-1] + u[1:, :-1] + u[:-1, 1:] + u[1:, 1:]),
        lambda u: I.tanh(u[(I.arange(u.shape[0]) + 1) % u.shape[0]] + u[(I.arange(u.shape[0]) + 5) % u.shape[0]]),
    ],
    ids=["padded", "cropped", "wrapped"],
)
def test_the_gradient_of_a_chain_of_stencils_grows_with_its_length(step):
    @intent.kernel
    def total(x: I.In[F, ("H", "W")], y: I.Out[F, ()], STEPS: I.Constexpr[int]):
        u = x[:, :]
        for _ in range(STEPS):
            u = step(u)
        y[()] = I.reduce.sum(u)

    x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    short, long = (len(str(total.options(target="avx2").lower(x, steps).backward())) for steps in (4, 8))
    assert long < 3 * short


@intent.kernel
def banded(q: I.In[F, ("N", "D")], v: I.In[F, ("N", "D")], y: I.Out[F, ("N", "D")]):
    i = I.arange(q.shape[0])
    gap = i[:, None] - i[None, :]
    y[:, :] = I.softmax(I.select((gap >= 0) & (gap < 256), q @ q.T, -I.inf), 1) @ v


def test_a_window_keeps_its_blocks_at_any_length():
    shapes = ([jax.ShapeDtypeStruct((length, 64), jnp.float32)] * 2 for length in (1 << 14, 1 << 19))
    short, long = (banded.options(target="avx512").lower(*own) for own in shapes)
    assert list(short.schedule.values()) == list(long.schedule.values())
    assert long.seconds == pytest.approx(32 * short.seconds, rel=0.5)


@intent.kernel
def within_documents(x: I.In[F, ("N",)], ids: I.In[I.i32, ("N",)], y: I.Out[F, ("N",)]):
    def summarize(values, labels):
        return I.select(ids[:][:, None] == labels[None, :], values[None, :], 0.0).sum(1)

    y[:] = I.region_fold((x[:], ids[:]), 0, summarize, lambda a, b: a + b, 0.0)


def test_the_blocks_of_a_long_axis_are_tested_by_groups():
    ids, x = np.arange(10001, dtype=np.int32) // 37, np.round(normal(10001) * 8)
    ids[[5, 9000]] = ids[4000]
    plan = within_documents.options(backend="native", tile=64, chunk=16).lower(x, ids)
    assert str(plan).count('blocks="tested"') == 2
    assert (plan(x, ids) == np.bincount(ids, x)[ids]).all()
    tiles, chunks = ([set(ids[k : k + step]) for k in range(0, len(ids), step)] for step in (64, 16))
    visited = sum(not a.isdisjoint(b) for a in tiles for b in chunks)
    assert (plan.blocks.total, plan.blocks.full + plan.blocks.mixed) == (len(tiles) * len(chunks), visited)


@intent.kernel
def row_gradients(
    columns: I.In[I.i32, ("Z",)], starts: I.In[I.i32, ("R",)], y: I.Out[F, ("Z",)], totals: I.Out[F, (50,)]
):
    for row in I.parallel(starts.shape[0] - 1):
        own = I.domain(starts[row], starts[row + 1])
        I.scatter_reduce(y, own, I.cast(columns[own] + row, F), "add")
        I.scatter_reduce(totals, columns[own], 1.0, "add")


@pytest.mark.parametrize("overlaps", [False, True])
def test_ragged_rows_add_in_windows(overlaps):
    rng, count = np.random.default_rng(0), 200_000
    starts, columns = np.sort(rng.integers(0, count, 3001, np.int32)), rng.integers(0, 50, count, np.int32)
    starts[rng.integers(0, 3001, 20 * overlaps)] = rng.integers(0, count, 20 * overlaps)
    y, totals = np.zeros(count), np.zeros(50)
    for row, own in enumerate(map(slice, starts, starts[1:])):
        y[own] += columns[own] + row
        totals += np.bincount(columns[own], minlength=50)
    plan = row_gradients.options(backend="native", target="cpu").lower(columns, starts)
    assert (
        any(site.startswith("windows") and way == "yes" for site, way in plan.schedule.items())
        or cpus.host().cores == 1
    )
    for found, expected in zip(plan(columns, starts), (y, totals), strict=True):
        assert (found == expected).all()


def butterflies(xp, v):
    for level in range(7):
        halves = v.reshape(v.shape[0], -1, 2, 1 << level)
        low, high = halves[:, :, 0], halves[:, :, 1]
        v = xp.stack([low + high, xp.tanh(low - high)], 2).reshape(v.shape)
    return v


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_butterflies_and_their_gradient(backend):
    @intent.kernel
    def transformed(x: I.In[F, ("B", 128)], y: I.Out[F, ("B", 128)]):
        y[:, :] = butterflies(I, x[:, :])

    x, kernel = normal(301, 128), transformed.options(backend=backend)
    assert backend == "xla" or str(kernel.lower(x)).count("tanh(") == 7
    found, expected = (jax.vjp(function, x) for function in (kernel, lambda x: butterflies(jnp, x)))
    assert_allclose(found[0], expected[0], atol=1e-4)
    assert_allclose(found[1](x), expected[1](x), atol=1e-3)


def test_the_parts_of_a_stack_share_their_work():
    @intent.kernel
    def turned(x: I.In[F, ("N",)], y: I.Out[F, ("N", 3)]):
        grown = I.exp(x[:])
        y[:, :] = I.stack([grown, grown + 1, grown * x], 1)

    x = normal(1001)
    assert str(turned.lower(x)).count("exp(") == 1
    assert_allclose(turned(x), np.stack([np.exp(x), np.exp(x) + 1, np.exp(x) * x], 1), rtol=1e-6)


def encoded(xp, x):
    return xp.concatenate([x, *(f(x * 2.0**k) for k in range(3) for f in (xp.sin, xp.cos))], 1)


def wavelets(xp, x):
    details = []
    for _ in range(4):
        x, details = x[:, ::2] + x[:, 1::2], [x[:, ::2] - x[:, 1::2], *details]
    return xp.concatenate([x, *details], 1)


@pytest.mark.parametrize("formula, shape", [(encoded, (1001, 3)), (encoded, (70, 40)), (wavelets, (203, 512))])
def test_a_concatenation_is_stored_part_by_part(formula, shape):
    x = normal(*shape)

    @intent.kernel
    def joined(x: I.In[F, ("N", "D")], y: I.Out[F, formula(np, x).shape]):
        y[:, :] = formula(I, x[:, :])

    kernel = joined.options(backend="native")
    assert "select(" not in str(kernel.lower(x))
    found, expected = (jax.vjp(function, x) for function in (kernel, lambda x: formula(jnp, x)))
    assert_allclose(kernel(x), expected[0], atol=1e-5)
    assert_allclose(found[1](found[0]), expected[1](found[0]), atol=1e-4)


@pytest.mark.parametrize("begin", [2, -2])
@pytest.mark.parametrize("backend", ["native", "xla", "gpu", "tpu"])
def test_a_parallel_loop_that_does_not_begin_at_zero(backend, begin):
    @intent.kernel
    def numbered(x: I.In[F, (5, 1500)], y: I.Out[F, (5, 1500)]):
        for i in I.parallel(I.domain(begin, begin + 5)):
            y[i - begin] = x[i - begin] + I.cast(i, F)

    x, interprets = normal(5, 1500), {"interpret": True} if backend in ("gpu", "tpu") else {}
    plan = numbered.options(backend=backend, schedule={"vectorize:y[5]": "no"}, **interprets).lower(x)
    assert "grid(0, 5)" in str(plan)
    assert_allclose(plan(x), x + np.arange(begin, begin + 5)[:, None], atol=1e-6)
