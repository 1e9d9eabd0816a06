"""Along a long axis, the compiler regroups work that is written in order. The results are those of NumPy."""

import jax
import numpy as np
import pytest

import intent
import intent.language as I

F = I.f32
N = 70_001
pytestmark = pytest.mark.parametrize("backend", ["native", "xla"])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_running_values(backend):
    @intent.kernel
    def running(x: I.In[I.i32, ("N", 3)], sums: I.Out[I.i32, ("N", 3)], tops: I.Out[I.i32, ("N", 3)]):
        sums[...] = I.cumsum(x[...], axis=0)
        tops[...] = I.scan(x[...], axis=0, identity=-(2**31), combine=I.maximum, reverse=True)

    x = (normal(N, 3) * 1000).astype(np.int32)
    sums, tops = running.options(backend=backend)(x)
    np.testing.assert_array_equal(sums, x.cumsum(0))
    np.testing.assert_array_equal(tops, np.maximum.accumulate(x[::-1])[::-1])


def test_a_monoid_that_does_not_commute(backend):
    @intent.kernel
    def composed(a: I.In[I.i32, ("N",)], b: I.In[I.i32, ("N",)], y: I.Out[I.i32, ()]):
        def then(first, second):
            return first[0] * second[0] % 10007, (first[1] * second[0] + second[1]) % 10007

        y[...] = I.reduce((a[:], b[:]), axis=0, identity=(1, 0), combine=then)[1]

    a, b = np.random.default_rng(0).integers(1, 10007, (2, N), np.int32)
    expected = 0
    for factor, addend in zip(a.tolist(), b.tolist()):
        expected = (expected * factor + addend) % 10007
    assert composed.options(backend=backend)(a, b) == expected


def test_the_first_extreme_or_the_first_nan(backend):
    @intent.kernel
    def places(x: I.In[F, ("B", "N")], most: I.Out[I.i32, ("B",)], least: I.Out[I.i32, ("B",)]):
        most[:], least[:] = I.argmax(x[...], axis=1), I.argmin(x[...], axis=1)

    x = normal(5, N).round()
    x[1, [40_000, 60_000]], x[2], x[3], x[4, -1] = np.nan, -np.inf, np.inf, 9
    most, least = places.options(backend=backend)(x)
    assert (most.tolist(), least.tolist()) == (x.argmax(1).tolist(), x.argmin(1).tolist())


def test_the_first_extreme_of_one_long_vector(backend):
    @intent.kernel
    def place(x: I.In[F, ("N",)], most: I.Out[I.i32, ()]):
        most[...] = x.argmax(0)

    x, kernel = normal(4, 300_001).round(), place.options(backend=backend)
    x[1, [140_000, 260_000]], x[2], x[3] = np.nan, -np.inf, np.arange(300_001)
    assert [kernel(row).item() for row in x] == x.argmax(1).tolist()


def test_steps_whose_parallel_work_overlaps(backend):
    @intent.kernel
    def heat(u: I.InOut[F, ("H", "W")], steps: I.i32):
        for _ in I.domain(0, steps):
            u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4

    first = normal(601, 703)
    u = first.copy()
    for _ in range(3):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
    kernel = heat.options(backend=backend)
    np.testing.assert_array_equal(kernel(first, 3), u)
    np.testing.assert_array_equal(kernel(first, 0), first)
    plan = kernel.lower(first, 3)
    np.testing.assert_array_equal(intent.parse_plan(str(plan))(first, 3), u)
    assert plan.blocks.total == plan.flops == 0


def test_rows_of_very_different_lengths(backend):
    @intent.kernel
    def row_sums(starts: I.In[I.i32, ("S",)], x: I.In[F, ("N",)], y: I.Out[F, (500,)]):
        for row in I.parallel(500):
            y[row] = (x[I.domain(starts[row], starts[row + 1])] ** 2).sum()

    lengths = np.random.default_rng(0).integers(0, 40, 500)
    lengths[7] = 30_001
    starts, x = np.cumsum([0, *lengths], dtype=np.int32), normal(lengths.sum())
    kernel = row_sums.options(backend=backend)
    expected = [np.square(row, dtype=np.float64).sum() for row in np.split(x, starts[1:-1])]
    np.testing.assert_allclose(kernel(starts, x), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda x: kernel(starts, x).sum())(x), 2 * x, rtol=1e-6)


def then(first, second):
    """Of two maps h -> a * h + b."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def states(a, b):
    return jax.lax.scan(lambda h, x: (h * x[0] + x[1],) * 2, np.zeros(a.shape[1:], np.float32), (a, b))[1]


@pytest.mark.parametrize(("inclusive", "reverse"), [(True, False), (False, True)])
def test_prefixes_of_a_monoid_that_does_not_commute(backend, inclusive, reverse):
    @intent.kernel
    def composed(a: I.In[I.i32, (2, "N")], b: I.In[I.i32, (2, "N")], y: I.Out[I.i32, (2, "N")]):
        def exactly(first, second):
            return tuple(part % 10007 for part in then(first, second))

        y[...] = I.scan((a[...], b[...]), 1, (1, 0), exactly, inclusive=inclusive, reverse=reverse)[1]

    a, b = np.random.default_rng(0).integers(1, 10007, (2, 2, N))
    running, expected = (np.ones(2, int), np.zeros(2, int)), np.zeros((2, N), int)
    for k in range(N)[:: -1 if reverse else 1]:
        before, new = running, (a[:, k], b[:, k])
        running = [part % 10007 for part in (then(new, running) if reverse else then(running, new))]
        expected[:, k] = (running if inclusive else before)[1]
    found = composed.options(backend=backend)(a.astype(np.int32), b.astype(np.int32))
    np.testing.assert_array_equal(found, expected)


def test_the_gradient_of_a_long_recurrence(backend):
    @intent.kernel
    def recurrence(a: I.In[F, ("N", "C")], b: I.In[F, ("N", "C")], h: I.Out[F, ("N", "C")]):
        h[...] = I.scan((a[...], b[...]), axis=0, identity=(1.0, 0.0), combine=then)[1]

    a, b = jax.nn.sigmoid(normal(N, 2)[::-1] + 3), normal(N, 2)
    (found, pull), (expected, pull_expected) = (jax.vjp(f, a, b) for f in (recurrence.options(backend=backend), states))
    for x, y in zip((found, *pull(b)), (expected, *pull_expected(b))):
        np.testing.assert_allclose(x, y, atol=2e-3, rtol=1e-4)


def test_running_sums_along_both_axes(backend):
    @intent.kernel
    def integral(x: I.In[I.i32, ("H", "W")], y: I.Out[I.i32, ("H", "W")]):
        y[...] = I.cumsum(I.cumsum(x[...], 0) + 1, 1)

    x, kernel = (normal(1301, 1703) * 9).astype(np.int32), integral.options(backend=backend)
    np.testing.assert_array_equal(kernel(x), (x.cumsum(0) + 1).cumsum(1))
    assert not any(note.startswith("slow:") for note in kernel.lower(x).notes)
