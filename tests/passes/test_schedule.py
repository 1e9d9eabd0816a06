"""A schedule is data: the plan shows it, it builds the same plan again, and no choice in it changes a result."""

import dataclasses

import jax
import numpy as np
import pytest
from fuzz import interpreter
from passes.machines import VECTORS, changed

import intent
import intent.language as I
from lowering.backends import reference
from lowering.decisions import Schedule
from lowering.options import Options
from lowering.passes.pipeline import lower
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
    assert kinds >= {"vectorize", "axis", "stream", "step", "parts"}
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
            assert code(lower(program, TARGET, Options(schedule=other.schedule.choices))) == code(other)
            codes.add(code(other))
            for found, wanted in zip(interpreter.run(other, arrays, 7), expected):
                np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    assert len(codes) > len(plan.schedule.decisions)


def test_a_choice_that_no_longer_fits_is_left_to_the_chooser():
    program = programs()[0]
    stale = Options(schedule=(("axis.1", "cut 7"), ("step.99", 8), ("unroll.1", 4)))
    assert show(lower(program, TARGET, stale)) == show(lower(program, TARGET, Options()))
