import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from intent import IntentError, nn
from tests.nn import dense
from tests.nn.dense import REFERENCE, assert_close, assert_same_function, normal

B, Q, K, H, D = 2, 9, 11, 4, 8
ours = functools.partial(nn.dot_product_attention, options=REFERENCE)
q, k, v, BIAS = normal((B, Q, H, D), (B, K, 2, D), (B, K, 2, D), (B, H, Q, K))
MASK = (BIAS > 0) | (np.arange(K) == 0)
LENGTHS = {"query_seq_lengths": np.int32([4, 9]), "key_value_seq_lengths": np.int32([11, 3])}
KEYWORDS = {
    "plain": {},
    "scale": {"scale": 0.7, "implementation": "xla"},
    "causal": {"is_causal": True},
    "lengths": LENGTHS,
    "query lengths": {"query_seq_lengths": LENGTHS["query_seq_lengths"]},
    "causal lengths": {"is_causal": True, **LENGTHS},
    "mask": {"mask": MASK},
    "mask over keys": {"mask": MASK[:1, 0, :1]},
    "mask over heads, lengths": {"mask": MASK[:, :1], **LENGTHS},
    "window alone": {"local_window_size": (3, 0)},
    "symmetric window": {"local_window_size": 2},
    "causal window": {"is_causal": True, "local_window_size": (3, 2)},
}


def heads_first(formula):
    return lambda q, k, v, *rest: formula(*(x.swapaxes(1, 2) for x in (q, k, v)), *rest)[0].swapaxes(1, 2)


def test_signature_extends_jax():
    theirs = list(inspect.signature(jax.nn.dot_product_attention).parameters.values())
    own = list(inspect.signature(nn.dot_product_attention).parameters.values())[: len(theirs)]
    assert [(p.name, p.kind, p.default) for p in own] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize("keywords", KEYWORDS.values(), ids=KEYWORDS)
@pytest.mark.slow
def test_matches_jax(keywords):
    theirs = functools.partial(jax.nn.dot_product_attention, **keywords)
    assert_same_function(functools.partial(ours, **keywords), theirs, q, k, v)


@pytest.mark.parametrize("bias", [BIAS, BIAS[:1], BIAS[:, :1, :1], BIAS[0, 0]], ids=lambda x: str(x.shape))
@pytest.mark.slow
def test_bias_and_residual_match_jax(bias):
    keywords = {"is_causal": True, "return_residual": True}
    theirs = functools.partial(jax.nn.dot_product_attention, **keywords)
    assert_same_function(functools.partial(ours, **keywords), theirs, q, k, v, bias)


@pytest.mark.parametrize("dtype, tolerance", [(jnp.float32, 5e-5), (jnp.bfloat16, 3e-2), (jnp.float16, 4e-3)])
@pytest.mark.slow
def test_compiled_with_every_option(dtype, tolerance):
    keywords = {"mask": MASK, "is_causal": True, "local_window_size": 12, **LENGTHS}

    def theirs(*arrays):
        return jax.nn.dot_product_attention(*(x.astype(jnp.float32) for x in arrays), **keywords).astype(dtype)

    arrays = [x.astype(dtype) for x in (q, k, v, BIAS[:1])]
    own = functools.partial(nn.dot_product_attention, **keywords)
    output, gradients = assert_same_function(own, theirs, *arrays, tolerance=tolerance)
    assert {x.dtype for x in (output, *gradients)} == {np.dtype(dtype)}


def test_unbatched_under_vmap():
    own, theirs = (functools.partial(f, return_residual=True) for f in (ours, jax.nn.dot_product_attention))
    assert_same_function(jax.vmap(own), jax.vmap(theirs), q, k, v, BIAS)


def test_additive_mask_of_the_least_float_matches_jax():
    bias = np.where(MASK & (np.arange(Q)[:, None] > 0), 0, np.finfo(np.float32).min).astype(np.float32)
    assert_close(ours(q, k, v, bias), jax.nn.dot_product_attention(q, k, v, bias))


def test_row_that_sees_nothing():
    output, residual = ours(q, k, v, key_value_seq_lengths=[0, K], return_residual=True)
    assert not output[0].any() and (residual[0] == -np.inf).all() and np.isfinite(residual[1]).all()


