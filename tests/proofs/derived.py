"""A random formula with its derived folds, against the formula as it was written. Both run on NumPy."""

import contextlib
from unittest import mock

import numpy as np
from proofs.formulas import Formula, drawn

from lowering import build, ops
from lowering.backends import reference
from lowering.backends.xla.target import targets_of
from lowering.ir.nodes import Program, postorder
from lowering.ir.types import Buffer
from lowering.limits import deep_recursion
from lowering.options import Options
from lowering.passes.tiling.headroom import add_headroom
from lowering.text.printer import show
from lowering.transforms.gradients.reverse import Gradient
from lowering.transforms.monoids import derive, later


def _whole(buffer):
    return [build.coordinate(buffer.shape, axis) for axis in range(len(buffer.shape))]


def _program(seed):
    inputs, outputs = [], []

    def leaf(dtype, *shape):
        inputs.append(Buffer(f"x{len(inputs)}", dtype, shape))
        return build.broadcast(build.load(inputs[-1], _whole(inputs[-1])), shape)

    def body():
        y = formula.result()
        outputs.append(Buffer("y", y.dtype, y.shape, writable=True))
        build.store(outputs[0], _whole(outputs[0]), y)

    formula = Formula(seed, leaf)
    region = build.region((), body)
    return Program("formula", tuple(inputs), tuple(outputs), region), formula


def _values(program, arrays):
    return reference.run(program, arrays, reference.every(2))


def _gradients(program, arrays, cotangent):
    gradient = Gradient(program, [x.dtype.kind == "f" for x in arrays], Options(chunk=2))
    return _values(gradient.backward([True]), [*arrays, *_values(gradient.forward, arrays)[1:], cotangent])


def _assert_agrees(what, found, expected, nearby, program):
    """Wherever the formula gives a number that a small change of its inputs leaves nearly as it is."""
    for own, right, near in zip(found, expected, nearby, strict=True):
        right, near = right.astype(float), near.astype(float)
        is_steady = np.isfinite(right) & np.isclose(near, right, 1e-4, 1e-4)
        largest = np.abs(right[is_steady]).max(initial=1)
        is_wrong = is_steady & ~np.isclose(own, right, 3e-4, 3e-4 * (largest if what == "gradient" else 1))
        assert not is_wrong.any(), f"wrong {what}: {own[is_wrong][0]}, not {right[is_wrong][0]}\n{show(program)}"


def check(seed):
    """Whether a fold was derived."""
    rng = np.random.default_rng(seed)
    with contextlib.ExitStack() as stack:
        for patch in (mock.patch.object(derive, "SHORT_AXIS", 2), mock.patch.object(later, "SHORT_AXIS", 2)):
            stack.enter_context(patch)
        stack.enter_context(deep_recursion())
        stack.enter_context(np.errstate(all="ignore"))
        program, formula = _program(seed)
        arrays = [drawn(buffer.dtype, buffer.shape, rng) for buffer in program.inputs]
        is_huge = seed % 8 == 0
        if is_huge:
            arrays[program.inputs.index(formula.values.op.buffer)][...] = np.float32(3e38) * rng.uniform(0.5, 1, 2)
        nudged = [x * np.float32(1 + 3e-7 * rng.normal(size=x.shape)) if x.dtype.kind == "f" else x for x in arrays]
        folded, expected = derive.with_folds(program), _values(program, arrays)
        if folded is program:
            return False
        roomy = add_headroom(folded, targets_of("gpu")[0].scheduler(Options()))
        _assert_agrees("value", _values(roomy, arrays), expected, _values(program, nudged), program)
        if not is_huge and (np.abs(expected[0]) < 1e3).all():
            cotangent = drawn(program.outputs[0].dtype, program.outputs[0].shape, rng)
            runs = (folded, arrays), (program, arrays), (program, nudged)
            _assert_agrees("gradient", *(_gradients(*run, cotangent) for run in runs), program)
        return any(isinstance(node.op, ops.Fold) for node in postorder(folded.body.roots))
