"""Attention in Intent: say what a chunk of keys contributes and how contributions merge; the compiler does the rest.

Run it to see the plan, a check against the reference, and a timing.
"""

import argparse
import time

import jax
import numpy as np

import intent
import intent.language as I


def anchor(maximum: I.Tensor) -> I.Tensor:
    """A row that has seen nothing has the maximum -inf, and -inf - -inf would be NaN."""
    return I.select(maximum == -I.inf, 0.0, maximum)


@intent.fn
def merge(earlier: I.record, later: I.record) -> I.record:
    maximum = I.maximum(earlier.maximum, later.maximum)
    a, b = I.exp(earlier.maximum - anchor(maximum)), I.exp(later.maximum - anchor(maximum))
    return I.record(
        maximum=maximum,
        total=a * earlier.total + b * later.total,
        weighted=a[:, None] * earlier.weighted + b[:, None] * later.weighted,
    )


@intent.kernel
def attention(
    q: I.In["T", ("B", "H", "Q", "D")],
    k: I.In["T", ("B", "H", "K", "D")],
    v: I.In["T", ("B", "H", "K", "DV")],
    output: I.Out["T", ("B", "H", "Q", "DV")],
    scale: I.f32,
    CAUSAL: I.Constexpr[bool],
) -> None:
    B, H, Q, _ = q.shape
    K, DV = v.shape[2:]
    rows = I.indices(I.domain(0, Q))

    def summarize(keys: I.Tensor, values: I.Tensor, columns: I.Tensor, queries: I.Tensor) -> I.record:
        visible = rows[:, None] >= columns[None, :] if CAUSAL else True
        scores = I.matmul(queries, keys, transpose_rhs=True, acc_dtype=I.f32) * scale
        scores = I.select(visible, scores, -I.inf)
        maximum = I.reduce.max(scores, axis=1)
        weights = I.select(visible, I.exp(scores - anchor(maximum)[:, None]), 0.0)
        weighted = I.matmul(weights, values, acc_dtype=I.f32)
        return I.record(maximum=maximum, total=I.reduce.sum(weights, axis=1), weighted=weighted)

    for b in I.parallel(I.domain(0, B)):
        for h in I.parallel(I.domain(0, H)):
            summary = I.region_fold(
                source=(k[b, h], v[b, h], I.indices(I.domain(0, K))),
                axis=0,
                summarize=summarize,
                combine=merge,
                identity=I.record(maximum=I.full((Q,), -I.inf), total=I.zeros((Q,)), weighted=I.zeros((Q, DV))),
                operands=(q[b, h],),
            )
            mean = I.select((summary.maximum == -I.inf)[:, None], 0.0, summary.weighted / summary.total[:, None])
            output[b, h] = I.cast(mean, output.dtype)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--width", type=int, default=64)
    args = parser.parse_args(argv)
    shape, scale = (1, args.heads, args.tokens, args.width), args.width**-0.5
    q, k, v = jax.random.normal(jax.random.key(0), (3, *shape))

    plan = attention.lower(q, k, v, scale, CAUSAL=True)
    blocks = plan.blocks
    print(f"causal attention on f32{list(shape)}, {plan.backend} back end")
    print(f"blocks: {blocks.skipped} skipped, {blocks.full} without a mask, {blocks.mixed} with one")

    output = attention(q, k, v, scale, CAUSAL=True)
    expected = attention.options(backend="reference")(q[:, :1], k[:, :1], v[:, :1], scale, CAUSAL=True)
    error = float(abs(output[:, :1] - expected).max())
    print(f"largest difference from the reference, on the first head: {error:.1e}")
    # Matrix units on a GPU or TPU round their operands.
    np.testing.assert_allclose(output[:, :1], expected, atol=1e-4 if jax.default_backend() == "cpu" else 3e-2)

    dense = jax.jit(lambda *arrays: jax.nn.dot_product_attention(*arrays, is_causal=True))
    swapped = [x.swapaxes(1, 2) for x in (q, k, v)]
    for name, run in (("Intent", lambda: attention(q, k, v, scale, True)), ("jax.nn", lambda: dense(*swapped))):
        seconds = []
        for _ in range(6):
            start = time.perf_counter()
            run().block_until_ready()
            seconds.append(time.perf_counter() - start)
        print(f"{name}: {min(seconds) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
