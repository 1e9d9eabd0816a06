import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from intent import IntentError, nn
from tests.nn.dense import REFERENCE, assert_close, assert_same_function, normal

adapter = functools.partial(nn.flax_attention, options=REFERENCE)
(x,) = normal((2, 3, 6, 8))


def layer(**keywords):
    return nnx.MultiHeadAttention(2, 8, **{"decode": False, "rngs": nnx.Rngs(0), **keywords})


def test_linen_with_two_batch_axes_and_a_float_mask():
    own, theirs = linen.MultiHeadAttention(2, attention_fn=adapter), linen.MultiHeadAttention(2)
    weights, mask = jax.jit(theirs.init)(jax.random.key(0), x), linen.make_causal_mask(x[:1, :, :, 0])
    assert_same_function(*(functools.partial(module.apply, mask=mask) for module in (own, theirs)), weights, x)


def test_nnx_compiled():
    def applied(module):
        return lambda weights, x: nnx.merge(nnx.graphdef(module), weights)(x, mask=nnx.make_causal_mask(x[..., 0]))

    theirs = layer()
    assert_same_function(applied(layer(attention_fn=nn.flax_attention)), applied(theirs), nnx.state(theirs), x[0])


def test_nnx_decodes_with_its_cache():
    own = layer(attention_fn=adapter, decode=True)
    own.init_cache(x[0].shape)
    steps = np.concatenate([own(x[0, :, n : n + 1]) for n in range(6)], axis=1)
    assert_close(steps, layer()(x[0], mask=nnx.make_causal_mask(x[0, ..., 0])))


def test_dropout_follows_deterministic():
    own = layer(attention_fn=adapter, dropout_rate=0.5)
    expected = layer()(x[0])
    assert_close(own(x[0], deterministic=True), expected)
    assert not np.allclose(own(x[0], deterministic=False, rngs=nnx.Rngs(1)), expected, atol=1e-2)


def test_weights_cannot_be_sown():
    with pytest.raises(IntentError, match="sow_weights"):
        layer(attention_fn=adapter)(x[0], sow_weights=True)


def test_every_keyword_of_flax_is_named():
    theirs = {name for flax in (linen, nnx) for name in inspect.signature(flax.dot_product_attention).parameters}
    assert theirs <= set(inspect.signature(nn.flax_attention).parameters)


def test_an_einsum_override_is_refused_and_not_dropped():
    overrides = dict.fromkeys(["qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"], lambda: jnp.einsum)
    with pytest.raises(IntentError, match="cannot honour 'qk_attn_weights_einsum'"):
        linen.MultiHeadAttention(2, attention_fn=adapter, **overrides).init(jax.random.key(0), x)
    with pytest.raises(IntentError, match="no keyword 'soft_cap'; did you mean 'softcap'"):
        adapter(x, x, x, soft_cap=3.0)


def test_promote_dtype_is_called():
    def doubled(arrays, dtype):
        return [2 * own for own in arrays]

    assert_close(adapter(x, x, x, promote_dtype=doubled, force_fp32_for_softmax=True), adapter(2 * x, 2 * x, 2 * x))
