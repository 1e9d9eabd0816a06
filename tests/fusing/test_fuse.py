"""What `intent.fuse` sees through, and what it leaves alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from fusing.agreement import assert_agrees, assert_same, normal
from jax import lax

import intent

N = 256
Q, K, V = normal(*[(N, 16)] * 3)


def causal():
    return jnp.tril(jnp.ones((N, N), bool))


def attend(q, k, v, mask=None):
    return jax.nn.softmax(jnp.where(causal() if mask is None else mask, q @ k.T / 4, -jnp.inf)) @ v


def shapes_explained(f, *arrays):
    return intent.fuse(f).explain(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))


def scanned(q, k, v):
    mask = causal()
    return lax.scan(lambda x, _: (x + attend(x, k, v, mask), None), q, length=2)[0]


def checkpointed(q, k, v):
    return jax.checkpoint(attend)(q, k, v, causal())


def branched(q, k, v):
    return lax.cond(q[0, 0] < 9, attend, lambda q, k, v: q + v, q, k, v)


def on_a_mesh(q, k, v):
    mesh = jax.make_mesh((1,), ("heads",), (jax.sharding.AxisType.Auto,))
    heads = jax.shard_map(jax.vmap(attend), mesh=mesh, in_specs=jax.P("heads"), out_specs=jax.P("heads"))
    return heads(q[None], k[None], v[None])


@pytest.mark.slow
@pytest.mark.parametrize("f", [scanned, checkpointed, branched, on_a_mesh])
def test_sees_inside(f):
    (plan,) = assert_agrees(f, Q, K, V).plans
    assert plan.blocks.skipped


def test_sees_inside_while():
    def f(q):
        return lax.while_loop(lambda own: own[0] < 2, lambda own: (own[0] + 1, attend(own[1], K, V)), (0, q))[1]

    assert shapes_explained(f, Q).plans
    np.testing.assert_allclose(intent.fuse(f)(Q), f(Q), atol=1e-5)


def test_a_mapped_loop_whose_length_differs_by_example():
    def f(q, steps):
        return jax.vmap(lambda n: lax.fori_loop(0, n, lambda _, x: attend(x, K, V), q))(steps)

    steps, fused = jnp.array([[1, 0], [3, 2]]), intent.fuse(jax.vmap(f, (None, 0)), options={"backend": "reference"})
    assert fused.explain(Q, steps).plans
    np.testing.assert_allclose(fused(Q, steps), jax.vmap(f, (None, 0))(Q, steps), atol=1e-4)


def test_equal_layers_share_a_kernel():
    explanation = shapes_explained(lambda q, k, v: attend(attend(q, k, v) + q, k, v), Q, K, V)
    assert "2 regions in 1 kernel" in str(explanation)
    assert "test_fuse.py" in str(explanation) and "0.2 MiB" in str(explanation)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_flax_layers(library):
    (x,) = normal((1, N, 32))
    if library == "linen":
        layer = linen.MultiHeadDotProductAttention(2)
        apply = functools.partial(layer.apply, layer.init(jax.random.key(0), x))
    else:
        apply = nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0))
    (plan,) = assert_agrees(lambda x: apply(x, mask=linen.make_causal_mask(x[..., 0])), x).plans
    assert plan.blocks.skipped


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda q: jax.jvp(lambda q: f(q, K, V), [q], [V])[1],
        lambda f: lambda q: jax.vmap(f, (0, None, None))(jnp.stack([q, -q]), K, V),
        lambda f: jax.grad(lambda q: jnp.sin(f(q, K, V)).sum()),
    ],
    ids=["jvp", "vmap", "grad"],
)
def test_under_transforms(transform):
    assert_same(transform(intent.fuse(attend)), transform(attend), Q)


@pytest.mark.slow
def test_around_a_gradient():
    gradient = jax.grad(lambda *arrays: jnp.sin(attend(*arrays)).sum(), (0, 1, 2))
    np.testing.assert_allclose(intent.fuse(gradient)(Q, K, V), gradient(Q, K, V), atol=1e-4)


@pytest.mark.slow
def test_bf16():
    arrays = [x[None, :, None].astype(jnp.bfloat16) for x in (Q, K, V)]
    assert assert_agrees(functools.partial(jax.nn.dot_product_attention, is_causal=True), *arrays, tolerance=0.04).plans


def test_pytrees_and_static_arguments():
    @intent.fuse(static_argnames="mode")
    def f(arrays, *, mode):
        return {"y": attend(*arrays["qkv"]) if mode == "attend" else None, "n": 3}

    found = f({"qkv": (Q, K, V)}, mode="attend")
    np.testing.assert_allclose(found["y"], attend(Q, K, V), atol=1e-5)
    assert found["n"] == 3 and f({}, mode="none")["y"] is None


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0] * jnp.cos(primals[0])))


def test_a_custom_derivative_is_honoured():
    q, k = (jnp.round(x * 2) / 4 for x in (Q, K))  # so that the products are exact
    assert assert_agrees(lambda q, k, v: rounded(q @ k.T) @ v / N, q, k, V).plans


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


def printing(s):
    jax.debug.callback(lambda _: None, s)
    return s


@pytest.mark.parametrize(
    "change, reason",
    [(jnp.sort, "'sort'"), (reversed_gradient, "custom derivative"), (printing, "side effect")],
)
def test_what_cannot_be_taken_stays(change, reason):
    explanation = assert_agrees(lambda q, k, v: jax.nn.softmax(change(q @ k.T)) @ v, Q, K, V)
    assert not explanation.plans
    assert reason in str(explanation.declined[0]) and "test_fuse.py" in str(explanation.declined[0])


def test_a_custom_derivative_that_cannot_be_traced():
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvp(lambda primals, tangents: None)

    def f(q):
        return square(q @ K.mT).sum(-1)

    np.testing.assert_allclose(intent.fuse(f)(Q), f(Q), rtol=1e-5)
    assert "custom derivative raises" in intent.fuse(f).explain(Q).declined[0].reason


def test_pairs_that_are_returned_stay():
    explanation = shapes_explained(lambda q, k, v: (p := jax.nn.softmax(q @ k.T), p @ v), Q, K, V)
    assert not explanation.plans and "returned" in str(explanation)


def test_nothing_to_gain():
    x, up, down = normal((512, 128), (128, 512), (512, 128))
    explanation = shapes_explained(lambda x, up, down: jax.nn.gelu(x @ up) @ down, x, up, down)
    assert not explanation.plans and not explanation.declined
    assert "ordinary activation" in str(explanation) and "pairs" not in str(explanation)


def test_effects_keep_their_order():
    seen = []

    def f(q):
        jax.debug.callback(lambda _: seen.append(1), y := attend(q, K, V), ordered=True)
        jax.debug.callback(lambda: seen.append(2), ordered=True)
        return y

    intent.fuse(f)(Q)
    jax.effects_barrier()
    assert seen == [1, 2]


@pytest.mark.parametrize(
    "arguments, settings, message",
    [((3,), {}, "takes a function"), ((attend,), {"options": {"tiles": 3}}, "no option 'tiles'")],
)
def test_bad_arguments(arguments, settings, message):
    with pytest.raises(intent.IntentError, match=message):
        intent.fuse(*arguments, **settings)


def test_calls_that_no_region_enters_stay_calls():
    def block(x):
        x = jax.nn.standardize(x)
        return jax.nn.standardize(x + jax.nn.softmax(x @ x.T) @ x)

    (x,) = normal((256, 8))
    (call,) = jax.make_jaxpr(intent.fuse(block))(x).eqns
    names = [eqn.params.get("name", eqn.primitive.name) for eqn in call.params["jaxpr"].eqns]
    assert names == ["standardize", "fused", "add", "standardize"]


def test_a_function_of_a_library_is_named_by_the_line_that_fused_it():
    fused = intent.fuse(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    (plan,) = fused.explain(*[jax.ShapeDtypeStruct((1, 512, 2, 16), np.float32)] * 3).plans
    assert "reductions at test_fuse.py:" in plan.notes[0]
