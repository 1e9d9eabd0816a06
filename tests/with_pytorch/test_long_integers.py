"""PyTorch's integers have 64 bits, and most JAX functions are written for 32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import intent
import intent.language as I
from intent import IntentError
from intent.torch import wrap


@intent.kernel
def taken(x: I.In[I.f32, ("N",)], places: I.In[I.i32, ("M",)], y: I.Out[I.f32, ("M",)]):
    y[...] = x[places]


FUNCTIONS = {
    "a kernel's integers": lambda x, places: taken(x, places),
    "a jitted kernel": jax.jit(taken),
    "a kernel's floats": lambda x, places: taken(x + jnp.zeros(5), np.arange(5, dtype=np.int32))[places],
    "a carried value": lambda x, places: jax.lax.scan(lambda _, at: (x[at], x[at]), jnp.zeros(()), places)[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_that_needs_32_bits_gets_them_if_they_fit(name):
    x, places, function = torch.arange(5.0, requires_grad=True), torch.tensor([3, 1, 3]), wrap(FUNCTIONS[name])
    found = function(x, places)
    assert_close((found, *torch.autograd.grad(found.sum(), x)), (x[places], torch.tensor([0.0, 1, 0, 2, 0])))
    with pytest.raises(IntentError, match="holds an integer of more than 32 bits"):
        function(x, places + (1 << 32))


@pytest.mark.parametrize("grown", [jnp.sum, jax.jit(jnp.cumsum), lambda n: n + 2, lambda n: n[::-1] * n > 0])
def test_integers_that_might_overflow_are_not_narrowed(grown):
    function = wrap(lambda x, places, counts: (taken(x, places), grown(counts)))
    with pytest.raises(IntentError, match=r"(?s)'places' must be i32.*x64 mode"):
        function(torch.ones(5), torch.tensor([0]), torch.tensor([(1 << 31) - 1] * 2))
