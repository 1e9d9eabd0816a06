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


KEY = jax.random.key(0)


def noise():
    return jax.random.normal(KEY, (3,))


AS_IN_JAX = {
    "a draw": lambda x, places: x[places] + noise(),
    "dropout": lambda x, places: jax.jit(lambda: x[places // 2 + 1] * jax.random.bernoulli(KEY, 0.5, (3,)))(),
    "drawn integers": lambda x, places: x[places] * jax.random.randint(KEY, (3,), 0, 999),
    "a negative seed": lambda x, places: x[places] + jax.random.normal(jax.random.key(-1), (3,), np.float32),
    "a seed": lambda x, places: x[:3] * jax.random.uniform(jax.random.fold_in(jax.random.key(places[0]), places[1])),
    "a kernel": lambda x, places: taken(x, places.astype(np.int32)) + noise(),
    "a cast that wraps": lambda x, places: taken(x, places.astype(np.int32) * (1 << 30) % 5) + noise(),
    "a loop": lambda x, places: jax.lax.map(lambda at: x[at], places) + noise(),
    "default floats": lambda x, places: x[places] + (jnp.ones(3) + 1e-9 - 1) * 1e9,
    "a scatter": lambda x, places: x.at[places + 1].add(noise()),
    "a slice": lambda x, places: jax.lax.dynamic_slice(x[None], (0, places[1] + 1), (1, 3)) + noise(),
    "sorting": lambda x, places: x[jnp.argsort(-places) + jnp.cumsum(places) % 2] * jax.nn.relu(noise()),
    "one hot": lambda x, places: jax.nn.one_hot(places - 1, 5) @ x + jnp.take_along_axis(x, places, 0) * noise(),
}


@pytest.mark.parametrize("name", AS_IN_JAX)
def test_long_integers_change_no_draw_and_no_default(name):
    function, x, places = AS_IN_JAX[name], torch.arange(5.0, requires_grad=True), torch.tensor([3, 1, 3])
    found = wrap(function)(x, places)
    expected, pull_back = jax.vjp(lambda x: function(x, jnp.array([3, 1, 3])), jnp.arange(5.0))
    assert_close(found, torch.tensor(np.array(expected)))
    assert_close(torch.autograd.grad(found.sum(), x)[0], torch.tensor(np.array(pull_back(jnp.ones_like(expected))[0])))


def test_long_integers_are_exact_beside_draws(mode):
    function = wrap(lambda n: (n, n.sum() * 3 + jnp.arange(2), n > 5, jnp.arange(2), noise()))
    n = torch.tensor([1 << 40, 1])
    expected = n, n.sum() * 3 + torch.arange(2), n > 5, torch.arange(2).int(), torch.tensor(np.array(noise()))
    assert_close(mode(function)(n), expected)


def test_a_function_that_names_a_type_of_64_bits_gets_it():
    found = wrap(lambda n: (n.astype(np.float64) + 0.5 - (1 << 30)) * jnp.ones(1))(torch.tensor([1 << 30]))
    assert found.tolist() == [0.5]


@pytest.mark.parametrize(
    "computed", [lambda n: jax.lax.map(lambda own: own * own, n), lambda n: (n * n).astype(np.int32) * 99991]
)
def test_draws_that_would_change_are_refused(computed):
    with pytest.raises(IntentError, match=r"computes integers from 'n'.*random draws"):
        wrap(lambda x, n: (computed(n), noise()))(torch.ones(1), torch.tensor([1 << 20]))


BY_ITS_TYPE = {
    "a limit": (lambda n: jnp.where(n > 7, n, jnp.iinfo(n.dtype).max).min(), 1 << 40),
    "ones": (lambda n: (n + (jnp.ones_like(n) << 40))[2], (1 << 40) + 7),
    "a cast": (lambda n: (n * 0.5).astype(n.dtype)[0], 1 << 39),
    "a range": (lambda n: (n + jnp.arange(3, dtype=n.dtype) * (1 << 30))[2], (1 << 31) + 7),
    "a search": (lambda n: jnp.searchsorted(jnp.sort(n), n)[1], 2),
}


@pytest.mark.parametrize("name", BY_ITS_TYPE)
def test_what_takes_the_type_of_long_integers_is_exact_beside_default_types(name):
    function, expected = BY_ITS_TYPE[name]
    assert wrap(lambda n: (function(n), jnp.zeros(2)))(torch.tensor([1 << 40, 1 << 41, 7]))[0].item() == expected


def test_a_later_call_traces_only_once_in_each_mode():
    modes = []

    @wrap
    def function(x, places):
        modes.append(jax.config.jax_enable_x64)
        return x[places] + noise()

    arguments = torch.arange(5.0), torch.tensor([3, 1, 3])
    first = function(*arguments)
    modes.clear()
    assert_close(function(*arguments), first)
    assert modes == [True, False]


def test_a_captured_number_may_change_what_fits_32_bits():
    shifts = []
    function = wrap(lambda n: (n + (jnp.ones((), n.dtype) << shifts[-1]), jnp.zeros(2)))
    for shift in (4, 40):
        shifts.append(jnp.int32(shift))
        assert function(torch.tensor([1]))[0].item() == 1 + (1 << shift)
