"""Kernels whose plainest spelling in Triton meets a fault of its compiler.

Their numbers are small integers, so that every order of a sum gives the same bits.
"""

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I


def digits(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def agree(found, expected):
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return all(np.array_equal(x, y) for x, y in pairs)


@intent.kernel
def running(x: I.In[I.f32, (4, 16, 256)], steps: I.Out[I.f32, (4, 16)], last: I.Out[I.f32, (16,)], STEP: I.Constexpr):
    total = I.zeros((16,))
    for k in I.domain(0, 4):
        steps[k, :] = total
        total = STEP(total, x[k, :, :])
    last[:] = total


@intent.kernel
def folded(x: I.In[I.f32, (4, 16, 256)], last: I.Out[I.f32, (16,)], STEP: I.Constexpr):
    total = I.full((16,), 1.0, I.f32)
    for k in I.domain(0, 4):
        total = STEP(total, x[k, :, :])
    last[:] = total


@intent.kernel
def outer_sum(a: I.In[I.f32, (16, "K")], b: I.In[I.f32, ("K", 16)], out: I.Out[I.f32, (16, 16)], AXIS: I.Constexpr):
    out[:, :] = I.reduce.sum(a[:, :][:, :, None] * b[:, :][None, :, :], axis=AXIS)


@intent.kernel
def staircase(x: I.In[I.f32, (64, 64)], at: I.In[I.i32, (64,)], out: I.Out[I.f32, (64, 64)], EDGE: I.Constexpr):
    places = I.cast(I.indices(I.domain(0, 64)), I.i32)
    out[:, :] = I.select(places[None, :] < EDGE(places, at[:])[:, None], x[:, :], 9.0)


@intent.kernel
def windows(x: I.In[I.f32, (128,)], out: I.Out[I.f32, (64, 64)]):
    places = I.indices(I.domain(0, 64))
    out[:, :] = x[(64 - places)[:, None] + places[None, :]]


@intent.kernel
def wrapped(x: I.In[I.f32, (255,)], out: I.Out[I.f32, (255,)]):
    out[:] = I.select(I.cast(I.indices(I.domain(0, 255)), I.i8) < 0, x[:], 9.0)


@intent.kernel
def exchanged(x: I.InOut[I.f32, (256,)], count: I.i32, out: I.Out[I.f32, (3, 256)]):
    for k in I.domain(0, 3):
        is_early = k < count
        before = I.gather(x, (I.indices(I.domain(0, 256)),), is_early)
        x[:] = before + 1
        kept = I.full((256,), 9.0, I.f32)
        if is_early:
            kept = before
        out[k, :] = kept


@intent.kernel
def powers(x: I.InOut[I.bf16, (5, 64, 64)], w: I.In[I.bf16, (64, 64)]):
    for k in I.domain(0, 4):
        x[k + 1, :, :] = I.cast(x[k, :, :] @ w[:, :], I.bf16)


@intent.kernel
def products(
    a: I.In[I.bf16, (8, 64, 64)], b: I.In[I.bf16, (8, 64, 64)], out: I.Out[I.f32, (64, 64)], STEP: I.Constexpr
):
    total = other = I.zeros((64, 64))
    for k in I.domain(0, 8):
        total, other = STEP(total, other, a[k, :, :], b[k, :, :])
    out[:, :] = total + other


@intent.kernel
def scanned(x: I.In[I.f32, ("M", "N")], down: I.Out[I.f32, ("M", "N")], back: I.Out[I.f32, ("M", "N")]):
    down[:, :] = I.cumsum(x[:, :], axis=0)
    back[:, :] = I.cumsum(x[:, :], axis=1, reverse=True)


@intent.kernel
def distances(a: I.In[I.i32, (256,)], b: I.In[I.i32, (256,)], out: I.Out[I.i32, (256,)]):
    out[:] = I.maximum(I.abs(a[:]), I.abs(b[:]))


@intent.kernel
def scrambled(out: I.Out[I.i32, (1024,)]):
    places = I.cast(I.indices(I.domain(0, 1024)), I.i32)
    out[:] = I.select(places & 8 > 0, (places * 9 + 1) % 1000, places)


@intent.kernel
def branches(x: I.In[I.f32, (16, 4)], flag: I.i32, notes: I.InOut[I.f32, (2,)], out: I.Out[I.f32, (16,)]):
    for k in I.domain(0, 16):
        if flag > k:
            notes[0] = notes[0] + 1
        if flag < k:
            notes[1] = notes[1] + 1
        out[k] = x[k, :].sum() + notes[0]


def _carried_edge(places, at):
    edge = places * 16
    for _ in I.domain(0, at[1]):
        edge = I.select(at[2] > 0, places, edge)
    return edge


def _two_products(total, other, a, b):
    return total + a @ b + b @ a, other


def _state_as_operand(total, other, a, b):
    return I.maximum(total, -9.0) + a @ b, other + a @ I.cast(total, I.bf16)


def _sum_read_in_the_loop(total, other, a, b):
    total = total + I.abs(a) @ b
    return total, I.maximum(other, total)


def _operand_summed(total, other, a, b):
    return total + a.T @ b, other + I.reduce.sum(I.cast(a, I.f32), axis=0)[None, :]


def _outer_sum(depth, axis):
    arguments = digits(16, depth) + np.float32(2**-13), digits(depth, 16, seed=1), axis  # TF32 drops that bit
    return outer_sum.options(precision="highest"), arguments


def _staircase(edge):
    return staircase.options(tile=64), (digits(64, 64), np.arange(64, dtype=np.int32) % 3, edge)


def _products(step):
    a, b = (digits(8, 64, 64, dtype=jnp.bfloat16, seed=seed) for seed in range(2))
    return products.options(tile=64), (a, b, step)


_BLOCKS = digits(4, 16, 256)
_SHIFT = np.roll(np.eye(64), 1, 0).astype(jnp.bfloat16)
FAULTS = {
    # The end of a reduction is moved behind its loop.
    "running sum": (running, (_BLOCKS, lambda total, x: total + x.sum(1))),
    "running maximum": (running, (_BLOCKS, lambda total, x: I.maximum(total, I.reduce.max(x, axis=1)))),
    "product of sums": (folded, (_BLOCKS, lambda total, x: total * x.sum(1))),
    "difference of sums": (folded, (_BLOCKS, lambda total, x: total - x.sum(1))),
    "maximum of sums": (folded, (_BLOCKS, lambda total, x: I.maximum(total, x.sum(1)))),
    # A sum of an outer product becomes a product in TF32, whatever its axis.
    "short product": _outer_sum(4, 1),
    "sum of the first axis": _outer_sum(16, 0),
    "sum of the last axis": _outer_sum(16, 2),
    # What divides the start of a range is taken to divide every element that is computed from it.
    "falling edge": _staircase(lambda places, at: 64 - places),
    "shifted edge": _staircase(lambda places, at: places + at * 16),
    "edge of remainders": _staircase(lambda places, at: places % 12),
    "edge of shifts": _staircase(lambda places, at: places << at),
    "chosen edge": _staircase(lambda places, at: I.select(at > 0, places, places - 16)),
    "carried edge": _staircase(_carried_edge),
    "falling windows": (windows.options(tile=64), (digits(128),)),
    "range that wraps": (wrapped, (digits(255),)),
    # A load is moved past a store.
    "load before a choice": (exchanged, (digits(256), np.int32(2))),
    "load of the last step's store": (powers.options(tile=64), (digits(5, 64, 64, dtype=jnp.bfloat16), _SHIFT)),
    # A product starts, or is read, too early.
    "two products in one sum": _products(_two_products),
    "state as an operand": _products(_state_as_operand),
    "sum read in the loop": _products(_sum_read_in_the_loop),
    "operand that is also summed": _products(_operand_summed),
    # A scan of fewer elements than threads.
    "narrow scan": (scanned, (digits(16, 2),)),
    "flat scan": (scanned, (digits(2, 16),)),
    # A warp is not whole again after branches.
    "sum after branches": (branches, (digits(16, 4), np.int32(5), digits(2))),
    # The assembler drops a constant, or a negation.
    "sums in 16 bits": (scrambled, ()),
    "greatest distance": (distances, (digits(256, dtype=np.int32), digits(256, dtype=np.int32, seed=1))),
}
"""Kernels and arguments."""
