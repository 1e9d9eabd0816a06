from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from text.programs import PLAN, PLAN_INPUTS
from tools.monoids import attend

import intent
import intent.language as I

Q, K, V = np.random.default_rng(0).standard_normal((3, 1, 12, 4), np.float32)


@pytest.fixture(scope="module", params=["lowered", "parsed"])
def plan(request):
    made = attend.options(tile=4, chunk=4).lower(*[jax.ShapeDtypeStruct(Q.shape, Q.dtype)] * 3, 0.5, STYLE="two bases")
    return made if request.param == "lowered" else intent.parse_plan(str(made))


def test_a_plan_is_called_like_its_kernel(plan):
    expected = attend.options(backend="reference")(Q, K, V, 0.25)
    np.testing.assert_allclose(plan(Q, K, scale=0.25, v=V), expected, atol=1e-5)
    np.testing.assert_allclose(jax.jit(plan)(Q, K, V, 0.25), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((Q, K, V), {}, "the argument 'scale' is missing"),
        ((Q, K, V, 0.5, "flag"), {}, "takes 4 arguments"),
        ((Q, K, V, 0.5), {"out": Q}, "'out' is an Out"),
        ((Q, K, V), {"scal": 0.5}, "did you mean 'scale'"),
        ((Q, K[:, :8], V, 0.5), {}, r"'k' must be f32\[1, 12, 4\], but got f32\[1, 8, 4\]"),
        ((Q, K, V.astype(np.float16), 0.5), {}, "'v' must be f32"),
        ((Q, K, V, V), {}, "'scale' must be a scalar"),
        ((jax.ShapeDtypeStruct(Q.shape, Q.dtype), K, V, 0.5), {}, "'q' is only a shape"),
    ],
)
def test_wrong_arguments(plan, args, kwargs, message):
    with pytest.raises(intent.IntentError, match=message):
        plan(*args, **kwargs)


def test_a_plan_has_no_gradient(plan):
    with pytest.raises(intent.IntentError, match="plan"):
        jax.grad(lambda q: plan(q, K, V, 0.5).sum())(Q)


def test_pictures(plan):
    assert plan.block_map().splitlines()[1:4] == ["+ . .", "# + .", "# # +"]
    cells = [x for x in ElementTree.fromstring(plan._repr_svg_()).iter() if x.get("class")]
    area = {
        kind: sum(int(x.get("width")) for x in cells if x.get("class") == kind) for kind in ("skipped", "full", "mixed")
    }
    assert area == dict.fromkeys(area, 3 * int(cells[0].get("height")))
    assert plan.svg() in plan._repr_html_() and "&quot;mixed&quot;" in plan._repr_html_()


def test_an_updated_array_and_a_default_scalar():
    @intent.kernel
    def shift(x: I.InOut[I.f32, ("N",)], by: I.f32 = 2.0):
        x[:] = x[:] + by

    plan = shift.lower(jnp.zeros(3))
    assert plan(jnp.ones(3)).tolist() == [3, 3, 3] and plan.blocks.total == 0 and plan.block_map() == ""
    assert intent.parse_plan(str(plan))(x=jnp.ones(3), by=1).tolist() == [2, 2, 2]


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_an_edited_plan_stays_inside_its_memory(backend):
    text = PLAN.replace('"xla"', f'"{backend}"')
    x, places, scale = PLAN_INPUTS
    right = np.asarray(intent.parse_plan(text)(*PLAN_INPUTS)[0])

    def edited(old, new, places=places):
        return np.asarray(intent.parse_plan(text.replace(old, new))(x, places, scale)[0])

    assert np.isnan(edited("x[tile * 2 :+", "x[tile * 2 + 4294967296 :+")).all()
    assert not edited("out[tile * 2", "out[tile * 2 - 400000000").any()
    taken = edited("[:, None] % 2", "[:, None]", np.where(places > 1, 2**31 - 1, places).astype(np.int32))
    assert np.isnan(taken[4:]).all() and (taken[:4] == right[:4]).all()
