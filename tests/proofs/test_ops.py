"""Every fact that an op states, against what its `evaluate` gives. A new op has no samples, and fails until it has."""

import contextlib
import functools
import itertools

import numpy as np
from proofs.numbers import ORDINARY, SPECIAL, evaluate, hostile, is_same, parameter, tangent

from lowering import build, ops
from lowering.errors import IntentError
from lowering.ir.degree import STILL, Degree
from lowering.ir.intervals import bounds
from lowering.ir.nodes import constant, postorder
from lowering.ir.op import Fault, Intrinsic
from lowering.ir.shapes import operand_axes, varying
from lowering.ir.types import BF16, BOOL, F8E4M3FN, F16, F32, F64, I8, I32, I64, INDEX, U8
from lowering.ops import strong
from lowering.ops.reductions import REDUCTIONS

DTYPES = (F64, F32, BF16, I8, U8, BOOL)
CONSTANTS = (0, 1, -2, 0.5, np.inf, -np.inf, np.nan)
DEGREES = (STILL, Degree(shift=1), Degree(shift=-2), Degree(scale=1), Degree(scale=-0.5))
DRAWS = 200


def elementwise(op):
    """On tensors that stretch, and with a constant in the place of each."""
    for dtype in DTYPES:
        dtypes = [BOOL] * op.conditions + [dtype] * (op.arity[0] - op.conditions)
        args = [parameter(own, *shape) for own, shape in zip(dtypes, [(3, 4), (1, 4), (3, 1)])]
        yield op, args
        for position, number in itertools.product(range(op.conditions, len(args)), CONSTANTS):
            if len(args) > 1 and (dtype is F64 or (dtype is I8 and isinstance(number, int))):
                yield op, [*args[:position], build.const(number, dtype), *args[position + 1 :]]


def candidates():
    for op in (*ops.FUNCTIONS.values(), ops.SELECT, ops.Compared(0), ops.Bounded(9)):
        yield from elementwise(op)
    for dtype in (*DTYPES, F16, F8E4M3FN, I32):
        yield from elementwise(ops.Cast(dtype))
        yield from elementwise(ops.Bitcast(dtype))
    yield ops.CustomJVP("rule"), [parameter(F32, 3, 4), parameter(F32, 1, 4)]
    yield ops.Extent(4), [parameter(INDEX, limits=(-2, 9))]
    yield ops.Span((3,)), [parameter(INDEX, limits=(-2, 9))]
    yield from ((ops.Argsort(), [parameter(dtype, 3, 4)]) for dtype in (I32, I64))
    yield from ((ops.Sort(*own), [parameter(I32, 3, 4)]) for own in itertools.product((False, True), repeat=2))
    entries = [parameter(I32, *shape) for shape in [(3, 2), (3, 2), (3, 4), (1, 4)]]
    yield from ((ops.Least(places), entries) for places in (False, True))
    true, places = build.const(True, BOOL), parameter(INDEX, 5, 1, limits=(0, 2))
    for dtype in (F64, F32, I8, BOOL):
        x = parameter(dtype, 3, 4)
        yield from ((op, [x]) for op in (ops.View((1, None, 0)), ops.Reshape((3, 2, 2)), ops.Copy()))
        yield ops.Broadcast((3, 4)), [parameter(dtype, 3, 1)]
        for combine in REDUCTIONS:
            yield from ((ops.Reduce(combine, axes), [x]) for axes in ((0,), (1,), (0, 1)))
            yield from ((ops.Cumulate(combine, 1, reverse), [x]) for reverse in (False, True))
        for result in (dtype, I32):
            yield ops.Contract("mk,nk->nm", result), [x, parameter(dtype, 2, 4), true, true]
        for valid in (true, parameter(BOOL, 5, 1)):
            x = parameter(dtype, 3, 1, 4)
            yield ops.Take(inside=True), [x, valid, places]
            if dtype is not BOOL:
                yield ops.Put(inside=True), [x, parameter(dtype, 5, 4), valid, places]


@functools.cache
def samples():
    found = {}
    with build.setting(simplifying=False):
        for op, args in candidates():
            with contextlib.suppress(IntentError):
                node = build.emit(op, *args)
                found.setdefault(op.name, []).append(node)
    return found


def descendants(kind):
    return {kind, *(own for child in kind.__subclasses__() for own in descendants(child))}


def test_every_op_has_samples():
    """`Dot` takes packed words, and is made after the last analysis."""
    kinds = (own for own in descendants(ops.Op) if own.__module__.startswith("lowering.") and "name" in vars(own))
    computed = [own for own in kinds if not issubclass(own, Intrinsic | ops.Dot) or issubclass(own, ops.Indexing)]
    assert set(samples()) == {*ops.FUNCTIONS, "span", *(own.name for own in computed)}


def parameters(node):
    return [own for own in postorder([node]) if isinstance(own.op, ops.Param)]


