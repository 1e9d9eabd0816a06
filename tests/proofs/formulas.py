"""Random formulas in the IR that look like a softmax, and often are not quite one. All axes are equally long."""

import math
import random

import numpy as np
from proofs.numbers import parameter

from lowering import build, ops
from lowering.ir.types import BF16, BOOL, F16, F32, I32

N = 6
LEAST = float(np.finfo(np.float32).min)


class Formula:
    """Each method makes one kind of value. `leaf` gives the inputs, from a dtype and a shape."""

    def __init__(self, seed, leaf=parameter, dtype=F32):
        self.rng, self.leaf, self.dtype = random.Random(seed), leaf, dtype
        self.i, self.j = (build.coordinate((N, N), axis) for axis in (0, 1))
        self.masks = []

    def pick(self, *ways):
        """The first way is the usual one."""
        return (ways[0] if self.rng.random() < 0.45 else self.rng.choice(ways))()

    def number(self, *choices):
        return build.const(self.rng.choice(choices), self.dtype)

    def floats(self, *shape):
        return self.leaf(self.dtype, *shape)

    def positive(self):
        return ops.STOP_GRADIENT(ops.ABS(self.floats()) + 0.5)

    def mask(self):
        if self.masks and self.rng.random() < 0.4:
            return self.rng.choice(self.masks)
        i, j = self.i, self.j
        ways = [lambda: j <= i, lambda: j < i, lambda: j >= 4, lambda: i < 4, lambda: self.leaf(BOOL, N, N)]
        ways += [lambda: self.floats(1, N) > 0, lambda: self.mask() & self.mask(), lambda: ~self.mask()]
        self.masks.append(self.rng.choice(ways)())
        return self.masks[-1]

    def fill(self):
        return self.number(-math.inf, -math.inf, -1e4, -1e30, LEAST, -20, math.inf, 1e4)

    def scores(self, depth):
        if not depth:
            return build.contract("id,jd->ij", self.floats(N, 2), self.floats(N, 2), self.dtype)
        s, zero = self.scores(depth - 1), self.number(0)
        return self.rng.choice([
            lambda: build.select(self.mask(), s, self.fill()),
            lambda: build.select(self.mask(), s, -math.inf),
            lambda: build.select(self.mask(), s, self.scores(depth - 1)),
            lambda: build.select(self.mask(), build.select(self.mask(), s, self.fill()), self.scores(depth - 1)),
            lambda: s + build.select(self.mask(), zero, self.fill()),
            lambda: s + build.select(self.leaf(BOOL, 1, N), zero, LEAST) * ops.CEIL(ops.SIGMOID(self.floats(1, N))),
            lambda: s + ops.MINIMUM(ops.FLOOR(self.floats(1, N)), 0) * 1e9,
            lambda: s + ops.MAXIMUM(ops.MINIMUM(self.floats(1, N), 0) * LEAST * LEAST, LEAST),
            lambda: s - build.select(self.mask(), self.floats(1, N), build.select(self.mask(), -self.fill(), zero)),
            lambda: s - self.scores(depth - 1),
            lambda: s * self.number(0.5, 2, -1),
            lambda: s / self.positive(),
            lambda: s * ops.STOP_GRADIENT(self.floats()),
            lambda: s + s * 0.25,
            lambda: ops.TANH(s) * 3,
            lambda: build.view(s, (1, 0)),
            lambda: ops.STOP_GRADIENT(s),
        ])()  # fmt: skip

    def row(self, x, combine):
        """Beside its own row, or now and then beside a column."""
        total = build.reduce(x, combine, [1])
        return build.unreduce(total, [int(self.rng.random() < 0.96)])

    def disguised(self, x):
        """A row value, or something much like it."""
        return self.pick(
            lambda: x,
            lambda: x,
            lambda: ops.STOP_GRADIENT(x),
            lambda: build.select(build.equal(x, -math.inf), 0, x),
            lambda: build.select(ops.ABS(x) < math.inf, x, 0),
            lambda: build.select(x > 0.5, x, 1),
            lambda: build.select(self.row(build.broadcast(self.mask(), (N, N)), ops.OR), x, 0),
            lambda: ops.MAXIMUM(x, self.number(-1e30, 1e-6, 1.5, math.nan)),
            lambda: ops.MAXIMUM(x, self.floats()),
            lambda: ops.MINIMUM(x, 1),
            lambda: x * 2 - ops.MAXIMUM(x, 0.5),
            lambda: x + 1,
            lambda: ops.FLOOR(x * 0.99),
            lambda: build.cast(build.cast(x * 0.99, I32), self.dtype),
            lambda: build.cast(build.cast(ops.MAXIMUM(x, -9) * 0.99, I32), self.dtype) / 0.99,
        )

    def exponential(self, s, top):
        return self.pick(
            lambda: ops.EXP(s - top),
            lambda: ops.EXP2((s - top) * 0.5),
            lambda: ops.EXP(s * 0.5 - top / 2),
            lambda: ops.EXP(-(top - s)),
            lambda: ops.EXP(s * 0.5 - top),
            lambda: ops.EXP(ops.STOP_GRADIENT(s) - top),
            lambda: ops.EXP(ops.STOP_GRADIENT(s - top)),
            lambda: build.select(self.mask(), ops.EXP(s - top), 0),
        )

    def rounded(self, x):
        return build.cast(build.cast(x, self.rng.choice([BF16, F16])), self.dtype)

    def softmax(self):
        """The scores, their maximum, the exponentials, their total, and the weights."""
        s = build.broadcast(self.scores(self.rng.randint(0, 3)), (N, N))
        top = self.row(ops.STOP_GRADIENT(s) if self.rng.random() < 0.1 else s, ops.MAXIMUM)
        shift = self.disguised(top)
        e = build.broadcast(self.exponential(s, shift), (N, N))
        total = self.row(e, ops.ADD)
        p = self.pick(
            lambda: build.divide(e, self.disguised(total)),
            lambda: build.multiply(e, 1 / total),
            lambda: ops.EXP(s - shift - ops.LOG(total)),
            lambda: ops.EXP(s - (self.disguised(shift) + ops.LOG(total))),
            lambda: build.divide(e, build.reduce(total, ops.ADD)),
            lambda: build.select(self.mask(), build.divide(e, total), 0),
            lambda: self.rounded(build.divide(e, total)),
            lambda: e,
        )
        return s, shift, e, total, build.broadcast(p, (N, N))

    def result(self):
        s, top, e, total, p = self.softmax()
        self.values = self.floats(N, 2)

        def weighted(x):
            return build.strong_contract("ij,jd->id", build.broadcast(x, (N, N)), self.values, self.dtype)

        return self.pick(
            lambda: weighted(p),
            lambda: ops.LOG(total) + self.disguised(top),
            lambda: ops.LOG(total) + top,
            lambda: build.divide(self.row(weighted(e), ops.ADD), self.disguised(total)),
            lambda: self.row(build.multiply(p, s), ops.ADD),
            lambda: self.row(build.multiply(build.multiply(p, s), ops.TANH(s) * 4), ops.ADD),
            lambda: weighted(build.multiply(p, p)),
            lambda: weighted(build.multiply(p, s)),
            lambda: weighted(p - self.softmax()[-1] * 0.5),
            lambda: self.row(weighted(p), ops.ADD) + self.row(build.multiply(p, self.floats(1, N)), ops.ADD),
            lambda: weighted(build.view(p, (1, 0))),
        )


def drawn(dtype, shape, rng):
    return rng.random(shape) < 0.6 if dtype is BOOL else np.asarray(rng.normal(size=shape), dtype.numpy)