def test_segments_softcap_and_own_value_width():
    ids = np.int32([[0] * 4 + [1] * 7, [2, 1, 2, 1, 0, 0, 0, 1, 1, 2, 2]])
    visible = ids[:, None, :Q, None] == ids[:, None, None, :]
    assert_same_function(
        lambda q, k, v, bias: ours(q, k, v, bias, segment_ids=(ids[:, :Q], ids), softcap=1.5),
        heads_first(lambda q, k, v, bias: dense.attention(q, k, v, visible, lambda s: 1.5 * jnp.tanh(s / 1.5) + bias)),
        *(q, k, v[..., :3], BIAS),
    )
    expected = jax.nn.dot_product_attention(k, k, v, mask=ids[:, None, :, None] == ids[:, None, None, :])
    assert_close(ours(k, k, v, segment_ids=ids), expected)


@pytest.mark.parametrize("options", [REFERENCE, None], ids=["reference", "compiled"])
@pytest.mark.slow
def test_sinks_are_one_more_key(options):
    lengths = np.int32([0, 7])

    def formula(q, k, v, sinks):
        k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, 1), (0, 0))) for x in (k, v))
        visible = (np.arange(K + 1) < lengths[:, None, None, None]) | (np.arange(K + 1) == K)
        return dense.attention(q, k, v, visible, lambda s: s.at[..., K].set(sinks[:, None]))

    def own(q, k, v, sinks):
        return nn.dot_product_attention(q, k, v, sinks=sinks, key_value_seq_lengths=lengths, options=options)

    assert_same_function(own, heads_first(formula), q, k, v, np.float32([0.5, -1, 3, -np.inf]))


def test_dropout_drops_weights_and_rescales():
    def dropped(q, k, v, seed=0, **keywords):
        return ours(q, k, v, dropout_rate=0.25, dropout_rng=jax.random.key(seed), **keywords)

    unit = np.broadcast_to(np.eye(K, dtype=np.float32)[None, :, None], (B, K, 2, K))
    keep = np.asarray(dropped(q, k, unit) != 0)
    assert abs(keep.mean() - 0.75) < 0.05
    assert (keep[0] != keep[1]).any() and (keep[:, :, 0] != keep[:, :, 1]).any() and (keep[:, 0] != keep[:, 1]).any()
    assert (keep != (dropped(q, k, unit, seed=1) != 0)).any()
    shared = dropped(q, k, unit, broadcast_dropout=True) != 0
    assert (shared == shared[:1, :, :1]).all() and not shared.all()

    def formula(q, k, v):
        weights = heads_first(dense.attention)(q, k, unit) * keep / 0.75
        return jnp.einsum("bihj,bjhd->bihd", weights, jnp.repeat(v, 2, axis=2))

    assert_same_function(dropped, formula, q, k, v)
    assert not ours(q, k, v, dropout_rate=1, dropout_rng=jax.random.PRNGKey(0)).any()


@pytest.mark.parametrize(
    "name, changes",
    [
        ("query", {"query": q[:, :0]}),
        ("key", {"key": k[:, :0], "value": v[:, :0]}),
        ("query", {"query": q[..., :0], "key": k[..., :0]}),
        ("value", {"value": v[..., :0]}),
        ("key", {"key": k[..., :3]}),
        ("value", {"value": v[:, :3]}),
        ("value", {"value": v.astype(np.float16)}),
        ("query", {"query": q[:, :, :3]}),
        ("query", {"query": q[None]}),
        ("query", {"query": "text"}),
        ("query", {name: x.astype(np.int32) for name, x in (("query", q), ("key", k), ("value", v))}),
        ("mask", {"mask": BIAS}),
        ("mask", {"mask": MASK[..., :3]}),
        ("bias", {"bias": BIAS[:, :3]}),
        ("query_seq_lengths", {"query_seq_lengths": [1, 2, 3]}),
        ("key_value_seq_lengths", {"key_value_seq_lengths": [1.0, 2.0]}),
        ("local_window_size", {"local_window_size": (1, 2, 3)}),
        ("local_window_size", {"local_window_size": 1.5}),
        ("segment_ids", {"segment_ids": np.zeros((B, Q), np.int32)}),
        ("softcap", {"softcap": 0}),
        ("sinks", {"sinks": np.zeros(3)}),
        ("dropout_rate", {"dropout_rate": 2}),
        ("dropout_rng", {"dropout_rate": 0.5}),
        ("implementation", {"implementation": "flash"}),
        ("scale", {"scale": np.ones(2)}),
        ("options", {"options": "xla"}),
    ],
)
def test_bad_input_is_named(name, changes):
    with pytest.raises(IntentError, match=f"'{name}'"):
        ours(**{"query": q, "key": k, "value": v, **changes})
