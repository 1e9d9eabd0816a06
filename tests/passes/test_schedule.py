"""A schedule is data: the plan shows it, it builds the same plan again, and no choice in it changes a result."""

import dataclasses
import gc

import jax
import numpy as np
import pytest
from fuzz import interpreter
from passes.machines import VECTORS, changed

import intent
import intent.language as I
from examples.attention import attention
from intent.doctor.workloads import example, workloads
from lowering.backends import dispatch, reference
from lowering.decisions import Schedule
from lowering.ir.nodes import postorder
from lowering.options import Options
from lowering.passes.pipeline import lower
from lowering.schedule.space import moves
from lowering.text.parser import parse
from lowering.text.printer import show
from lowering.transforms.gradients.reverse import Gradient

TARGET = changed(VECTORS, longest_sum=64, elements=256)


@intent.kernel
def mixed(x: I.In[I.f32, (96, 80)], w: I.In[I.f32, (80, 72)], y: I.Out[I.f32, (96, 72)], top: I.Out[I.f32, (1,)]):
    hidden = I.tanh(x @ w)
    y[:, :] = hidden - hidden.mean(0)
    top[0] = I.region_fold(x[:, :].reshape(-1), 0, lambda rows: rows.max(), I.maximum, -I.inf)


@intent.kernel
def pairs(x: I.In[I.f32, (96, 80)], w: I.In[I.f32, (80, 72)], y: I.Out[I.f32, (96, 72)]):
    for row in I.parallel(96):
        y[row] = I.sin(x[row, :, None] * w[:, :]).sum(0)


def programs():
    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((96, 80), (80, 72))]
    forward = [kernel._trace(arrays) for kernel in (mixed, pairs)]
    return [*forward, Gradient(forward[1], [True, True], Options()).backward([True])]


def code(plan):
    return show(dataclasses.replace(plan, notes=(), settings={}, schedule=Schedule()))


def test_every_kind_of_decision_is_shown_and_read_back():
    plans = [lower(program, TARGET, Options()) for program in programs()]
    kinds = {decision.kind for plan in plans for decision in plan.schedule}
    assert kinds >= {"vectorize", "axis", "stream", "tile", "chunk", "parts"}
    for plan in plans:
        read = parse(show(plan))
        assert (read.schedule, read.notes) == (plan.schedule, plan.notes)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.slow
def test_every_other_way_is_taken_and_gives_the_same_result(position):
    program = programs()[position]
    arrays = [np.random.default_rng(0).standard_normal(x.shape, np.float32) / 4 for x in program.inputs]
    plan, expected = lower(program, TARGET, Options()), reference.run(program, arrays)
    codes = {code(plan)}
    for decision in plan.schedule:
        for way in decision.others[-2:]:
            other = lower(program, TARGET, Options(schedule=((decision.name, way),)))
            assert dict(other.schedule.choices)[decision.name] == way
            assert code(lower(program, TARGET, Options(schedule=other.schedule.choices, is_strict=True))) == code(other)
            codes.add(code(other))
            for found, wanted in zip(interpreter.run(other, arrays, 7), expected):
                np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    assert len(codes) > len(plan.schedule.decisions)


ARRAYS = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((96, 80), (80, 72))]
TOKENS = jax.ShapeDtypeStruct((1, 4, 1000, 64), "bfloat16")
SQUARE = jax.ShapeDtypeStruct((1500, 1500), np.float32)
OPTIONS = [{}, {"backend": "xla", "target": "h100"}, *({"target": own, "interpret": True} for own in ("h100", "v5e"))]


@intent.kernel
def layers(x: I.In[I.f32, ("N", "D")], w: I.In[I.f32, ("D", "D")], y: I.Out[I.f32, ("N", "D")]):
    y[...] = I.tanh(x @ w) @ w


