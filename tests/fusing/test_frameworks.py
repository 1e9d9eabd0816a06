"""`intent.fuse` in the place of `jax.jit`, and inside the transforms of Equinox, Flax and Haiku."""

import dataclasses
import functools
import pathlib
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from fusing.agreement import normal

import intent
from intent.fusing.regions import Region

(X,) = normal((1, 256, 16))


def attend(x):
    return jax.nn.softmax(x @ x.mT) @ x


def loss(model, x):
    return (model(x) ** 2).mean()


def attention(**settings):
    return nnx.MultiHeadAttention(2, 16, decode=False, deterministic=False, rngs=nnx.Rngs(0), **settings)


def assert_same_state(a, b):
    def arrays(model):
        leaves = jax.tree.leaves(model)
        return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]

    for found, expected in zip(arrays(a), arrays(b), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@dataclasses.dataclass(eq=False)
class Settings:
    scale: float


def test_inside_a_trace_only_arrays_are_traced():
    def f(model, x):
        y = model["activation"](x[:, : model["length"]]) * model["settings"].scale
        return {"y": y if model["is_on"] else -y, "name": model["name"]}

    fused, settings = intent.fuse(f), Settings(2.0)
    model = {"activation": jnp.tanh, "length": 3, "is_on": False, "name": "a", "settings": settings}

    def around(x):
        found = fused(model, x)
        assert found["name"] == "a"
        return found["y"]

    for settings.scale in (2.0, 3.0):
        np.testing.assert_allclose(jax.jit(lambda x: around(x))(X), f(model, X)["y"], rtol=1e-5)


def test_numbers_of_different_types_share_no_trace():
    fused = intent.fuse(lambda x, n: x * n)
    found = jax.jit(lambda x: (fused(x, 1), fused(x, 1.0)))(jnp.arange(2))
    assert [x.dtype for x in found] == [jnp.int32, jnp.float32]


def test_outside_a_trace_a_number_is_traced_once():
    traces = []
    fused = intent.fuse(lambda x, scale: traces.append(1) or x * scale)
    for scale in (2.0, 3.0):
        np.testing.assert_allclose(fused(X, scale), X * scale, rtol=1e-5)
    assert len(traces) == 1


def test_a_static_module_is_passed_as_it_is():
    model = nnx.Linear(16, 2, rngs=nnx.Rngs(0))
    fused = intent.fuse(lambda own, x: own(x) * (own is model), static_argnames="own")
    np.testing.assert_allclose(fused(model, X), model(X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: nnx.jit(nnx.value_and_grad(f))], ids=["eager", "grad"])
def test_dropout_and_batch_norm_update_their_state(transform):
    def run(f):
        model = nnx.Sequential(nnx.BatchNorm(16, momentum=0.5, rngs=nnx.Rngs(0)), attention(dropout_rate=0.3))
        step = transform(f)
        return model, [jax.tree.leaves(step(model, X + 3))[0] for _ in range(2)]

    (found, losses), (expected, plain_losses) = run(intent.fuse(loss)), run(loss)
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-4)
    assert_same_state(found, expected)
    assert intent.fuse(loss).explain(found, X).plans


@pytest.mark.slow
def test_a_whole_training_step():
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(loss)(model, x))

    def trained(f):
        model = attention()
        optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
        for _ in range(2):
            f(model, optimizer, X)
        return model, optimizer

    assert_same_state(trained(nnx.jit(intent.fuse(step))), trained(nnx.jit(step)))


def test_a_shared_module_stays_one_and_may_gain_variables():
    def f(first, second, x):
        first.seen = nnx.Intermediate(x.sum())
        return first(x) - second(x)

    found, expected = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    np.testing.assert_array_equal(intent.fuse(f)(found, found, X), f(expected, expected, X))
    assert_same_state(found, expected)


def test_a_module_that_does_not_change_may_come_from_outside_the_trace():
    model, fused = nnx.Linear(16, 2, rngs=nnx.Rngs(0)), intent.fuse(loss)
    np.testing.assert_allclose(jax.grad(lambda x: fused(model, x))(X), jax.grad(loss, 1)(model, X), atol=1e-6)


def test_it_is_lowered_and_donates_as_jit_does():
    fused, x = intent.fuse(attend, donate_argnums=0), X + 0
    assert fused.eval_shape(X).shape == X.shape
    assert fused.explain(x).plans and not x.is_deleted()
    np.testing.assert_allclose(fused.lower(X).compile()(X + 0), attend(X), atol=1e-4)
    intent.fuse(lambda x: -x, donate_argnames="x")(x)
    assert x.is_deleted()


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


@pytest.mark.parametrize("passed", [lambda own: own, lambda own: own.__call__, lambda own: lambda x: own(x)])
def test_a_callable_that_has_changed_is_traced_again(passed):
    scale, fused = Scale(1.0), jax.grad(intent.fuse(lambda x, f: f(x).sum()))
    function = passed(scale)
    for scale.factor in (1.0, 5.0):
        np.testing.assert_array_equal(fused(np.ones(2), function), [scale.factor] * 2)


