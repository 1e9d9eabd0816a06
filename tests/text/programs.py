"""Programs that between them use every form of the text."""

import numpy as np
from tools import monoids

import intent
import intent.language as I

PLAN = """\
intent plan 2
# a note, kept as it is
kernel lower_triangle(
  in x: f32[8, 4],
  in places: i32[8],
  in scale: f32,
  out out: f32[8, 4],
  out counts: i32[8],
  temporary ends: index[4],
  finished known: index[4] = ends,
) with (backend="xla", target="cpu"):
  for tile in grid(0, 4):
    ends[tile] = tile + 1
  for tile in grid(0, 4):
    rows: f32[2, 4] = x[tile * 2 :+ 2, :]
    total = for chunk in range(0, known[tile], blocks="full", chunks=4):
      carry total: f32[2, 4] = broadcast(0.0, [2, 4])
      columns: f32[2, 4] = x[chunk * 2 :+ 2, :]
      scores: f32[2, 2] = contract("mk,nk->mn", rows, columns, dtype=f32)
      mixed: f32[2, 4] = contract("mk,kn->mn", scores, columns, dtype=f32)
      yield total + mixed
    chosen: index[2] = index(places[tile * 2 :+ 2])
    t1: f32[2, 4] = take(total[:, None, :], chosen[:, None] % 2)
    out[tile * 2 :+ 2, :] = t1 * scale[]
    if tile < 1:
      counts[span(0, 8) // 2, where=span(0, 8) < 5] += i32(1)
"""
PLAN_INPUTS = (
    np.arange(32, dtype=np.float32).reshape(8, 4) / 8,
    np.array([0, 1, 1, 0, 2, 2, 5, 4], np.int32),
    np.float32(2),
)


@intent.kernel
def sundry(
    carry: I.In[I.f32, (4, 6)],
    t1: I.In[I.i32, (4,)],
    größe: I.InOut[I.bf16, (4, 6)],
    out: I.Out[I.f32, (6, 4)],
    inf: I.Out[I.u8, (4,)],
    n: I.index,
):
    """Parameters named like keywords, and many ops."""
    x = carry[:, :]
    y = -(x * -x) - (x - 1.5) * -2 + x**2 / I.cast(0.1, I.f16) - I.select(~(x < 1e-30) & (x != I.inf), x, -0.0)
    y = y + I.cumsum(x, axis=1, reverse=True) + I.reshape(I.transpose(x), (4, 6)) + I.pad(x[:, 1:], ((0, 0), (0, 1)), 7)
    I.print("y is", y, '"{}" \\ é\n#')
    out[:, :] = I.transpose(y + I.gather(x, (t1[:],), valid=t1[:][:, None] < 4, fill=float("nan")))
    größe[0, :] = größe[1, :] * 3
    größe[2, I.domain(0, n)] = I.cast(I.reduce.sum(größe[:, I.domain(0, n)], axis=0), I.bf16)
    bits = (I.bitcast(x[:, 0], I.i32) >> 3 ^ t1[:] << 1) % 7 // (t1[:] - (t1[:] - 2))
    I.scatter_reduce(inf, (t1[:] % 4,), I.cast(bits, I.u8), "max")
    I.scatter_reduce(inf, (t1[:] % 4,), I.cast(bits, I.u8), lambda a, b: a * 2 + b)


@intent.kernel
def collatz(start: I.In[I.i32, ("N",)], steps: I.Out[I.i32, ("N",)]):
    for i in I.parallel(I.domain(0, start.shape[0])):
        value, count = start[i], I.cast(0, I.i32)
        while value > 1:
            if value % 2 == 0:
                value = value // 2
            else:
                value = 3 * value + 1
                if count == 3:
                    break
            count += 1
        steps[i] = count


def calls():
    """By name, a kernel and its arguments."""
    random = np.random.default_rng(0)

    def floats(*shape, dtype=np.float32):
        return random.standard_normal(shape).astype(dtype)

    places = np.array([3, 0, 9, 3], np.int32)
    return {
        "attend": (monoids.attend, (*floats(3, 2, 11, 4, dtype=np.float16), 0.5, 6)),
        "first_peak": (monoids.first_peak, (floats(3, 13),)),
        "recurrence": (monoids.recurrence, (floats(13, 3), floats(13, 3), floats(3))),
        "running": (monoids.running, (floats(9),)),
        "by_document": (monoids.by_document, (floats(14, 3), np.arange(14, dtype=np.int32) // 5, 12)),
        "sundry": (sundry, (floats(4, 6), places, floats(4, 6, dtype=I.bf16.numpy), 5)),
        "collatz": (collatz, (places,)),
    }
