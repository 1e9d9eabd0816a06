"""`sort`, `argsort` and `top_k`, against NumPy's stable sort and JAX's derivatives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.everywhere import BACKENDS, on
from numpy.testing import assert_allclose, assert_array_equal

import intent
import intent.language as I
from lowering.backends.native import backend as native
from lowering.backends.native import engine
from lowering.backends.native.passes import carries
from lowering.cpus import CPUS
from lowering.schedule.cost.sorting import MOST_EXCHANGED, exchanges


@intent.kernel
def ordered(
    x: I.In["T", ("A", "B")],
    values: I.Out["T", ("A", "B")],
    indices: I.Out[I.i32, ("A", "B")],
    AXIS: I.Constexpr[int] = -1,
    DESCENDING: I.Constexpr[bool] = False,
):
    values[:, :] = I.sort(x, AXIS, DESCENDING)
    indices[:, :] = I.argsort(x, AXIS, DESCENDING)


@intent.kernel
def greatest(
    x: I.In["T", ("A", "N")], values: I.Out["T", ("A", "K")], indices: I.Out[I.i32, ("A", "K")], K: I.Constexpr[int]
):
    values[:, :], indices[:, :] = I.top_k(x, K)


@intent.kernel
def best_matches(
    q: I.In[I.f32, ("Q", "D")], k: I.In[I.f32, ("N", "D")], values: I.Out[I.f32, ("Q", 3)], at: I.Out[I.i32, ("Q", 3)]
):
    values[:, :], at[:, :] = I.top_k(I.matmul(q, k, transpose_rhs=True), 3)


def awkward(*shape):
    """Many ties, both zeros, both infinities, and NaN of both signs."""
    rng = np.random.default_rng(0)
    x = np.round(rng.standard_normal(shape) * 8).astype(np.float32) / 4
    special = rng.choice(np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]), shape)
    return np.where(rng.random(shape) < 0.2, special, x)


def stable_order(x, axis=-1, descending=False):
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def assert_taken(found, x, order, axis=-1):
    values, indices = map(np.asarray, found)
    assert_array_equal(indices, order)
    assert values.tobytes() == np.take_along_axis(x, order, axis).tobytes()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "axis", "descending"),
    [((5, 1), 1, False), ((70, 19), 1, True), ((3, 1100), 1, False), ((130, 3), 0, True)],
)
@pytest.mark.slow
def test_sort(backend, shape, axis, descending):
    x = awkward(*shape)
    assert_taken(on(backend, ordered)(x, axis, descending), x, stable_order(x, axis, descending), axis)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("length", "k"), [(9, 9), (65, 1), (1100, 5), (300, 70)])
@pytest.mark.slow
def test_top_k(backend, length, k):
    x = awkward(5, length)
    assert_taken(on(backend, greatest, chunk=128)(x, k), x, stable_order(x, descending=True)[:, :k])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int32, np.int64, np.float16, np.float64])
@pytest.mark.slow
def test_every_kind_of_number_is_ordered(dtype):
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        if np.dtype(dtype).kind in "iu":
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
            x = rng.choice(np.array([least, least + 1, 0, 1, most - 1, most], dtype), (2, 90))
        else:
            x = np.nan_to_num(awkward(2, 90), posinf=9, neginf=-9).astype(dtype)
        assert_taken(ordered(x), x, stable_order(x))
        assert_taken(greatest(x, 60), x, stable_order(x, descending=True)[:, :60])


def test_nothing_to_order():
    assert ordered(np.zeros((2, 0), np.float32))[0].shape == greatest(awkward(2, 100), 0)[0].shape == (2, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_runtime_length_that_is_shorter_than_k(backend):
    @intent.kernel
    def of_the_first(
        x: I.In[I.f32, ("N",)], n: I.i32, top: I.Out[I.f32, (3,)], at: I.Out[I.i32, (3,)], rising: I.Out[I.f32, ("N",)]
    ):
        first = I.domain(0, I.minimum(n, x.shape[0]))
        top[:], at[:] = I.top_k(x[first], 3)
        rising[first] = I.sort(x[first])

    top, at, rising = on(backend, of_the_first)(np.float32([7, 5, 9, 8]), 2)
    assert (top.tolist(), at.tolist(), rising.tolist()) == ([7, 5, -np.inf], [0, 1, 2], [5, 7, 0, 0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [7, 150])
@pytest.mark.slow
def test_the_gradient_goes_to_the_index(backend, length):
    x = np.round(np.random.default_rng(0).standard_normal((2, 3, length), np.float32) * 4)

    def loss(sort, top_k, x):
        return (jnp.sin(sort(x)) * jnp.arange(length)).sum() + (top_k(x, 4)[0] ** 2 * jnp.arange(4)).sum()

    def ours(x):
        return loss(lambda x: on(backend, ordered)(x)[0], on(backend, greatest), x)

    expected = jax.vmap(jax.grad(lambda x: loss(jnp.sort, jax.lax.top_k, x)))(x)
    assert_allclose(jax.jit(jax.vmap(jax.grad(ours)))(x), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_the_best_of_a_product(backend):
    q, k = (np.random.default_rng(n).standard_normal((n, 8), np.float32) for n in (70, 700))

    def outcome(function):
        values, pull_back, indices = jax.vjp(function, q, k, has_aux=True)
        return values, indices, *pull_back(jnp.cos(values))

    expected = outcome(lambda q, k: jax.lax.top_k(q @ k.T, 3))
    for ours, theirs in zip(outcome(on(backend, best_matches, chunk=128)), expected):
        assert_allclose(ours, theirs, atol=1e-4)


def test_the_best_of_a_product_never_holds_it():
    q, k = (jax.ShapeDtypeStruct((n, 8), np.float32) for n in (1000, 1 << 20))
    assert best_matches.options(backend="native").lower(q, k).scratch_bytes < 1 << 22


def test_a_sum_that_is_computed_twice_still_sorts():
    @intent.kernel
    def by_length(x: I.In[I.f32, ("N", "D")], order: I.Out[I.i32, ("N",)]):
        order[:] = I.argsort((x * x).sum(1))

    rng = np.random.default_rng(0)
    x = rng.permuted(np.tile(rng.standard_normal(33, np.float32), (60, 1)), axis=1)  # equal but for rounding
    assert sorted(by_length.options(tile=16)(x).tolist()) == list(range(60))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: I.sort(x, 2), "axis 2 does not exist"),
        (lambda x: I.argsort(x[0, 0]), "axis -1 does not exist in a tensor of rank 0"),
        (lambda x: I.sort(x, descending=x[0, 0] > 0), "descending must be True or False"),
        (lambda x: I.top_k(x, 4), "k must be from 0 to the length of the axis, but k is 4"),
        (lambda x: I.top_k(x, -1), "k is -1"),
        (lambda x: I.top_k(x, 1.0), "k must be a Python integer"),
    ],
)
def test_a_mistake_names_its_line(mistake, message):
    @intent.kernel
    def kernel(x: I.In[I.f32, (2, 3)], out: I.Out[I.f32, ()]):
        mistake(x)

    with pytest.raises(intent.IntentError, match=message) as caught:
        kernel(np.zeros((2, 3), np.float32))
    assert f"test_ordering.py:{mistake.__code__.co_firstlineno}" in str(caught.value)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 1229), (np.float32, 20011), (np.int64, 1029)])
def test_long_rows_of_every_pattern_are_sorted(dtype, length):
    """A radix sort passes over the bytes that all keys share, and over the greatest keys at the end."""
    rng = np.random.default_rng(0)
    most = np.nan if dtype is np.float32 else np.iinfo(dtype).max
    rows = [rng.integers(-(2**bits), 2**bits, length) for bits in (3, 20, 62)]
    rows += [rng.integers(0, 2**bits, length) for bits in (0, 8, 16, 24, 40)]
    x = np.array([*rows, np.arange(length), -np.arange(length), *rows[:2]]).astype(dtype)
    x[-2], x[-1, 5::3], x[-1, -70:] = most, most, most
    with jax.enable_x64():
        assert_taken(ordered(x), x, stable_order(x))
        assert_taken(greatest(x, 19), x, stable_order(x, descending=True)[:, :19])


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_the_sorts_and_the_insertions_compile_for_any_processor(target):
    @intent.kernel
    def all_three(x: I.In[I.f32, (2, 20000)], y: I.Out[I.f32, (2, 9)]):
        y[...] = I.argsort(x)[:, :9] + I.argsort(x[:, :100])[:, :9] + I.sort(x[:, :200])[:, :9] + I.top_k(x, 9)[0]

    texts = [stage.text for _, stage in native.code(all_three.options(target=target).lower(shaped(2, 20000)).program)]
    assert all(engine._object_code(text, CPUS[target]) for text in texts)
    assert "@radix_sort" in "".join(texts) and ("@network_sort_64" in "".join(texts)) == (target == "avx512")
    assert "@network_sort_32" in "".join(texts)


@intent.kernel
def nucleus(x: I.In[I.f32, ("B", "V")], kept: I.Out[I.f32, ("B", "V")]):
    falling = I.sort(I.softmax(x[...], -1), descending=True)
    kept[...] = I.select(I.cumsum(falling, 1) - falling < 0.9, falling, 0.0)


@pytest.mark.parametrize("shape", [(16, 32000), (1, 70000)])
def test_each_row_is_sorted_once(shape):
    plan = nucleus.options(backend="native", target="avx2").lower(shaped(*shape))
    (stage,) = (own for own in str(plan).split("\n  for ") if "sort(" in own)
    items, rows = re.search(r"grid\(0, (\d+)\)", stage)[1], re.search(rf"i32\[(\d+), {shape[1]}\]", stage)[1]
    assert stage.count("sort(") == 1 and int(items) * int(rows) == shape[0]


@pytest.mark.parametrize("target", ["h100", "tpu"])
def test_an_accelerator_leaves_a_long_sort_to_xla(target):
    text = str(ordered.options(target=target).lower(shaped(4, 5000)))
    assert 'backend="xla"' in text and "no rule for argsort" in text
    named = ordered.options(backend="tpu" if target == "tpu" else "gpu", target=target)
    assert "compares every pair" in str(named.lower(shaped(4, 128)))


@intent.kernel
def each_run(x: I.In[I.f32, ("T",)], offsets: I.In[I.i32, ("G",)], y: I.Out[I.f32, ("T",)]):
    runs = I.ragged(I.domain(0, offsets.shape[0] - 1), I.domain(0, x.shape[0]), offsets)
    for g in I.parallel(runs.outer):
        y[runs[g]] = I.sort(x[runs[g]])


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "xla", "target": "h100"}])
def test_a_short_run_is_sorted_in_little_room(options):
    offsets = np.cumsum([0, 0, 1, 64, 65, 512, 513, 7], dtype=np.int32)
    x, kernel = awkward(offsets[-1]), each_run.options(**options)
    assert_array_equal(kernel(x, offsets), np.concatenate([np.sort(run) for run in np.split(x, offsets)]))
    assert all(f"i32[{room}]" in str(kernel.lower(x, offsets)) for room in (64, 512))


def test_many_of_the_greatest_along_a_length_with_no_bound():
    @intent.kernel
    def places(n: I.i32, at: I.Out[I.i32, (2, 100)]):
        i = I.indices(I.domain(0, n))
        at[:, :] = I.top_k(i[None, :] * (I.arange(2)[:, None] + 7) % 101, 100)[1]

    expected = np.argsort(-(np.arange(300) * [[7], [8]] % 101), kind="stable")[:, :100]
    assert_array_equal(places.options(backend="native")(300), expected)


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_the_text_of_a_plan_that_orders_runs(backend):
    x, k = np.round(np.nan_to_num(awkward(2, 70), posinf=9, neginf=-9)), np.arange(1100 * 70.0).reshape(-1, 70) % 11
    assert_taken(intent.parse_plan(str(on(backend, ordered).lower(x)))(x), x, stable_order(x))
    plan, product = on(backend, best_matches).lower(x, np.float32(k)), np.float32(x @ k.T)
    assert_taken(intent.parse_plan(str(plan))(x, np.float32(k)), product, stable_order(product, descending=True)[:, :3])


def test_a_length_without_a_bound_is_sorted():
    @intent.kernel
    def weighted(n: I.i32, y: I.Out[I.i32, ()]):
        places = I.cast(I.indices(I.domain(0, n)), I.i32)
        y[...] = (I.sort(places * 37 % 101) * places).sum()

    assert weighted.options(backend="native")(90) == np.sort(np.arange(90) * 37 % 101) @ np.arange(90)


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_many_of_the_greatest_of_each_run(backend):
    @intent.kernel
    def of_each(x: I.In[I.f32, ("T",)], offsets: I.In[I.i32, (4,)], at: I.Out[I.i32, (3, 70)]):
        runs = I.ragged(I.domain(0, 3), I.domain(0, x.shape[0]), offsets)
        for g in I.parallel(runs.outer):
            at[g] = I.top_k(x[runs[g]], 70)[1]

    x, offsets = awkward(300), np.int32([0, 0, 20, 300])
    for found, run in zip(on(backend, of_each)(x, offsets), np.split(x, offsets[1:-1]), strict=True):
        assert found.tolist() == [*stable_order(run, descending=True).tolist(), *[len(run)] * 70][:70]


@pytest.fixture
def carried_values_stay(monkeypatch):
    """As on the back ends that keep none in a buffer."""
    monkeypatch.setattr(carries, "WORTH_A_WORKER", 1 << 60)


@pytest.mark.parametrize("turn", ["permutes", "normalises", "converges"])
def test_no_tile_repeats_a_loop_that_needs_its_whole_value(turn, carried_values_stay):
    def following(x, places):
        return x[places * 7 % len(x)] + 1 if turn == "permutes" else x / abs(x).max() + 1

    @intent.kernel
    def iterated(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ("N",)]):
        value = x[:]
        if turn == "converges":
            while abs(value).max() > 0.1:
                value = value / 2
        else:
            for _ in I.domain(0, 20):
                value = following(value, I.arange(len(value)))
        y[:] = I.tanh(value)

    def last(x):
        for _ in range(20):
            x = following(x, np.arange(len(x))) if turn != "converges" else x / 2 if abs(x).max() > 0.1 else x
        return x

    x = np.random.default_rng(0).standard_normal(1 << 17, np.float32)
    kernel = iterated.options(backend="native")
    assert_allclose(kernel(x), np.tanh(last(x)), atol=1e-5)
    stages = [own for own in str(kernel.lower(x)).split("\n  for ") if re.search(r"while\(|carry \S+ f32\[", own)]
    assert len(stages) == 1 and "grid(0, 1)" in stages[0]


def test_no_part_of_a_sum_repeats_a_loop(carried_values_stay):
    @intent.kernel
    def total(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ()]):
        value = x[:]
        for _ in I.domain(0, 20):
            value = value[I.arange(len(value)) * 7 % len(value)] + 1
        y[...] = (value * x[:]).sum()

    assert set(re.findall(r"grid\(0, (\d+)\)", str(total.options(backend="native").lower(shaped(1 << 18))))) == {"1"}


def test_a_released_plan_may_ask_whether_its_target_gathers():
    text = """intent plan 2
