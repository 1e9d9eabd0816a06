"""What belongs outside a kernel, and names that do not exist: each error says what to do, at the user's line."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import intent
import intent.language as I
from intent import nn, ops

LINEAR = nnx.Linear(4, 4, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("use", "match"),
    [
        (lambda x: nn.attention(x, x, x), "a layer of intent.nn is a whole kernel.*call it outside"),
        (lambda x: nn.flax_attention(x, x, x), "a layer of intent.nn is a whole kernel"),
        (lambda x: nn.linear_cross_entropy(x, x, x), "a layer of intent.nn is a whole kernel"),
        (lambda x: ops.grouped_matmul(x, x, x), "grouped_matmul is a whole kernel"),
        (lambda x: ops.quantized_linear(x, None), "quantized_linear is a whole kernel"),
        (lambda x: LINEAR(x), "layers made of them.*I.from_jax"),
        (lambda x: jnp.tanh(x), "I.from_jax"),
        (lambda x: np.asarray(x), "use the functions of intent.language"),
        (lambda x: I.hypot(x, x), r"try I.from_jax\(jnp.hypot\)"),
        (lambda x: I.arctan2(x, x), r"did you mean I.atan2\?"),
        (lambda x: I.gelu(x), r"try I.from_jax\(jax.nn.gelu\)"),
        (lambda x: I.clip(x, 0, 1), r"did you mean I.clamp\?"),
        (lambda x: I.sigmod(x), r"did you mean I.sigmoid\?"),
        (lambda x: I.program_id(0), "spec/language.md lists what it has"),
        (lambda x: I.atomic.cas(x), "I.atomic has add, max and min"),
    ],
)
def test_the_error_says_what_to_do(use, match):
    @intent.kernel
    def kernel(x: I.In[I.f32, (1, 1, 4, 4)], out: I.Out[I.f32, (1, 1, 4, 4)]):
        out[...] = use(x)

    with pytest.raises(intent.IntentError, match=match) as caught:
        kernel(np.ones((1, 1, 4, 4), np.float32))
    assert (caught.value.source.file, caught.value.source.line) == (__file__, use.__code__.co_firstlineno)