def drawn(node, rng, floats=None):
    """An array for each parameter: of hostile numbers, unless `floats` names others."""

    def numbers(own):
        if own.op.limits:
            low, high = own.op.limits
            return np.array([low + (high - low) * k // 255 for k in range(256)])
        return floats if floats is not None and own.dtype.is_float else hostile(own.dtype)

    return {own: rng.choice(numbers(own), own.shape).astype(own.dtype.numpy) for own in parameters(node)}


def cases(floats=None, draws=DRAWS, only=lambda node: True):
    """Each sample with several draws, so that an op has about `draws` in all."""
    rng, families = np.random.default_rng(0), [list(filter(only, nodes)) for nodes in samples().values()]
    assert any(families)
    for nodes in families:
        for node in nodes * max(draws // max(len(nodes), 1), 4):
            yield node, drawn(node, rng, floats)


def value(node, values):
    return evaluate([node], values)[0]


def is_f64(node):
    return all(own.dtype is F64 for own in (node, *node.args) if own.dtype.is_float) and bool(floats_of(node))


def floats_of(node):
    return [arg for arg in node.args if arg.dtype.is_float and constant(arg) is None]


def is_smooth(node):
    return is_f64(node) and node.dtype.is_float and not isinstance(node.op, ops.Bitcast)


def with_args(node, args):
    with build.setting(simplifying=False):
        return build.emit(node.op, *args)


def test_bounds_contain_the_value():
    rng = np.random.default_rng(0)

    def narrowed(arg):
        if not isinstance(arg.op, ops.Param) or arg.dtype.is_float or arg.op.limits:
            return arg
        return parameter(arg.dtype, *arg.shape, limits=tuple(sorted(rng.choice(hostile(arg.dtype), 2).tolist())))

    for sample, _ in cases(only=lambda node: not node.dtype.is_float):
        node = with_args(sample, map(narrowed, sample.args))
        values = drawn(node, rng)
        for own in (own for own in values if own.op.limits and own.rank):
            values[own].flat[:2] = own.op.limits
        found, (low, high) = value(node, values), bounds(node)
        assert low <= found.min() and found.max() <= high, (node, values)


def test_a_degree_predicts_the_value_and_the_derivative():
    def moved(x, degree):
        return x + degree.shift / 2 if degree.shift else x * np.exp(degree.scale / 2)

    def speed(x, degree):
        return x * degree.scale + degree.shift if degree.scale else build.full(x.type, degree.shift)

    for node, values in cases(SPECIAL, 12, is_f64):
        for own in itertools.product(*(DEGREES if arg in floats_of(node) else [STILL] for arg in node.args)):
            if (degree := node.op.degree(node, *own)) is None:
                continue
            moving = {arg: motion for arg, motion in zip(node.args, own) if motion != STILL}
            before = value(node, values)
            after = value(node, values | {arg: moved(values[arg], motion) for arg, motion in moving.items()})
            assert is_same(after, before if degree == STILL else moved(before, degree), 1e-9).all(), (node, own)
            if node.dtype.is_float and not node.op.is_flat:
                finite = {arg: np.nan_to_num(x, nan=1, posinf=2, neginf=-2) for arg, x in values.items()}
                change = tangent(node, {arg: speed(arg, motion) for arg, motion in moving.items()})
                y, found, expected = evaluate([node, change, speed(node, degree)], finite)
                assert (is_same(found, expected, 1e-9) | ~np.isfinite(y) | ~np.isfinite(found)).all(), (node, own)


def test_a_fault_that_is_passed_on_shows():
    rng = np.random.default_rng(0)
    for node, values in cases(only=lambda node: node.dtype.is_float):
        right = value(node, values)
        for position, arg in ((k, arg) for k, arg in enumerate(node.args) if arg in floats_of(node)):
            for fault, wrong in ((Fault.NAN, [np.nan]), (Fault.NOT_FINITE, [np.nan, np.inf, -np.inf])):
                if fault <= node.op.passes_on(position):
                    spoilt = np.where(rng.random(arg.shape) < 0.3, rng.choice(wrong, arg.shape), values[arg])
                    found = value(node, values | {arg: spoilt}).astype(float)
                    shows = np.isnan(found) if fault is Fault.NAN else ~np.isfinite(found)
                    assert (shows | is_same(found, right)).all(), (node, position, fault)


def test_coefficients_give_the_value():
    for node, values in cases(only=lambda node: node.dtype.is_float and node.op.coefficients(node)):
        found, *args = (x.astype(float) for x in evaluate([node, *node.args], values))
        with np.errstate(all="ignore"):
            terms = [factor * x for factor, x in zip(node.op.coefficients(node), args, strict=True) if factor]
            assert is_same(found, sum(terms).astype(node.dtype.numpy), 1e-9).all(), node


def test_what_an_elementwise_op_says_of_its_graph():
    rng, partial = np.random.default_rng(0), set()
    for node, values in cases(only=lambda node: isinstance(node.op, ops.Elementwise) and is_smooth(node)):
        found, *args = evaluate([node, *node.args], values)
        assert not ((found < node.op.image[0]) | (found > node.op.image[1])).any()
        higher = {arg: np.maximum(x, rng.choice(hostile(F64), x.shape)) for arg, x in values.items()}
        assert not node.op.is_rising or not (value(node, higher) < found).any()
        if (np.isnan(found) & functools.reduce(np.logical_and, map(np.isfinite, args))).any():
            partial.add(node.op)
    assert partial == {op for op in ops.FUNCTIONS.values() if op.is_partial}


def test_an_op_that_picks_makes_no_new_float():
    for node, values in cases(np.random.default_rng(0).normal(size=99), only=lambda node: node.op.picks):
        found, *args = evaluate([node, *node.args], values)
        assert not node.dtype.is_float or set(map(repr, found.flat)) <= {repr(own) for x in args for own in x.flat}


def test_zeros_are_kept():
    for node, values in cases(only=lambda node: node.op.keeps_zero):
        assert not value(node, values | {node.args[0]: 0}).any()


def test_a_strong_zero_is_zero():
    def masked(arg):
        return build.select(parameter(BOOL, *arg.shape), arg, 0) if arg.dtype.is_float and arg.rank else arg

    rng = np.random.default_rng(0)
    for sample, _ in cases(draws=40, only=is_smooth):
        node = with_args(sample, map(masked, sample.args))
        if (live := strong.live(node)) is not None and all(np.isfinite(constant(arg) or 0) for arg in node.args):
            found, mask = evaluate([node, live], drawn(node, rng, ORDINARY))
            assert ((found == 0) | mask).all(), node


def test_a_linear_op_is_its_own_derivative_everywhere():
    rng = np.random.default_rng(0)
    for node, values in cases(ORDINARY, 20, is_smooth):
        for moving in itertools.product(*([False, True] if arg in floats_of(node) else [False] for arg in node.args)):
            if any(moving) and node.op.is_linear(moving):
                steps = {arg: rng.normal(size=arg.shape) for arg, own in zip(node.args, moving) if own}
                a, b, c = (value(node, values | {x: values[x] + k * steps[x] for x in steps}) for k in (0, 1, 3))
                with np.errstate(all="ignore"):
                    assert (is_same(c - a, 3 * (b - a), 1e-9) | ~np.isfinite(a)).all(), node


def test_a_tangent_is_the_slope_and_a_cotangent_its_transpose():
    """`stop_gradient` is there to have another derivative than its slope."""

    class Primal:
        __call__ = shape = staticmethod(lambda x: x)

    rng = np.random.default_rng(0)
    for node, values in cases(rng.normal(size=9999), 20, is_smooth):
        changes, cotangent = {arg: parameter(F64, *arg.shape) for arg in floats_of(node)}, parameter(F64, *node.shape)
        values |= {own: rng.normal(size=own.shape) for own in (*changes.values(), cotangent)}
        y, found = evaluate([node, tangent(node, changes)], values)
        if not np.isfinite(y).all() or not all(np.isfinite(constant(arg) or 0) for arg in node.args):
            continue
        ends = [value(node, values | {x: values[x] + h * values[changes[x]] for x in changes}) for h in (1e-7, -1e-7)]
        if node.op is not ops.STOP_GRADIENT:
            assert is_same(found, (ends[0] - ends[1]) / 2e-7, 1e-4).all(), node
        shares = list(node.op.transposed(node, cotangent, [arg in changes for arg in node.args], Primal()))
        pulled = sum((value(share, values) * values[changes[node.args[k]]]).sum() for k, share in shares)
        assert is_same(pulled, (found * values[cotangent]).sum(), 1e-9), node


def test_a_part_of_the_result_needs_only_those_parts_of_the_arguments():
    rng = np.random.default_rng(0)
    for node, values in cases(draws=20):
        for axis in varying(node.shape):
            others = drawn(node, rng)
            for arg, own in zip(node.args, operand_axes(node, axis) or [None] * len(node.args)):
                if arg in values:
                    kept = (slice(None),) * own + (1,) if own is not None else ...
                    others[arg][kept] = values[arg][kept]
            assert is_same(*(value(node, x).take(1, axis) for x in (values, others))).all(), (node, axis)


def test_padding_changes_nothing():
    for node, values in cases(SPECIAL, only=lambda node: node.op.padding(node)):
        args, padded = list(node.args), dict(values)
        for position, (axes, fill) in enumerate(node.op.padding(node)):
            x = values[args[position]]
            x = np.pad(x, [(0, 2 * (k in axes)) for k in range(x.ndim)], constant_values=fill)
            args[position] = parameter(args[position].dtype, *x.shape)
            padded[args[position]] = x
        found = value(with_args(node, args), padded)[tuple(map(slice, node.shape))]
        assert is_same(found, value(node, values), 1e-6).all(), node


def test_a_batch_is_its_elements():
    rng = np.random.default_rng(0)
    for node, first in cases(ORDINARY, 20):
        second = drawn(node, rng, ORDINARY)
        batches = {arg: parameter(arg.dtype, 2, *arg.shape) for arg in first}
        batched = node.op.batched([batches.get(arg, arg) for arg in node.args], (2,), node.op.domain(node))
        found = value(batched, {batches[arg]: np.stack([first[arg], second[arg]]) for arg in first})
        assert is_same(found, np.stack([value(node, first), value(node, second)]), 1e-6).all(), node
