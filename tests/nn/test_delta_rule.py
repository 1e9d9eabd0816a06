import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from intent import IntentError, nn
from intent.nn.delta_rule import delta_scan
from tests.nn.dense import assert_close, assert_same_function, normal, with_gradients


def token_by_token(q, k, v, log_decay, beta, state):
    def step(state, token):
        q, k, v, gate, beta = token
        state = jnp.where(gate[..., None, None] == -jnp.inf, 0, jnp.exp(gate)[..., None, None] * state)
        correction = beta[..., None] * (v - jnp.einsum("bhd,bhde->bhe", k, state))
        state += k[..., :, None] * correction[..., None, :]
        return state, jnp.einsum("bhd,bhde->bhe", q, state) * q.shape[-1] ** -0.5

    state, outputs = jax.lax.scan(step, state, [jnp.moveaxis(x, 2, 0) for x in (q, k, v, log_decay, beta)])
    return jnp.moveaxis(outputs, 0, 2), state


def inputs(N=75):
    q, k, v, gates, beta, state = normal(*[(1, 2, N, 8)] * 2, (1, 2, N, 5), *[(1, 2, N)] * 2, (1, 2, 8, 5))
    return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -np.abs(gates) / 8, 2 / (1 + np.exp(beta)), state]


def layer(backend):
    options = {"backend": backend, "interpret": backend in ("gpu", "tpu"), "precision": "highest"}
    return functools.partial(nn.gated_delta_rule, options=options)


@pytest.mark.parametrize("backend", ["reference", "xla", "native", "gpu", "tpu"])
@pytest.mark.slow
def test_values_and_gradients_with_packed_documents(backend):
    arrays = inputs()
    arrays[3][0, 1, [7, 32, 63]] = -np.inf
    assert_same_function(layer(backend), token_by_token, *arrays)


def test_a_state_that_goes_out_comes_back_in():
    *tokens, state = inputs()
    first, state = nn.gated_delta_rule(*(x[:, :, :38] for x in tokens), state)
    second, state = nn.gated_delta_rule(*(x[:, :, 37:] for x in tokens), state)
    twice = [np.concatenate([x[:, :, :38], x[:, :, 37:]], 2) for x in tokens]
    assert_close((jnp.concatenate([first, second], 2), state), token_by_token(*twice, inputs()[5]))


def test_one_key_again_and_again_and_very_steep_gates():
    q, k, v, gates, beta, state = inputs()
    gates[:] = 0
    gates[0, 0, 3] = -1e9
    arrays = q, np.broadcast_to(k[:, :, :1], k.shape), v, gates, np.ones_like(beta), state
    assert_close(layer("reference")(*arrays), token_by_token(*arrays))


@pytest.mark.parametrize("spoiled", range(5))
@pytest.mark.slow
def test_nan_stays_in_its_document(spoiled):
    arrays = inputs()
    arrays[3][:, :, [40, 50]] = -np.inf
    others = np.r_[:40, 50:75]

    def seen():
        (outputs, state), gradients = with_gradients(layer("reference"), *arrays)
        return state, gradients[5], [np.asarray(x)[:, :, others] for x in (outputs, *gradients[:5])]

    clean = seen()
    arrays[spoiled][:, :, 45] = np.nan
    assert_close(seen(), clean)


def test_narrow_floats_and_no_tokens():
    *tokens, state = inputs()
    narrow = [x.astype(jnp.bfloat16) for x in tokens]
    outputs, last = layer("reference")(*narrow, state)
    assert (outputs.dtype, last.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close((outputs, last), token_by_token(*(x.astype(np.float32) for x in narrow), state), 1e-2)
    assert_close(nn.gated_delta_rule(*(x[:, :, :0] for x in tokens), state)[1], state)


@pytest.mark.slow
def test_it_plans_as_a_gpu_kernel():
    shapes = [*[(4, 16, 4099, 128)] * 3, *[(4, 16, 4099)] * 2, (4, 16, 128, 128), ()]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16 if n < 3 else jnp.float32) for n, shape in enumerate(shapes)]
    plan = delta_scan.options(target="h100").lower(*arrays)
    assert plan.backend == "gpu" and not any("XLA" in note for note in plan.notes)


def test_a_wrong_beta_is_named():
    *others, beta, _ = inputs()
    with pytest.raises(IntentError, match="'beta' must be"):
        nn.gated_delta_rule(*others, beta[..., None])
