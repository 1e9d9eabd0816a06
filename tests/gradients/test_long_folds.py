"""Folds whose `combine` does more than add, and long scans: their gradients, and the work that their plans do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.everywhere import BACKENDS, on

import intent
import intent.language as I


def stick_breaking(dtype):
    Rows = I.In[dtype, ("N", "D")]

    @intent.kernel
    def attention(q: Rows, k: Rows, v: Rows, out: I.Out[dtype, ("N", "D")]):
        rows = I.indices(I.domain(0, q.shape[0]))

        def summarize(keys, values, columns):
            z, seen = q @ keys.T / 4 - 3, columns[None, :] < rows[:, None]
            kept = I.select(seen, -I.log1p(I.exp(z)), 0.0)
            return I.select(seen, I.exp(z + I.cumsum(kept, 1, reverse=True)), 0.0) @ values, kept.sum(1)

        def combine(earlier, later):
            return earlier[0] * I.exp(later[1])[:, None] + later[0], earlier[1] + later[1]

        out[...] = I.region_fold((k, v, rows), 0, summarize, combine, (0.0, 0.0))[0]

    return attention


def stick_breaking_formula(q, k, v):
    z, seen = q @ k.T / 4 - 3, np.tri(len(q), k=-1, dtype=bool)
    kept = jnp.where(seen, -jax.nn.softplus(z), 0)
    return jnp.where(seen, jnp.exp(z + jax.lax.cumsum(kept, 1, reverse=True)), 0) @ v


@intent.kernel
def recurrence(
    gates: I.In[I.f32, ("T", "D")], x: I.In[I.f32, ("T", "D")], h: I.Out[I.f32, ("T", "D")], BACK: I.Constexpr[bool]
):
    def composed(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    h[...] = I.scan((I.sigmoid(gates[...]), x[...]), 0, (1.0, 0.0), composed, reverse=BACK)[1]


def recurrence_formula(gates, x, back):
    def composed(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    step = lambda total, own: (composed(own, total) if back else composed(total, own),) * 2  # noqa: E731
    return jax.lax.scan(step, (jnp.ones_like(x[0]), jnp.zeros_like(x[0])), (jax.nn.sigmoid(gates), x), reverse=back)[1][
        1
    ]


@intent.kernel
def squares_so_far(x: I.In[I.f32, ("T",)], y: I.Out[I.f32, ("T",)]):
    def emit(chunk, before):
        return I.log1p(before + I.cumsum(chunk * chunk, 0))

    add = lambda a, b: a + b  # noqa: E731
    y[:], _ = I.region_scan(x[:], 0, lambda chunk: (chunk * chunk).sum(0), add, 0.0, 0.0, add, emit)


@intent.kernel
def variance(x: I.In[I.f32, ("T",)], out: I.Out[I.f32, (1,)]):
    def summarize(chunk):
        count = I.cast(chunk.shape[0], I.f32)
        mean = chunk.sum(0) / count
        return count, mean, ((chunk - mean) ** 2).sum(0)

    def combine(a, b):
        gap, share = b[1] - a[1], b[0] / I.maximum(a[0] + b[0], 1.0)
        return a[0] + b[0], a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share

    count, _, squares = I.region_fold(x[:], 0, summarize, combine, (0.0, 0.0, 0.0))
    out[0] = squares / count


def assert_agree(kernel, formula, arrays, tolerance):
    """In values and gradients, relative to the greatest of each."""
    expected, pull_expected = jax.vjp(jax.jit(formula), *arrays)
    cotangent = np.random.default_rng(1).standard_normal(expected.shape).astype(expected.dtype)
    found, pull = jax.vjp(kernel, *arrays)
    for x, y in zip((found, *pull(cotangent)), (expected, *pull_expected(cotangent)), strict=True):
        np.testing.assert_allclose(x, y, atol=tolerance * np.abs(y).max(), rtol=0)


def normal(count, shape, dtype=np.float32):
    return list(np.random.default_rng(0).standard_normal((count, *shape), dtype))


def choices(plan):
    return {(name.partition(":")[0], choice) for name, choice in plan.schedule.items()}


@pytest.mark.parametrize(
    "backend", [pytest.param(own, marks=[pytest.mark.slow] * (own != "native")) for own in BACKENDS]
)
def test_stick_breaking_has_the_gradient_of_its_formula(backend):
    kernel = on(backend, stick_breaking(I.f32), tile=32, chunk=32)
    assert_agree(kernel, stick_breaking_formula, normal(3, (110, 16)), 1e-5)


@pytest.mark.slow
def test_stick_breaking_in_f64():
    with jax.enable_x64():
        assert_agree(stick_breaking(I.f64), stick_breaking_formula, normal(3, (200, 16), np.float64), 1e-12)


def test_stick_breaking_with_its_gradient_takes_four_times_the_products():
    def plans(length):
        kernel = stick_breaking(I.f32).options(tile=64, chunk=64)
        plan = kernel.lower(*[jax.ShapeDtypeStruct((length, 64), np.float32)] * 3)
        return plan, plan.backward()

    (forward, backward), (_, longer) = plans(2048), plans(8192)
    assert forward.flops + backward.flops <= 4 * forward.flops
    assert backward.blocks.skipped == 2 * forward.blocks.skipped > 0 and backward.blocks.full == 2 * forward.blocks.full
    assert longer.scratch_bytes <= 4 * backward.scratch_bytes


@pytest.mark.parametrize("back", [False, True])
def test_a_long_recurrence_keeps_neither_its_outputs_nor_its_whole_tape(back):
    arrays = normal(2, (1009, 200))
    plan = recurrence.lower(*arrays, BACK=back)
    assert ("checkpoints", "yes") in choices(plan.backward())
    assert plan.scratch_bytes < arrays[0].nbytes / 16 and plan.backward().scratch_bytes < arrays[0].nbytes / 2
    assert_agree(lambda *x: recurrence(*x, BACK=back), lambda *x: recurrence_formula(*x, back), arrays, 1e-5)


@pytest.mark.parametrize(
    ("kernel", "formula"),
    [(squares_so_far, lambda x: jnp.log1p(jnp.cumsum(x * x))), (variance, lambda x: x.var(keepdims=True))],
    ids=["scan", "fold"],
)
def test_one_long_row_is_spread_over_the_cores(kernel, formula):
    arrays = normal(1, (300_001,))
    plan = kernel.lower(*arrays)
    assert not [note for note in (*plan.notes, *plan.backward().notes) if "one core" in note]
    assert ("states", "yes") in choices(plan.backward())
    assert_agree(kernel, formula, arrays, 1e-5)


def test_a_second_derivative_goes_once_through_a_tape_that_lies_beside_a_count():
    slope = jax.grad(lambda x: variance(x)[0])
    assert_agree(slope, jax.grad(jnp.var), normal(1, (9001,)), 1e-5)
