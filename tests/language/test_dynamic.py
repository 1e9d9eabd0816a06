"""`options(dynamic=...)`: one plan serves a bucket of lengths, and its results are those of the true lengths."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import intent
import intent.language as I
from intent import nn
from intent.checking.samples import candidates
from intent.runtime import records
from intent.tuning.backward import backward_call
from lowering.analysis.placement import stages
from lowering.backends import dispatch
from lowering.backends.native import engine, stage
from lowering.buckets import bucket
from lowering.options import Options

Rows, Vector = I.In[I.f32, ("N", "D")], I.In[I.f32, ("N",)]
BACKENDS = {
    "reference": {},
    "xla": {},
    "native": {},
    "gpu": {"interpret": True, "precision": "highest"},
    "tpu": {"interpret": True, "precision": "highest"},
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def on(backend, function, *symbols):
    return intent.kernel(function).options(dynamic=symbols, backend=backend, **BACKENDS[backend])


def attended(q: Rows, k: I.In[I.f32, ("M", "D")], out: I.Out[I.f32, ("N", "D")]):
    N, M = q.shape[0], k.shape[0]
    visible = I.arange(M)[None, :] <= I.arange(N)[:, None] + (M - N)
    out[:] = I.softmax(I.select(visible, q[:] @ k[:].T * M**-0.5, -I.inf), 1) @ k[:]


def attended_in_jax(q, k):
    visible = jnp.tri(len(q), len(k), len(k) - len(q), bool)
    return jax.nn.softmax(jnp.where(visible, q @ k.T / math.sqrt(len(k)), -jnp.inf)) @ k


def standardized(x: I.In[I.f32, ("D", "N")], out: I.Out[I.f32, ("D", "N")]):
    out[:] = (x[:] - x[:].mean(1, keepdims=True)) / I.sqrt(x[:].var(1, keepdims=True)) + x[:].max(1, keepdims=True)


def standardized_in_jax(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) + x.max(1, keepdims=True)


def from_the_end(x: Vector, out: I.Out[I.f32, ("N",)]):
    steps = I.concatenate([x[1:] - x[:-1], x[-1:]])
    out[:] = I.cumsum(I.flip(steps), 0) / x.shape[0] + x[-1] + I.sort(x[:]) + x[x.shape[0] // 2]


def from_the_end_in_jax(x):
    return jnp.cumsum(jnp.append(jnp.diff(x), x[-1])[::-1]) / len(x) + x[-1] + jnp.sort(x) + x[len(x) // 2]


def decayed(x: Rows, state: I.InOut[I.f32, ("N", "D")]):
    running = I.zeros((x.shape[1],), I.f32)
    for t in range(x.shape[0]):
        running = 0.5 * running + x[t]
        state[t] += running


def decayed_in_jax(x, state):
    return state + jax.lax.scan(lambda running, row: (0.5 * running + row,) * 2, jnp.zeros(x.shape[1]), x)[1]


CASES = {
    "attended": (attended, attended_in_jax, ("N", "M"), lambda n: [normal(n, 8), normal(n + 5, 8)]),
    "standardized": (standardized, standardized_in_jax, ("N",), lambda n: [normal(3, n)]),
    "from_the_end": (from_the_end, from_the_end_in_jax, ("N",), lambda n: [normal(n)]),
    "decayed": (decayed, decayed_in_jax, ("N",), lambda n: [normal(n, 8), normal(n, 8) + 1]),
}


def with_gradients(function, arrays):
    def both(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, *pull_back(normal(*result.shape))

    return jax.jit(both)(*arrays)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_a_bucket_gives_the_results_of_each_length(case, backend, monkeypatch):
    function, formula, symbols, arrays = CASES[case]
    kernel = on(backend, function, *symbols)
    for n in (251, 131) if backend == "native" else (131,):
        for found, expected in zip(with_gradients(kernel, arrays(n)), with_gradients(formula, arrays(n)), strict=True):
            assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
        monkeypatch.setattr(dispatch, "make_plan", None)


def scaled(x: Rows, out: I.Out[I.f32, ("N", "D")]):
    out[:] = x[:] * x.shape[0]


def test_a_bucket_traces_once_and_shares_machine_code(monkeypatch):
    traced, loaded, load = [], set(), engine.load

    def counted(x: Rows, out: I.Out[I.f32, ("N", "D")]):
        traced.append(1)
        out[:] = I.tanh(x[:]) * x.shape[0]

    monkeypatch.setattr(engine, "load", lambda text, *rest: loaded.add(text) or load(text, *rest))
    kernel, counts = intent.kernel(counted).options(dynamic=["N"]), []
    for n in (65, 100, 128, 129):
        assert_allclose(kernel(normal(n, 3)), np.tanh(normal(n, 3)) * n, rtol=1e-5)
        counts.append((len(traced), len(loaded)))
    assert counts[0] == counts[1] == counts[2] < counts[3] and len(traced) == 2


@pytest.mark.parametrize("n", [0, 1, 2, 3])
def test_the_shortest_lengths(n):
    assert_array_equal(on("native", scaled, "N")(normal(n, 3)), normal(n, 3) * n)
    assert bucket(n) == (4 if n == 3 else n)


def test_vmap_and_forward_mode():
    kernel, x = on("native", scaled, "N", "D"), normal(2, 70, 5)
    assert_allclose(jax.vmap(kernel)(x), x * 70, rtol=1e-6)
    assert_allclose(jax.vmap(lambda x: jax.jvp(kernel, (x,), (x + 1,))[1], 2)(x), np.moveaxis(x + 1, 2, 0) * 2)


def read(x: Vector, ids: I.In[I.i32, ("N",)], at: I.In[I.i32, (2,)], out: I.Out[I.f32, ("N",)]):
    out[:] = x[at[0]] + I.cast(ids[at[1]], I.f32)


@pytest.mark.parametrize("backend", ["native", "xla", "gpu"])
def test_the_room_past_the_true_length_is_out_of_bounds(backend):
    kernel, x, ids = on(backend, read, "N"), normal(70), np.arange(70, dtype=np.int32)
    assert_allclose(kernel(x, ids, np.int32([69, 69])), np.full(70, x[69] + 69))
    assert np.isnan(kernel(x, ids, np.int32([70, 0]))).all()
    if backend != "gpu":
        with pytest.raises(intent.IntentError, match="index 70 is out of bounds for axis 0 of 'ids'"):
            kernel(x, ids, np.int32([0, 70]))


def test_a_store_past_the_true_length_reaches_no_other_row():
    def placed(x: I.In[I.f32, ("D", "N")], at: I.i32, out: I.Out[I.f32, ("D", "N")]):
        out[0, at] = x[0, 0]

    assert not np.any(on("native", placed, "N")(normal(3, 70), 70))


def test_arithmetic_on_a_length_is_pythons():
    def parts(x: I.In["T", ("N",)], out: I.Out["T", ("N",)], count: I.Out[I.i32, ()]):
        assert x.shape == out.shape and x.shape[0] > 0
        out[:] = x[:] * (1 / x.shape[0])
        count[()] = I.select(I.arange(x.shape[0]) < 0.1 * x.shape[0], 1, 0).sum() + x.shape[0]

    with jax.enable_x64():
        for dtype in (np.float64, jnp.bfloat16):
            x = normal(30).astype(dtype)
            for found, expected in zip(on("native", parts, "N")(x), intent.kernel(parts)(x)):
                assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("use", [int, math.sqrt, lambda n: [0][n], lambda n: bool(n == 70)])
def test_a_use_that_needs_the_number_is_an_error_at_its_line(use):
    def needy(x: Vector, out: I.Out[I.f32, ("N",)]):
        use(x.shape[0])

    with pytest.raises(intent.IntentError, match=r"(?s)test_dynamic.py.*N is dynamic|N is dynamic.*test_dynamic.py"):
        on("native", needy, "N")(normal(70))


@pytest.mark.parametrize("value, message", [("N", "must be a tuple"), (("M",), "no shape symbol 'M'")])
def test_bad_options(value, message):
    with pytest.raises(intent.IntentError, match=message):
        intent.kernel(scaled).options(dynamic=value)


@pytest.mark.parametrize("backend", ["native", "xla", "gpu"])
def test_a_plan_parses_and_serves_its_bucket(backend):
    plan = on(backend, scaled, "N").lower(normal(70, 3))
    assert "in x: f32[N <= 128, 3]" in str(plan) and str(intent.parse_plan(str(plan))) == str(plan)
    copy = pickle.loads(pickle.dumps(plan))
    assert_allclose(copy(normal(99, 3)), normal(99, 3) * 99, rtol=1e-6)
    with pytest.raises(intent.IntentError, match="serves N from 65 to 128, but got N = 64"):
        copy(normal(64, 3))
    with pytest.raises(intent.IntentError, match="no input has the length M <= 128"):
        intent.parse_plan(str(plan).replace("out out: f32[N <=", "out out: f32[M <="))


def test_blocks_are_counted_at_the_true_lengths():
    arrays, exact = (normal(300, 8), normal(300, 8)), intent.kernel(attended).options(tile=64, chunk=64)
    plans = exact.lower(*arrays), exact.options(dynamic=("N", "M")).lower(*arrays)
    assert plans[0].blocks.skipped == plans[1].blocks.skipped == 10 and plans[1].blocks.total == 25


AS_IF_FIXED = {
    "an index from the end": lambda x, n: x[-n] + x[-(n // 2)] + (2 * x[:])[n - 100],
    "a slice from the end": lambda x, n: x[-(n // 2) :].sum(0) + x[: -(n // 3)].sum(0) + x[n - 100 :].sum(0),
    "a domain from the end": lambda x, n: x[I.domain(0, n)[: -(n // 2)]].sum(0),
    "negative powers": lambda x, n: x[0] * n**-2 + x[1] * 2 ** -(n // 20),
    "len": lambda x, n: x[:].sum(0) / len(x),
    "flattening": lambda x, n: x[:].reshape(-1)[7:11] + x[:].reshape(2 * n, 2).reshape(-1, 4)[-2],
    "pairs of rows": lambda x, n: x[: n // 2 * 2].reshape(-1, 2, 4).max(1).sum(0),
}


@pytest.mark.parametrize("case", AS_IF_FIXED)
def test_a_length_does_what_its_number_would(case):
    def used(x: Rows, out: I.Out[I.f32, ("D",)]):
        out[:] = AS_IF_FIXED[case](x, x.shape[0])

    for n in (71, 110):
        assert_allclose(on("reference", used, "N")(normal(n, 4)), on("reference", used)(normal(n, 4)), atol=1e-6)


@pytest.mark.slow
def test_dynamic_axes_are_joined_and_parted():
    def joined(x: I.In[I.f32, ("B", "N", 4)], out: I.Out[I.f32, ("B", "N", 4)]):
        out[:] = I.softmax(x[:].reshape(-1, 4), 0).reshape(x.shape)

    found = with_gradients(on("native", joined, "B", "N"), [normal(3, 70, 4)])
    assert_allclose(found, with_gradients(lambda x: jax.nn.softmax(x, (0, 1)), [normal(3, 70, 4)]), atol=1e-6)


def test_the_counter_of_a_dynamic_range_is_weak():
    def counting(x: I.In[I.i16, ("N",)], out: I.Out[I.i16, ("N",)]):
        for t in range(len(x)):
            out[t] = x[t] + t

    assert_array_equal(on("reference", counting, "N")(np.ones(70, np.int16)), np.arange(1, 71))


@pytest.mark.parametrize("use, message", [(lambda x: x[:200], "index 199"), (lambda x: I.top_k(x, 200), "k must")])
def test_what_no_length_of_the_bucket_has_is_an_error(use, message):
    def greedy(x: Vector, out: I.Out[I.f32, ("N",)]):
        use(x)

    with pytest.raises(intent.IntentError, match=message):
        on("native", greedy, "N")(normal(70))


PAST_99 = {
    "an index": lambda x: x[99],
    "an index of a value": lambda x: (2 * x[:])[99],
    "an index from the end": lambda x: x[-100],
    "a slice": lambda x: x[90:100].sum(),
    "arithmetic on the length": lambda x: x[len(x) // 2 + 49],
    "top_k": lambda x: I.top_k(x, 100)[0].sum(),
    "the indices of top_k": lambda x: I.cast(I.top_k(x, 100)[1][0], I.f32),
}


@pytest.mark.parametrize("case", PAST_99)
def test_what_passes_the_true_length_is_the_error_that_it_is_without_buckets(case):
    def greedy(x: Vector, out: I.Out[I.f32, ()]):
        out[()] = PAST_99[case](x)

    kernel, exact = on("reference", greedy, "N"), on("reference", greedy)
    assert_allclose(kernel(normal(100)), exact(normal(100)), rtol=1e-6)
    with pytest.raises(intent.IntentError) as expected:
        exact(normal(97))
    for call in (kernel, jax.jit(kernel), kernel.lower):
        with pytest.raises(intent.IntentError) as found:
            call(normal(97))
        assert found.value.message == expected.value.message


@pytest.mark.parametrize("keys", [100, 128])
def test_an_operand_as_long_as_the_queries_is_too_short_for_more_keys(keys):
    q, k = normal(1, 1, 70, 8), normal(1, 1, keys, 8)
    with pytest.raises(intent.IntentError, match=f"reads {keys} places along axis 0 of an array of shape .70."):
        nn.attention(q, k, k, score_fn=lambda score, b, h, i, j, bias: score + bias[j], operands=(normal(70),))


def test_an_index_behind_a_test_of_the_length_is_no_error():
    def careful(x: Vector, out: I.Out[I.f32, ()]):
        if len(x) > 100:
            out[()] = x[100]

    assert [on("native", careful, "N")(np.ones(n, np.float32)) for n in (70, 101)] == [0, 1]


def test_a_length_that_no_input_shows_stays_fixed():
    def first(x: Vector, out: I.Out[I.f32, ("K",)], K: I.Constexpr[int]):
        out[:] = x[:K]

    assert_array_equal(on("reference", first, "N", "K")(normal(70), 5), normal(70)[:5])


def test_check_runs_at_the_true_lengths():
    report = intent.check(on("xla", scaled, "N"), normal(7, 3))
    assert report.ok and any("gradients" in line for line in report.passed)


def test_a_tuning_record_serves_the_bucket(monkeypatch, tmp_path):
    monkeypatch.setenv("INTENT_CACHE", str(tmp_path))
    kernel, shape = intent.kernel(scaled).options(dynamic=("N",)), jax.ShapeDtypeStruct((70, 3), np.float32)
    program = kernel._trace([shape])
    _, arrays = backward_call(program, Options(), next(candidates(program, [shape])).arrays, ())
    assert {x.shape for x in arrays} == {(70, 3)}
    records.save(program, Options(), 16, None, 1.0)
    assert any("tuning record" in note for note in kernel.lower(normal(99, 3)).notes)


def test_nearest_neighbors_plans_once_for_a_bucket(monkeypatch):
    for n in (70, 99):
        x, y = normal(n, 3), normal(n + 1, 3)
        assert_array_equal(nn.nearest_neighbors(x, y, 2)[1], ((x[:, None] - y) ** 2).sum(2).argsort(1)[:, :2])
        monkeypatch.setattr(dispatch, "make_plan", None)


@pytest.mark.parametrize("options", [{}, {"dynamic": ()}])
def test_a_layer_takes_the_schedule_of_a_bucket_or_of_one_length(options):
    def planned(options):
        return nn.attention_plan(*[normal(1, 1, 70, 8)] * 3, options=options)

    plan = planned(options)
    assert bool(plan.program.buckets) == (not options) and str(planned({"schedule": plan.schedule})) == str(plan)


def test_a_layer_names_the_entry_that_fits_no_plan():
    arrays = [normal(1, 1, 70, 8)] * 3
    with pytest.raises(intent.IntentError, match="'tile:other'"):
        nn.attention_plan(*arrays, options={"schedule": nn.attention_plan(*arrays).schedule | {"tile:other": 8}})


@pytest.mark.parametrize("mask", [None, nn.masks.causal()])
def test_a_dynamic_grid_runs_backwards_only_where_later_items_are_longer(mask):
    """Items prefetch for those that follow them."""
    first = stages(nn.attention_plan(*[normal(1, 1, 900, 8)] * 3, mask_fn=mask).program)[0]
    assert stage._in_ends(first).isdisjoint(first.coordinates) == (mask is None)
