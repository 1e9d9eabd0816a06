"""Local buffers, ragged groups, promises, and the second spellings of the published dialect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.everywhere import BACKENDS, on
from numpy.testing import assert_allclose, assert_array_equal

import intent
import intent.language as I
from intent.language import scratch

RNG = np.random.default_rng(0)
Rows, NewRows = I.In[I.f32, ("M", "N")], I.Out[I.f32, ("M", "N")]


def assert_same_with_gradient(kernel, formula, x, *others):
    def both(function):
        value, pullback = jax.vjp(lambda x: function(x, *others), x)
        return value, pullback(jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))

    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-4, atol=2e-5), both(kernel), both(formula))


@intent.kernel
def recurrence(x: Rows, out: NewRows):
    for row in I.parallel(I.domain(0, x.shape[0])):
        state = I.buffer((x.shape[1] + 1,), I.f32, init=0.5)
        for j in I.domain(0, x.shape[1]):
            I.store(state, j + 1, I.tanh(I.mutable_load(state, j) * x[row, j] + state[j // 2]))
        out[row] = state[1:]


def recurrence_in_jax(x):
    state = [jnp.full(len(x), 0.5)]
    for j in range(x.shape[1]):
        state.append(jnp.tanh(state[j] * x[:, j] + state[j // 2]))
    return jnp.stack(state[1:], 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_buffer_is_private_to_its_iteration(backend):
    assert_same_with_gradient(on(backend, recurrence), recurrence_in_jax, RNG.standard_normal((70, 11), np.float32))


def test_a_buffer_under_vmap_and_jvp():
    x = RNG.standard_normal((3, 9, 11), np.float32)
    found, expected = (jax.jvp(jax.vmap(f), (x,), (x,)) for f in (recurrence, recurrence_in_jax))
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_iterations_share_one_slot_in_order_where_a_slot_each_is_too_much(monkeypatch):
    monkeypatch.setattr(scratch, "_MOST_SLOT_BYTES", 100)
    x = RNG.standard_normal((13, 7), np.float32)
    assert "buffer: f32[8]" in str(recurrence.lower(x))
    assert_same_with_gradient(recurrence, recurrence_in_jax, x)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_buffer_starts_afresh_and_takes_scatters_from_inner_iterations(backend):
    @intent.kernel
    def fullest(bins: I.In[I.i32, ("B", "T", "N")], out: I.Out[I.i32, ("B", "T")]):
        for b in I.parallel(bins.shape[0]):
            for t in I.domain(0, bins.shape[1]):
                counts = I.buffer((8,), I.i32)
                for n in I.parallel(bins.shape[2]):
                    I.atomic.add(counts, index=(bins[b, t, n],), value=1, order="relaxed")
                out[b, t] = counts.max()

    bins = RNG.integers(0, 8, (5, 3, 200), np.int32)
    assert_array_equal(on(backend, fullest)(bins), (bins[..., None] == np.arange(8)).sum(2).max(2))


@pytest.mark.slow
def test_two_buffers_change_places(run):
    def smoothed(x: Rows, out: NewRows):
        for row in I.parallel(x.shape[0]):
            old, new = I.buffer(x.shape[1], I.f32, x[row]), I.buffer(x.shape[1], I.f32)
            for _ in range(11):
                new[:] = (old + I.flip(old) * old[0]) / 2
                old, new = new, old
            out[row] = old

    x = expected = RNG.uniform(size=(4, 6)).astype(np.float32)
    for _ in range(11):
        expected = (expected + expected[:, ::-1] * expected[:, :1]) / 2
    assert_allclose(run(smoothed, x), expected, rtol=1e-5)


@intent.kernel
def group_sums(
    x: I.In[I.f32, ("R", "D"), I.constraints(strides=(None, 1), noalias=True)],
    offsets: I.In[I.i32, ("G1",)],
    rows: I.In[I.i32, ("R",)],
    out: I.Out[I.f32, ("G", "D"), I.constraints(alias="out")],
    G: I.Constexpr[int],
    HOW: I.Constexpr[str],
):
    groups = I.ragged(outer=I.domain(0, G), members=I.domain(0, x.shape[0]), offsets=offsets, indices=rows)
    for g in I.parallel(groups.outer):
        if HOW == "gather":
            I.assume_in_bounds(I.members(groups[g]), x, axis=0)
            out[g] = I.reduce(x[I.members(groups[g])] ** 2, 0, 0.0, I.add)
        elif HOW == "loop":
            for member in groups[g]:
                out[g] += x[rows[member]] ** 2
        else:
            for member in I.parallel(groups[g]):
                own = I.buffer(x.shape[1], I.f32, x[rows[member]])
                own *= own
                I.atomic.add(out, g, own)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("how", ["gather", "loop", "buffer"])
@pytest.mark.slow
def test_ragged_groups(backend, how):
    offsets, rows = np.array([0, 3, 3, 290, 300], np.int32), RNG.permutation(300).astype(np.int32)

    def formula(x, *_):
        return jax.ops.segment_sum(x[rows] ** 2, np.repeat(np.arange(4), np.diff(offsets)), 4)

    assert_same_with_gradient(
        on(backend, group_sums), formula, RNG.standard_normal((300, 8), np.float32), offsets, rows, 4, how
    )


def test_a_group_keeps_its_mapping_through_a_slice_and_a_branch(run):
    def first(offsets: I.In[I.i32, (3,)], a: I.In[I.i32, (6,)], b: I.In[I.i32, (6,)], out: I.Out[I.index, (2,)]):
        for g in I.parallel(2):
            group = I.ragged(2, 6, offsets, a)[g] if g == 0 else I.ragged(2, 6, offsets, b)[g]
            out[g] = I.members(group[1:]).sum()

    a = np.arange(6, dtype=np.int32)
    assert run(first, np.array([0, 3, 6], np.int32), a * 10, a * 100).tolist() == [30, 900]


def test_a_broken_promise_stops_the_reference_and_is_safe_elsewhere(refused):
    def looked_up(x: I.In[I.f32, (4, 4)], places: I.In[I.i32, (2,)], out: I.Out[I.f32, (2,)]):
        I.assume_in_bounds(places[:], x, 0)  # here
        out[:] = x[places, 0] + I.softmax(I.select(I.eye(4) > 0, x, -I.inf))[0, 1]

    arguments = np.ones((4, 4), np.float32), np.array([3, 1 << 30], np.int32)
    refused(looked_up, *arguments, match="broken promise: index 1073741824 is out of bounds for axis 0 of 'x'")
    assert_array_equal(intent.kernel(looked_up)(*arguments), [1, np.nan])


class Activation(I.Enum):
    NONE = 0
    RELU = 1


@intent.kernel
def activated(x: Rows, out: NewRows, ACTIVATION: I.Constexpr[Activation] = Activation.NONE):
    out[...] = (x if x > 0 else 0.0) if ACTIVATION == Activation.RELU else x


def test_an_enumeration_is_given_by_member_value_or_name():
    x = np.array([[-1, 2]], np.float32)
    assert [activated(x, given).tolist() for given in (Activation.RELU, 1, "RELU")] == [[[0, 2]]] * 3
    assert_array_equal(activated(x), x)
    with pytest.raises(intent.IntentError, match=r"'ACTIVATION' must be one of Activation.NONE, Activation.RELU"):
        activated(x, 2)


def test_second_spellings(computes):
    def formula(x):
        hinted = I.exp2(x, approximate=True, flush_to_zero=True), I.tanh(x, approximate=True)
        return I.mask(I.fdiv(I.add(*hinted), 3, approximate=True), valid=x > 0, fill=-1.0)

    x = RNG.standard_normal(40, np.float32)
    computes(formula, [x], np.where(x > 0, (np.exp2(x) + np.tanh(x)) / 3, -1).astype(np.float32))


def test_atomic_extremes(run):
    def extremes(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, (2, 3)]):
        for n in I.parallel(x.shape[0]):
            I.atomic.max(out, (0, n % 3), x[n])
            I.atomic.min(out, (1, n % 3), x[n])

    x = RNG.standard_normal(600, np.float32)
    assert_array_equal(run(extremes, x), [x.reshape(-1, 3).max(0), x.reshape(-1, 3).min(0)])


@pytest.mark.parametrize("dtype", [I.f32, I.f16, I.bf16])
def test_a_uniform_number_stays_below_one_in_every_type(dtype, run):
    def drawn(out: I.Out[dtype, (20_000,)]):
        out[:] = I.random.uniform(7, I.arange(20_000), dtype=dtype)

    found = run(drawn).astype(float)
    assert 0 <= found.min() < 0.01 < 0.99 < found.max() < 1
    assert abs(found.mean() - 0.5) < 0.01


def test_misuses_name_their_line(refused):
    def old_value(x: Rows, out: NewRows):
        before = I.atomic.add(out, (0, 0), 1.0)
        out[1, 1] = before + 1  # here

    def escaping(x: Rows, out: NewRows):
        made = [I.buffer(3, I.f32) for _ in I.parallel(3)]
        out[0] = made[0][:]  # here

    def runtime_shape(x: Rows, out: NewRows):
        for row in I.parallel(3):
            I.buffer(row, I.f32)  # here

    def past_the_end(x: Rows, out: NewRows):
        for row in I.parallel(3):
            I.buffer(2, I.f32)[row] = 1.0  # here

    def few_offsets(x: Rows, out: NewRows):
        I.ragged(3, 3, I.arange(3))  # here

    x = np.ones((3, 3), np.float32)
    refused(old_value, x, match="I.atomic.add does not give the old value")
    refused(escaping, x, match="a buffer made in the parallel loop at .* cannot be used outside it")
    refused(runtime_shape, x, match="must be known at compile time")
    refused(past_the_end, x, match="index 2 is out of bounds for axis . of 'buffer', whose length is 2")
    refused(few_offsets, x, match="3 groups need 4 offsets")