kernel example(in x: f32[8], out y: f32[8]) with (backend="reference", target="cpu"):
  chosen = if gathers():
    yield x[:] * 2.0
  else:
    yield x[:] + x[:]
  y[:] = chosen
"""
    assert_array_equal(intent.parse_plan(text)(np.arange(8, dtype=np.float32)), np.arange(0, 16, 2))


@pytest.mark.parametrize("options", [{}, {"chunk": 100}, {"backend": "xla"}])
def test_the_first_few_of_a_long_product(options):
    rng = np.random.default_rng(0)
    q, k = (rng.integers(-3, 4, (n, 8)).astype(np.float32) for n in (21, 1300))  # exact, with many ties
    kernel, order = best_matches.options(**options), stable_order(q @ k.T, descending=True)[:, :3]
    assert_taken(kernel(q, k), q @ k.T + 0, order)
    text = str(kernel.lower(q, k))
    assert ("least(keys, places" in text) == ("backend" not in options) and "merges=true" not in text


@intent.kernel
def only_values(x: I.In["T", ("A", "B")], y: I.Out["T", ("A", "B")], DESCENDING: I.Constexpr[bool]):
    y[:, :] = I.sort(x[:, :], descending=DESCENDING)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("length", [33, 128, 1001])
def test_values_alone_are_sorted_without_their_places(length, descending):
    x = awkward(5, length)
    x[1], x[2] = np.arange(length) % 7 - 3, np.nan
    x.view(np.int32)[2] += np.arange(length, dtype=np.int32)
    for own in (x, x.view(np.int32)):
        plan = only_values.options(backend="native").lower(own, descending)
        assert " sort(" in str(plan).replace("(sort(", " sort(") and "argsort" not in str(plan)
        expected = np.take_along_axis(own, stable_order(own, descending=descending), 1)
        assert_array_equal(np.asarray(plan(own)).view(np.int32), expected.view(np.int32))


def test_the_exchanges_sort_every_short_line():
    """A network that sorts all lines of zeros and ones sorts any. The longer ones get a sample."""
    for length in range(1, MOST_EXCHANGED + 1):
        words = np.arange(1 << length) if length <= 16 else np.random.default_rng(0).integers(1 << length, size=1 << 16)
        lines = [words >> k & 1 for k in range(length)]
        for low, high in exchanges(length):
            lines[low], lines[high] = lines[low] & lines[high], lines[low] | lines[high]
        assert (np.diff(lines, axis=0) >= 0).all()


@pytest.mark.parametrize("shape", [(203, 9), (1, 2), (37, 32)])
def test_each_lane_sorts_a_short_line(shape):
    x = awkward(*shape)
    assert_taken(ordered.options(backend="native")(x, DESCENDING=True), x, stable_order(x, descending=True))


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_of_a_stored_value_keeps_its_zeros(descending):
    @intent.kernel
    def twice(x: I.In[I.f32, ("B", "N")], y: I.Out[I.f32, ("B", "N")]):
        y[:, :] = I.sort(I.sort(x[:, :], descending=True), descending=descending)

    x = np.round(np.random.default_rng(0).standard_normal((19, 128), np.float32))
    found, expected = (np.asarray(twice.options(backend=name)(x)) for name in ("native", "reference"))
    assert (found.view(np.int32) == expected.view(np.int32)).all()
