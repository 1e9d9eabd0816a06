"""What each analysis says of random expressions, against their values. `INTENT_PROOFS=FIRST:LAST` takes other seeds."""

import os

import numpy as np
import pytest
from proofs import derived
from proofs.expressions import Expression, N
from proofs.formulas import Formula, drawn
from proofs.numbers import ORDINARY, SPECIAL, evaluate, is_same, parameter, tangent

from lowering import build, ops
from lowering.analysis.boxes import Boxes
from lowering.analysis.exponents import infinity, relatives, scores_of
from lowering.analysis.faults import FaultFlow
from lowering.analysis.motion import AT_REST, Motion, motions, shifted
from lowering.analysis.predicates import assuming
from lowering.analysis.ranges import Solver
from lowering.analysis.rounding import is_weight, narrowest
from lowering.ir.degree import Degree
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Region, postorder
from lowering.ir.op import Fault
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BF16, BOOL, F16, F32, F64, I8, I32, INDEX, U8
from lowering.ops import strong
from lowering.ops.reductions import reduces_by
from lowering.rewriting.factors import factored
from lowering.simplify.linear import linear
from lowering.transforms.monoids.magnitudes import Magnitudes, Unbounded

SEEDS = range(*map(int, os.environ.get("INTENT_PROOFS", "0:400").split(":")))
INTEGERS = INDEX, INDEX, I8, U8, I32, BOOL
LINEAR = ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.NEG


def proof(check):
    """A test that checks each seed. The check says whether the analysis claimed anything, which it often must."""

    def test():
        claims = 0
        for seed in SEEDS:
            try:
                with np.errstate(all="ignore"):
                    claims += bool(check(seed))
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
        assert claims > len(SEEDS) / 20

    return test


def stretched(*arrays):
    return np.broadcast_arrays(*(np.asarray(x, float) for x in arrays))


@proof
def test_the_simplifier_keeps_values(seed):
    dtypes = INTEGERS if seed % 2 else (F32, F32, BF16, F16, I8, BOOL)
    expression = Expression(seed, dtypes)
    with build.setting(simplifying=False):
        x = expression.value(expression.rng.choice(dtypes), 4)
    simpler = Rewriter()(x)
    for _ in range(3):
        values = expression.drawn([own + 0.0 for own in SPECIAL])  # a known zero may be added or not, whatever its sign
        parts = evaluate(list(postorder([x])), values)
        if not any(own.dtype.kind not in "biu" and np.signbit(own[own == 0]).any() for own in parts):
            assert is_same(*evaluate([x, simpler], values), 1e-5).all()
    return simpler is not x


@proof
def test_intervals_linear_forms_and_boxes_hold(seed):
    expression = Expression(seed, INTEGERS)
    x = expression.value(expression.rng.choice(INTEGERS), 3)
    form = x if x.dtype is BOOL else linear(x).node()
    found, again, low, high = evaluate([x, form, *Boxes().of(x)], expression.drawn())
    assert bounds(x)[0] <= found.min() and found.max() <= bounds(x)[1]
    assert (found == again).all() and low <= found.min() and found.max() <= high
    return bounds(x) != x.dtype.limits


@proof
def test_a_range_holds_every_block_that_a_mask_meets(seed):
    number = parameter(INDEX, limits=(0, 7))
    leaves = [build.along(build.span(number * N, N), 0, 2), number] * 3
    functions = ops.ADD, ops.SUB, ops.NEG, ops.MAXIMUM, ops.MINIMUM, ops.FLOORDIV, ops.MUL, ops.AND, ops.OR, ops.NOT
    expression = Expression(seed, [INDEX], leaves, functions)
    condition, values = Boxes().of(expression.value(BOOL, 3))[seed % 2], expression.drawn()
    found = Solver(number, build.index(8)).where(condition)
    inside = set(range(*map(int, evaluate([found.begin, found.end], values))))
    solutions = {k for k in range(8) if evaluate([condition], values | {number: k})[0]}
    assert inside == solutions if found.exact else inside >= solutions
    return 0 < len(inside) < 8


@proof
def test_what_follows_from_a_predicate_follows(seed):
    expression = Expression(seed, [BOOL])
    predicate, is_checked = expression.value(BOOL, 2), False
    for flags in ({own: expression.rng.random() < 0.5 for own in expression.parameters} for _ in range(3)):
        (found,) = evaluate([predicate], flags)
        for node, value in assuming(predicate, bool(found.all())).items() if found.all() == found.any() else ():
            assert np.array_equal(*evaluate([node, value], flags))
            is_checked |= node is not predicate
    return is_checked


@proof
def test_an_infinity_is_one(seed):
    hidden = parameter(BOOL, N, N)
    leaves = [build.const(-np.inf, F32), build.select(hidden, parameter(F32, N, N), -np.inf), hidden]
    expression = Expression(seed, [F32, F16, I8], leaves, [*LINEAR, ops.MAXIMUM, ops.AND])
    x, rng = expression.value(F32, 3), np.random.default_rng(seed)
    values = expression.drawn() | {hidden: rng.random((N, N)) < 0.5, leaves[1].args[1]: rng.normal(size=(N, N))}
    (found,) = evaluate([x], values)
    for sign, is_shown in ((infinity(x), False), (infinity(x, hidden), values[hidden])):
        assert not sign or (is_shown | np.isnan(found) | (found == sign * np.inf)).all()
    return infinity(x, hidden)


