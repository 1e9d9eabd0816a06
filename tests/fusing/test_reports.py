"""What `explain` and `compare` say."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from fusing.agreement import normal
from jax import lax

import intent
from intent.fusing import comparison
from intent.inspection import census, points

X, Y = normal(*[(512, 8)] * 2)


def explained(f, *shapes, **settings):
    return intent.fuse(f, **settings).explain(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


def attend(x, mask=None):
    return jax.nn.softmax(x @ x.T, where=mask) @ x


def test_savings_come_first_and_then_the_largest_that_is_left():
    def f(x):
        return attend(x), jnp.sort(x[:512] @ x.T), x @ x.T

    explanation = explained(f, (1024, 8))
    savings, largest, other, details = str(explanation).split("\n\n")
    assert "2 declined" in savings and "saves 4.0 MiB, and " in savings and " ms" in savings
    assert largest.startswith("the largest thing that is left: 4.0 MiB of pairs [1024, 1024] at test_reports.py:")
    assert "they are returned\n  instead, return what" in largest and "'sort'" in other and "monoid" in details


def test_time_that_is_paid_for_memory_is_shown():
    assert "but adds" in str(explained(lambda x, y: (x @ y.T).max(1), *[(4096, 2048)] * 2, prefer="memory"))


@pytest.mark.parametrize(
    "f, shapes",
    [
        (lambda x, w: x @ w, [(2048, 64), (64, 192)]),
        (lambda x, up, w: jax.nn.standardize(jnp.tanh(x @ up)) @ w, [(4096, 3), (3, 256), (256, 256)]),
    ],
)
def test_an_activation_is_not_called_pairs(f, shapes):
    explanation = explained(f, *shapes)
    assert not explanation.declined and "pairs" not in str(explanation) and "largest thing" in str(explanation)


opaque = jax.custom_batching.sequential_vmap(attend)


@pytest.mark.parametrize(
    "f, advice",
    [
        (opaque, "fuse the function that you pass"),
        (lambda x: lax.scan(lambda x, _: (opaque(x), None), x, length=2)[0], "fuse the function that you pass"),
        (lambda x: x[:, :1] < x[:, 0], "return what is computed"),
        (lambda x: jnp.argsort(x[:, :1].astype(int) - x[:, 0].astype(int))[0], "spell that step"),
    ],
)
def test_pairs_that_remain_are_declined(f, advice):
    (declined,) = explained(f, (512, 8)).declined
    assert declined.shape == (512, 512) and advice in declined.advice


def test_nothing_runs_until_blocks_that_data_decide_are_asked_for(monkeypatch):
    fused = intent.fuse(lambda x, ids: attend(x, ids[:, None] == ids), options={"tile": 64, "chunk": 64})
    with monkeypatch.context() as patch:
        patch.setattr(fused, "_inputs", None)
        explanation = fused.explain(X, jnp.arange(512) // 256)
        assert "not counted here" in str(explanation)
    (plan,) = explanation.plans
    assert plan.blocks.skipped == 32 == pickle.loads(pickle.dumps(plan)).blocks.skipped


def test_a_large_mask_is_not_computed_to_count_its_blocks(monkeypatch):
    def f(x):
        places = jnp.arange(len(x))
        return attend(x, (places[:, None] ^ places) % 1000 < 100)

    monkeypatch.setattr(census, "count_by_running", None)
    monkeypatch.setattr(points.Points, "in_pieces", None)
    monkeypatch.setattr(points, "Interpreter", None)
    assert "saves 16,384.0 MiB" in str(explained(f, (65536, 8)))


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS", 0)


@pytest.mark.slow
def test_compare_measures_results_and_gradients(briefly):
    def f(arrays, scale, *, mode):
        return {"y": attend(arrays[0] * scale) + arrays[1], "mode": mode, "top": arrays[1].argmax()}

    fused = intent.fuse(f, static_argnames="mode", donate_argnums=0)
    report = fused.compare([X, Y], 0.5, mode="a")
    assert 0 < report.error < 1e-4 and report.fused_bytes < 512 * 512 * 4 <= report.plain_bytes
    assert report.speedup == report.plain_seconds / report.fused_seconds and not X.is_deleted()
    assert str(report).startswith("with gradients") and "speedup" in str(report)


@pytest.mark.parametrize("change, error", [(lambda x: x + 1, 0.5), (lambda x: 2 * x - lax.stop_gradient(x), 1)])
def test_compare_sees_a_wrong_result_and_a_wrong_gradient(briefly, monkeypatch, change, error):
    fused = intent.fuse(lambda x: x * 2)
    run = fused._run
    monkeypatch.setattr(fused, "_run", lambda *own: change(run(*own)))
    assert fused.compare(jnp.ones(4)).error == pytest.approx(error)


@pytest.mark.parametrize(
    "f, x",
    [
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x * 2, x), np.ones(2)),
        (lambda x: x * jnp.nan, np.arange(3)),
        (lambda x: (x.argmax(), jax.random.key(0)), np.ones(2)),
    ],
)
def test_compare_where_there_is_no_gradient(briefly, f, x):
    report = intent.fuse(f).compare(x)
    assert report.error == 0 and str(report).startswith("no gradients")


def test_compare_leaves_a_module_as_it_is(briefly):
    model = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    assert intent.fuse(lambda model, x: model(x)).compare(model, X + 3).error == 0 and not model.mean[...].any()


def test_compare_needs_arrays():
    with pytest.raises(intent.IntentError, match="needs arrays"):
        intent.fuse(attend).compare(jax.ShapeDtypeStruct((8, 8), np.float32))