@intent.kernel
def wide(x: I.In[I.f32, ("N", "D")], y: I.Out[I.f32, ("N",)]):
    y[:] = I.cast(I.cast(x[...], I.f64).sum(1), I.f32)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("kernel", "args"),
    [(mixed, ARRAYS), (attention, [*[TOKENS] * 3, 0.1, True]), (layers, [SQUARE] * 2), (wide, [SQUARE])],
    ids=["mixed", "attention", "searched", "no tpu"],
)
def test_a_schedule_replays_to_the_same_text_with_no_search(kernel, args, options, monkeypatch):
    plan = kernel.options(**options).lower(*args)
    monkeypatch.setattr(moves, "improve", lambda *_: pytest.fail("searched"))
    assert str(kernel.options(**options, schedule=plan.schedule).lower(*args)) == str(plan)
    assert intent.parse_plan(str(plan)).schedule == plan.schedule


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"axis:y[96,72]": "cut 7"}, r"'axis:y\[96,72\]' cannot be 'cut 7'; it can be: .*'cut 0'"),
        ({"tile:y[96]": 0}, r"'tile:y\[96\]' cannot be 0"),
        ({"tile:y[96]": "8"}, r"'tile:y\[96\]' cannot be '8'"),
        ({"unroll": 4}, "'unroll' names no site of this plan, whose sites are: backend, "),
        ({"backend": "gpu"}, "'backend' cannot be 'gpu'"),
        ({"tile:y[96]": 8.0}, "the option schedule must be a mapping"),
        ([("tile:y[96]", 8)], "the option schedule must be a mapping"),
    ],
)
def test_an_entry_that_does_not_fit_is_named(schedule, message):
    with pytest.raises(intent.IntentError, match=message):
        layers.options(schedule=schedule).lower(*(jax.ShapeDtypeStruct(x, np.float32) for x in ((96, 72), (72, 72))))


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ({}, {"backend": "xla"}),
        ({}, {"tile:output[1000]": 48, "chunk:k+q+scale[1000]": 100}),
        (OPTIONS[2], {"blocks": "64x32x32 in 16384"}),
        (OPTIONS[2], {"backend": "xla"}),
        (OPTIONS[3], {"blocks": "128x128x128 in 32768"}),
    ],
)
def test_a_few_entries_are_applied_and_the_rest_are_first_guesses(options, schedule):
    args = *[TOKENS] * 3, 0.1, True
    plan = attention.options(**options, schedule=schedule).lower(*args)
    assert (
        schedule.items() <= plan.schedule.items()
        and plan.schedule != attention.options(**options).lower(*args).schedule
    )
    assert plan.backend == plan.schedule["backend"]


def test_a_schedule_that_names_xla_plans_for_no_other_back_end(monkeypatch):
    assert wide.options(**OPTIONS[3]).lower(SQUARE).schedule["backend"] == "xla as a fallback"
    monkeypatch.setattr("lowering.backends.tpu.backend.plan", lambda *_: pytest.fail("planned"))
    plan = wide.options(**OPTIONS[3], schedule={"backend": "xla"}).lower(SQUARE)
    assert plan.schedule["backend"] == "xla" and "passes over the tpu" in plan.notes[0]
    assert str(wide.options(**OPTIONS[3], schedule=plan.schedule).lower(SQUARE)) == str(plan)


@pytest.mark.slow
def test_the_chunks_of_a_gpus_gradient_are_a_site():
    workload = workloads(512, 64, 1)["examples/linear_attention"]
    kernel = example("linear_attention").linear_attention.options(**OPTIONS[2])
    call = kernel.lower(*workload.shapes())._origin.gradient()[1]

    def planned(schedule, **changes):
        options = dataclasses.replace(call.options, schedule=schedule, is_strict=True, **changes)
        return dispatch.make_plan(call.program, options, with_long_chunks=call.with_long_chunks)

    short, long = (planned((("gradient", f"{way} chunks"),)) for way in ("short", "long"))
    assert code(short) != code(long) and "gradient" in dict(call.plan().schedule.choices)
    for plan in (long, call.plan()):
        assert show(planned(plan.schedule.choices)) == show(plan)
    with pytest.raises(intent.IntentError, match="'gradient' names no site"):
        planned((("gradient", "long chunks"),), target="v5e")


def test_a_site_keeps_its_name_whatever_is_decided_at_another():
    @intent.kernel
    def two(x: I.In[I.f32, (96, 80)], w: I.In[I.f32, (80, 72)], a: I.Out[I.f32, (96, 80)], b: I.Out[I.f32, (80, 72)]):
        a[...], b[...] = I.sin(x[...]), I.cos(w[...])

    def sites_of_b(schedule):
        return {name for name in two.options(schedule=schedule).lower(*ARRAYS).schedule if ":b[" in name}

    assert sites_of_b({}) == sites_of_b({"axis:a[96,80]": "whole"}) >= {"axis:b[80,72]", "tile:b[80]"}


def test_a_schedule_is_the_kernels_own_and_not_its_gradients_or_its_batches():
    x, w = np.random.default_rng(0).standard_normal((2, 72, 72), np.float32) / 8
    forced = layers.options(schedule=layers.lower(x, w).schedule)
    np.testing.assert_allclose(jax.vmap(forced, (0, None))(x[None], w)[0], np.tanh(x @ w) @ w, atol=1e-5)
    found, wanted = (jax.grad(lambda x: f(x, w).sum())(x) for f in (forced, lambda x, w: jax.numpy.tanh(x @ w) @ w))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert intent.check(forced, x, w).ok


def test_the_plan_of_the_gradient():
    x, w = np.random.default_rng(0).standard_normal((2, 72, 72), np.float32) / 8
    plan = layers.lower(x, w)
    wanted = jax.vjp(lambda x, w: jax.numpy.tanh(x @ w) @ w, x, w)[1](x)
    np.testing.assert_allclose(plan.backward()(x, w, x), wanted, atol=1e-5)
    with pytest.raises(intent.IntentError, match="only a plan from `lower`"):
        intent.parse_plan(str(plan)).backward()