@proof
def test_magnitudes_bound_each_row(seed):
    expression = Expression(seed, [F32, F32, BF16, I8])
    x = build.broadcast(expression.value(F32, 3), (N, N))
    try:
        ends = Magnitudes(F32).of(x, 1)
    except Unbounded:
        return False
    found, low, high = evaluate([x, *ends], expression.drawn([*SPECIAL, -1e9, 1e30] if seed % 2 else ORDINARY))
    slack = 1e-5 * np.nan_to_num(np.abs(found), posinf=0)
    assert not ((found < low - slack) | (found > high + slack)).any()
    return True


@proof
def test_motions_predict_values_and_derivatives(seed):
    """Each row moves by an amount of its own."""
    top, total, rng = parameter(F64, N, 1), parameter(F64, N, 1), np.random.default_rng(seed)
    functions = *LINEAR, ops.EXP, ops.LOG, ops.SQRT, ops.MAXIMUM, ops.STOP_GRADIENT, ops.FLOOR
    leaves = [top, total, ops.EXP(-top), ops.LOG(total)]
    expression = Expression(seed, [F64, I32], leaves, functions)
    x, step = expression.value(F64, 2 + seed % 2), parameter(F64, N, 1)
    moving = {top: shifted(top), total: Motion(Degree(scale=-1), (0,))}
    values = expression.drawn(rng.normal(size=99)) | {own: rng.uniform(0.5, 3, (N, 1)) for own in (top, total, step)}

    def amounts(motion):
        return values[step].reshape([N if k in motion.rows else 1 for k in range(2)]) if motion != AT_REST else 0

    (motion,), (slight,), (before,) = motions([x], moving), motions([x], moving, slightly=True), evaluate([x], values)
    if motion is not None:
        d, moved = amounts(motion), {top: values[top] + values[step], total: values[total] * np.exp(-values[step])}
        expected = (before + motion.degree.shift * d) * np.exp(motion.degree.scale * d)
        assert is_same(evaluate([x], values | moved)[0], expected, 1e-7).all()
    if slight is not None:
        (found,) = evaluate([tangent(x, {top: step, total: -total * step})], values)
        expected = (slight.degree.shift + slight.degree.scale * before) * amounts(slight)
        assert (is_same(found, expected, 1e-7) | ~np.isfinite(before) | ~np.isfinite(found)).all()
    return slight is not None and not x.free.isdisjoint(moving)


@proof
def test_a_fault_that_is_tolerated_shows(seed):
    x, rng = parameter(F32, N, N), np.random.default_rng(seed)
    expression = Expression(seed, [F32, F16, I8], [x, x])
    y, values = expression.value(F32, 3), expression.drawn(SPECIAL) | {x: rng.choice(ORDINARY, (N, N))}
    fault = FaultFlow(Region((), (), ())).tolerances([y]).get(x, Fault.NONE)
    if fault:
        wrong = rng.choice([np.nan] if fault is Fault.NAN else [np.nan, np.inf, -np.inf], (N, N))
        (right,), (found,) = (
            evaluate([y], values | {x: own})
            for own in (values[x], np.where(rng.random((N, N)) < 0.2, wrong, values[x]))
        )
        assert (is_same(found, right) | ~np.isfinite(found)).all()
    return fault


@proof
def test_factors_and_narrow_types_and_strong_zeros_keep_finite_values(seed):
    expression = Expression(seed, [F32, BF16, I8], functions=[ops.MUL, ops.MUL, ops.ADD, ops.NEG, ops.DIV])
    x = expression.value(F32, 3)
    live, values = strong.live(x), expression.drawn(np.random.default_rng(seed).normal(size=99))
    found, again, narrow = evaluate([x, factored(x).node, build.cast(x, narrowest(x))], values)
    assert (is_same(found, again, 1e-2) | ~np.isfinite(again.astype(float))).all()
    assert is_same(*stretched(found, narrow)).all()
    assert live is None or (evaluate([live], values)[0] | (found == 0) | np.isnan(found)).all()
    return factored(x).factors


@proof
def test_an_exponential_is_as_small_as_it_is_said_to_be(seed):
    *_, e, _, p = Formula(seed, dtype=F64).softmax()
    nodes, rng, is_checked = list(postorder([p, e])), np.random.default_rng(seed), False
    values = {x: drawn(x.dtype, x.shape, rng) for x in nodes if isinstance(x.op, ops.Param)}
    found = dict(zip(nodes, evaluate(nodes, values)))
    if not all(np.isfinite(found[x]).all() for x in nodes if reduces_by(x, ops.MAXIMUM)):
        return False
    for x in (own for own in nodes if own.dtype.is_float and own.rank):
        assert not is_weight(x) or not (np.abs(found[x]) > 1).any()
        for own in (own for own in relatives(x) if not own.logarithms):
            most = np.exp(own.rate * (found[scores_of(own.extreme)] - found[own.extreme][:, None]))
            assert not (found[x] > most * (1 + 1e-6)).any() and (own.is_less or is_same(found[x], most, 1e-6).all())
            is_checked = True
    return is_checked


test_derived_folds_keep_values_and_gradients = pytest.mark.slow(proof(derived.check))