def test_the_sign_of_a_zero_that_is_passed_on_counts():
    fused = intent.fuse(lambda x, zero: jax.numpy.arctan2(zero, x))
    np.testing.assert_allclose(jax.jit(lambda x: [fused(x, 0.0), fused(x, -0.0)])(-1.0), [np.pi, -np.pi])


def test_a_function_that_reads_the_same_values_is_traced_once():
    traces, factor = [], 2.0
    fused = jax.grad(intent.fuse(lambda x, f, g: traces.append(1) or g(f(x)).sum()))
    functions = (lambda x: jnp.abs(x) * factor), functools.partial(jax.nn.leaky_relu, negative_slope=0.5)
    for factor, count in ((2.0, 1), (2.0, 1), (3.0, 2)):
        np.testing.assert_array_equal(fused(np.ones(2), *functions), [factor] * 2)
        assert len(traces) == count


def test_a_function_that_reads_a_list_or_itself_is_traced_again():
    factors, fused = [1.0], jax.grad(intent.fuse(lambda x, f: f(x).sum()))

    def scaled(x, depth=1):
        return scaled(x, 0) if depth else x * factors[0]

    for factors[0] in (2.0, 3.0):
        np.testing.assert_array_equal(fused(np.ones(2), scaled), factors * 2)


@pytest.mark.slow
def test_outside_a_trace_an_equinox_model_keeps_its_flags_and_functions():
    keys, traces = jax.random.split(jax.random.key(0)), []
    model = eqx.nn.MultiheadAttention(2, 16, key=keys[0]), eqx.nn.MLP(16, 4, 16, 1, key=keys[1])

    def f(model, x):
        traces.append(1)
        return jax.vmap(model[1])(model[0](x, x, x))

    fused = intent.fuse(f)
    found = [fused(model, X[0, :8]) for _ in range(2)]
    assert len(traces) == 1 and fused.explain(model, X[0]).plans
    np.testing.assert_allclose(found[1], jax.jit(lambda x: f(model, x))(X[0, :8]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["Equinox", "Flax nnx", "Flax linen", "Haiku"])
def test_the_manuals_recipe_gives_what_it_gives_unfused(framework, monkeypatch):
    page, kernels, run = (pathlib.Path(__file__).parents[2] / "docs/fuse.md").read_text(), [], Region.run
    blocks = [re.search(f"# {title}\n.*?```py\n(.*?)```", page, re.DOTALL)[1] for title in ("Models", framework)]

    def outcome():
        exec("".join(blocks), names := {"__name__": __name__})
        return [names[name] for name in ("value", "gradient", "state")]

    monkeypatch.setattr(Region, "run", lambda *own: kernels.append(1) or run(*own))
    found = outcome()
    monkeypatch.setattr(intent, "fuse", lambda f: f)
    assert kernels and all(map(jax.tree.leaves, found))
    assert_same_state(found, outcome())


def test_a_module_that_is_returned_is_the_callers_own():
    model = nnx.Linear(16, 2, rngs=nnx.Rngs(0))
    assert intent.fuse(lambda model, x: (model, model(x)))(model, np.ones((3, 16)))[0] is model


@pytest.mark.parametrize(
    "called", [lambda own: own, lambda own: own.__call__, lambda own: functools.partial(lambda m, x: m(x), own)]
)
def test_a_module_that_is_the_function_has_its_state_read_and_updated(called):
    model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    fused, x = intent.fuse(called(model)), np.float32([[3], [5]])
    fused(x)
    model.scale[...] = jnp.full(1, 7.0)
    np.testing.assert_allclose(fused(x), [[-7], [7]], rtol=1e-4)
    np.testing.assert_allclose(model.mean[...], [3])


def test_a_compiled_function_takes_modules_and_flags():
    model, x = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), np.float32([[3], [5]])
    fused = intent.fuse(lambda scale, own, x, name: (own(x) * scale, name), static_argnums=0)
    compiled = fused.lower(2, model, x, "a").compile()
    y, name = compiled(model, x, "a")
    assert name == "a" and compiled.as_text()
    np.testing.assert_allclose([*y[:, 0], *model.mean[...]], [-2, 2, 2], rtol=1e-4)


def test_a_flag_is_passed_on_outside_a_trace():
    assert intent.fuse(lambda x, is_on: x if is_on else -x)(2.0, is_on=False) == -2


def test_an_equinox_model_that_is_returned_keeps_its_numbers():
    model = intent.fuse(lambda own: own)(eqx.nn.Dropout(0.25))
    assert type(model.p) is float and model.inference is False


def test_inside_a_trace_numpys_lengths_and_strings_and_returned_numbers_are_not_traced():
    fused = intent.fuse(lambda x, length, names: (x[:length], len(names)))

    def around(x):
        y, count = fused(x, np.int64(4), np.array(["a", "b"]))
        return y.reshape(count, -1)

    np.testing.assert_array_equal(jax.jit(around)(np.arange(6)), [[0, 1], [2, 3]])


def test_inside_a_trace_a_dict_keeps_its_order():
    fused = intent.fuse(lambda layers: {"z": jnp.stack([*layers.values()]), 0: None})
    found = jax.jit(lambda x: [*fused({"b": x, "a": 2 * x, 1: 3 * x}).values()])(1.0)
    np.testing.assert_array_equal(found[0], [1, 2, 3])
