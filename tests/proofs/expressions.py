"""Random small expressions of any elementwise op, among views, reductions and products. All axes are equally long."""

import contextlib
import random

import numpy as np
from proofs.numbers import SPECIAL, hostile, parameter

from lowering import build, ops
from lowering.errors import IntentError
from lowering.ir.types import BOOL, INDEX

N = 4
SHAPES = (N, N), (N, 1), (1, N), ()


class Expression:
    """`dtypes` are those that it casts among. Its leaves are the `leaves` that it is given, and parameters."""

    def __init__(self, seed, dtypes, leaves=(), functions=None):
        self.rng, self.dtypes, self.made = random.Random(seed), dtypes, list(leaves)
        self.functions = functions or [op for op in ops.FUNCTIONS.values() if op is not ops.HINT]
        self.parameters = []

    def leaf(self, dtype):
        rng = self.rng
        if (known := [x for x in self.made if x.dtype is dtype]) and rng.random() < 0.6:
            return rng.choice(known)
        if rng.random() < 0.4:
            numbers = SPECIAL if dtype.is_float else [-3, -1, 0, 1, 2, 3, 4, 7]
            return build.const(rng.choice(numbers), dtype)
        if dtype is INDEX and rng.random() < 0.6:
            return build.along(build.span(self.parameter(dtype, ()) * rng.choice([0, 1, N]), N), rng.randrange(2), 2)
        return self.parameter(dtype, rng.choice(SHAPES))

    def parameter(self, dtype, shape):
        low = self.rng.randint(-9 * (dtype.kind == "signed"), 5)
        limits = (low, low + self.rng.randrange(12)) if dtype is INDEX or self.rng.random() < 0.5 else None
        self.parameters.append(parameter(dtype, *shape, limits=limits if dtype.is_integer else None))
        self.made.append(self.parameters[-1])
        return self.parameters[-1]

    def value(self, dtype, depth):
        for _ in range(9 if depth else 0):
            with contextlib.suppress(IntentError):
                if (node := self.grown(dtype, depth - 1)).dtype is dtype:
                    self.made.append(node)
                    return node
        return self.leaf(dtype)

    def grown(self, dtype, depth):
        rng = self.rng

        def operand(own=dtype):
            return self.value(own, rng.randint(depth // 2, depth))

        def square(x):
            return build.broadcast(x, (N, N))

        way = rng.choice(["function"] * 6 + ["select", "select", "cast", "view", "reduce", "contract"])
        if way == "select":
            return build.select(operand(BOOL), operand(), operand())
        if way == "cast":
            return build.cast(operand(rng.choice(self.dtypes)), dtype)
        if way == "view":
            return build.view(square(operand()), (1, 0))
        if way == "reduce":
            combine = rng.choice([ops.OR, ops.AND] if dtype is BOOL else [ops.ADD, ops.MAXIMUM, ops.MINIMUM])
            return build.unreduce(build.reduce(square(operand()), combine, [rng.randrange(2)]), [rng.randrange(2)])
        if way == "contract" and dtype.is_float:
            return build.contract("ik,kj->ij", square(operand()), square(operand()), dtype)
        if dtype is BOOL and rng.random() < 0.6:
            other = rng.choice(self.dtypes)
            return rng.choice([ops.LT, ops.LE, ops.EQ])(operand(other), operand(other))
        fitting = [op for op in self.functions if dtype.kind in op.kinds and op.result_dtype(dtype) is dtype]
        op = rng.choice([op for op in fitting if dtype is not INDEX or op is not ops.SHL] or [ops.NOT])
        return op(*(operand() for _ in range(op.arity[0])))

    def drawn(self, floats=None):
        """An array for each parameter: of hostile numbers, unless `floats` names others."""
        rng = np.random.default_rng(self.rng.getrandbits(32))

        def numbers(own):
            if own.op.limits:
                return np.arange(own.op.limits[0], own.op.limits[1] + 1)
            return floats if floats is not None and own.dtype.is_float else hostile(own.dtype)

        return {own: rng.choice(numbers(own), own.shape) for own in self.parameters}