def standardised(x, w):
    hidden = x @ w
    centred = hidden - hidden.mean(0)
    return centred / (centred * centred).mean(0) ** 0.5


@intent.kernel
def normed(x: I.In[I.f32, (96, 80)], w: I.In[I.f32, (80, 72)], y: I.Out[I.f32, (96, 72)]):
    y[:, :] = standardised(x[:, :], w[:, :])


def residuals_of(plan):
    return {name: way for name, way in plan.backward().schedule.items() if name.startswith("residual")}


RESIDUALS = "residual:w+x[72]", "residual:w+x[72]#2", "residual:w+x[96,72]"


@pytest.mark.slow
@pytest.mark.parametrize("ways", [("yes",) * 3, ("no",) * 3, ("no", "yes", "no")])
def test_a_residual_is_kept_or_computed_again_as_the_schedule_says(ways):
    x, w, cotangent = (
        np.random.default_rng(0).standard_normal(own, np.float32) for own in ((96, 80), (80, 72), (96, 72))
    )
    forced = normed.options(schedule=dict(zip(RESIDUALS, ways)))
    plan = forced.lower(x, w)
    assert residuals_of(plan) == dict(zip(RESIDUALS, ways))
    assert len(plan.backward().program.inputs) == 3 + ways.count("yes")
    for found, wanted in zip(*(jax.vjp(function, x, w)[1](cotangent) for function in (forced, standardised))):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_the_residuals_of_a_gradient_give_the_same_text_again():
    plan = normed.lower(*ARRAYS)
    assert tuple(residuals_of(plan)) == RESIDUALS
    again = normed.options(schedule=plan.schedule | residuals_of(plan)).lower(*ARRAYS)
    assert (str(again), str(again.backward())) == (str(plan), str(plan.backward()))
    assert intent.parse_plan(str(plan.backward())).schedule == plan.backward().schedule


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"residual:x[5]": "yes"}, "names no site of this gradient"), ({RESIDUALS[0]: 1}, "cannot be 1; it can be: ")],
)
def test_a_residual_that_does_not_fit_is_an_error(entry, message):
    with pytest.raises(intent.IntentError, match=message):
        normed.options(schedule=entry).lower(*ARRAYS)


def test_a_plan_does_not_depend_on_what_was_planned_before():
    def shifted():
        @intent.kernel
        def kernel(x: I.In[I.f32, (77, 53)], y: I.Out[I.f32, (77, 53)]):
            is_far = I.indices(I.domain(0, 77))[:, None] + I.indices(I.domain(0, 53))[None, :] > 9
            y[...] = I.select(is_far, x[...], 0.0)

        return kernel

    @intent.kernel
    def other(x: I.In[I.f32, (77, 53)], y: I.Out[I.f32, (77, 53)]):
        columns = I.indices(I.domain(0, 53))[None, :]
        y[...] = x[...] * columns

    x = jax.ShapeDtypeStruct((77, 53), np.float32)
    alone = str(shifted().lower(x))
    gc.collect()
    other.lower(x)
    assert str(shifted().lower(x)) == alone


def test_two_plans_of_a_program_share_no_value_that_could_hold_a_name():
    program = mixed._trace(ARRAYS)
    plans = [dispatch.make_plan(program, Options(backend=backend)) for backend in ("xla", "reference", "reference")]
    values = [{x for x in postorder(own.body.roots) if not x.is_shared} for own in (program, *plans)]
    assert all(values) and sum(map(len, values)) == len(set().union(*values))
    assert gc.isenabled()


def test_a_store_is_not_cut_through_the_load_that_gives_its_length():
    @intent.kernel
    def doubled(x: I.InOut[I.i32, (2, 5)], more: I.In[I.i32, (2, 4, 5)]):
        for row in I.parallel(2):
            for k in I.parallel(4):
                I.scatter_reduce(x, (row, I.indices(I.domain(0, 5))), more[row, k, :], "add")
            head = I.domain(0, I.cast(x[row, :].sum(), I.index) % 5)
            x[row, head] = x[row, head] * 2

    found = doubled(np.int32([[1, 2, 3, 4, 3], [5, 1, 1, 1, 1]]), np.ones((2, 4, 5), np.int32))
    np.testing.assert_array_equal(found, [[10, 12, 14, 8, 7], [18, 10, 10, 10, 5]])


def test_a_product_of_single_elements_beside_a_scalar_argument():
    @intent.kernel
    def least(n: I.In[I.i32, ()], x: I.In[I.f32, (1,)], w: I.In[I.f32, (1, 1)], y: I.Out[I.f32, (2,)]):
        y[:] = I.zeros((2,), I.f32) + (x[:] @ w[I.domain(0, n[()] % 2), :].T).min(0)

    np.testing.assert_array_equal(least(np.array(1, np.int32), np.float32([2]), np.float32([[3]])), [6, 6])
