import functools

import jax
import numpy as np
import pytest

from intent import IntentError, nn
from tests.nn.dense import REFERENCE, assert_close, assert_same_function, normal

linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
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
