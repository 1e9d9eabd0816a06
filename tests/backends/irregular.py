"""Kernels of the kinds that are hard to cut for a GPU. Each has a large and a small size."""

import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I
from intent.doctor.workloads import Input, Workload

F, E4, E5 = I.f32, jnp.float8_e4m3fn, jnp.float8_e5m2
CASES = {}


def case(large, small):
    """The function takes either list of lengths, and gives a kernel and its inputs."""

    def register(make):
        def workload(is_large):
            kernel, inputs = make(*(large if is_large else small))
            return Workload(make.__name__, lambda options, *arrays: kernel.options(**options)(*arrays), inputs)

        CASES[make.__name__] = workload

    return register


def integers(shape, low, high):
    return Input(shape, jnp.int32, lambda random: random.integers(low, high, shape))


def offsets_of(groups, members):
    """The first group is empty."""
    return Input(
        (groups + 1,), jnp.int32, lambda random: [0, 0, *np.sort(random.integers(0, members, groups - 2)), members]
    )


# Products of 8-bit floats


@case((4096, 4096, 4096), (40, 300, 272))
def fp8_plain(M, N, K):
    @intent.kernel
    def product(a: I.In[I.f8e4m3fn, (M, K)], b: I.In[I.f8e4m3fn, (N, K)], y: I.Out[I.bf16, (M, N)]):
        y[...] = I.cast(a @ b.T, I.bf16)

    return product, [Input((M, K), E4), Input((N, K), E4)]


@case((4, 1000, 7168, 2000), (2, 20, 300, 40))
def fp8_batched_and_scaled(B, M, N, K):
    @intent.kernel
    def product(
        a: I.In[I.f8e5m2, (B, M, K)], b: I.In[I.f8e4m3fn, (B, K, N)], rows: I.In[F, (B, M)], columns: I.In[F, (N,)],
        y: I.Out[F, (B, M, N)],
    ):  # fmt: skip
        y[...] = (a @ b) * rows[...][:, :, None] * columns[...]

    return product, [Input((B, M, K), E5), Input((B, K, N), E4), Input((B, M)), Input((N,))]


@case((4096, 4096, 4096), (24, 300, 64))
def fp8_quantised_on_the_way(M, N, K):
    @intent.kernel
    def product(a: I.In[I.bf16, (M, K)], b: I.In[I.f8e4m3fn, (K, N)], y: I.Out[F, (M, N)]):
        scale = I.stop_gradient(I.cast(abs(a[...]).max(1, keepdims=True), F)) / 256
        y[...] = (I.cast(a / scale, I.f8e4m3fn) @ b) * scale

    return product, [Input((M, K), jnp.bfloat16), Input((K, N), E4)]


@case((2048, 4096, 4096), (24, 300, 256))
def fp8_with_scales_for_blocks(M, N, K):
    @intent.kernel
    def product(
        a: I.In[I.f8e4m3fn, (M, K)], b: I.In[I.f8e4m3fn, (N, K)], scales: I.In[F, (M, K // 128)], y: I.Out[F, (M, N)]
    ):
        total = I.zeros((M, N))
        for block in I.domain(0, K // 128):
            terms = I.domain(block * 128, block * 128 + 128)
            total += (a[:, terms] @ b[:, terms].T) * scales[:, block][:, None]
        y[...] = total

    return product, [Input((M, K), E4), Input((N, K), E4), Input((M, K // 128))]


@case((16, 8192, 8192), (4, 300, 300))
def fp8_weights_for_few_rows(M, N, K):
    @intent.kernel
    def product(x: I.In[I.f16, (M, K)], w: I.In[I.f8e4m3fn, (N, K)], y: I.Out[I.f16, (M, N)]):
        y[...] = I.cast(x @ w.T, I.f16)

    return product, [Input((M, K), jnp.float16), Input((N, K), E4)]


# Rows that are read and then overwritten


@case((4096, 16384), (5, 4200))
def rows_in_both_branches(M, V):
    @intent.kernel
    def normalise(x: I.InOut[F, (M, V)], label: I.In[I.i32, (M,)], loss: I.Out[F, (M,)]):
        for i in I.parallel(I.domain(0, M)):
            if label[i] < 0:
                x[i] = 0.0
            else:
                values = x[i]
                total = I.region_fold(values, 0, lambda part: I.exp(part).sum(), I.add, I.cast(0.0, F))
                loss[i] = I.log(total)
                x[i] = I.exp(values) / total

    return normalise, [Input((M, V)), integers((M,), -2, 3)]


@case((2048, 128256), (5, 17000))
def rows_of_logits(M, V):
    @intent.kernel
    def gradient(x: I.InOut[I.bf16, (M, V)], label: I.In[I.i32, (M,)], loss: I.Out[F, (M,)]):
        for i in I.parallel(I.domain(0, M)):
            values = I.cast(x[i], F)
            if label[i] >= 0:
                top = values.max()
                total = I.exp(values - top).sum()
                loss[i] = top + I.log(total) - I.cast(x[i, label[i]], F)
                x[i] = I.cast(I.exp(values - top) / total - I.select(I.arange(V) == label[i], 1.0, 0.0), I.bf16)
            else:
                x[i] = 0.0

    return gradient, [Input((M, V), jnp.bfloat16), integers((M,), -2, 3)]


@case((4096, 50257), (3, 4200))
def rows_without_a_branch(M, V):
    @intent.kernel
    def centre(x: I.InOut[F, (M, V)]):
        values = x[...]
        x[...] = values - values.mean(1, keepdims=True)

    return centre, [Input((M, V))]


@case((4096, 32000), (4, 4200))
def rows_written_twice(M, V):
    @intent.kernel
    def clip(x: I.InOut[F, (M, V)], flags: I.In[I.i32, (M,)]):
        x[:, 0] = 1.0
        for i in I.parallel(I.domain(0, M)):
            if flags[i] > 0:
                x[i] = x[i] * I.rsqrt((x[i] * x[i]).sum())
            else:
                x[i] = x[i] * 0.5

    return clip, [Input((M, V)), integers((M,), 0, 2)]


# Experts


@case((4096, 4096, 8, 8192), (50, 32, 4, 150))
def experts_that_add(T, D, E, R):
    @intent.kernel
    def experts(
        x: I.In[I.f16, (T, D)], w: I.In[I.f16, (E, D, D)], tokens: I.In[I.i32, (R,)], offsets: I.In[I.i32, (E + 1,)],
        y: I.Out[F, (T, D)],
    ):  # fmt: skip
        groups = I.ragged(I.domain(0, E), I.domain(0, R), offsets, tokens)
        for e in I.parallel(groups.outer):
            mine = I.members(groups[e])
            I.scatter_reduce(y, (mine, slice(None)), x[mine] @ w[e], "add")

    return experts, [Input((T, D), jnp.float16), Input((E, D, D), jnp.float16), integers((R,), 0, T), offsets_of(E, R)]


@case((4096, 1024, 2816, 64, 16384), (50, 32, 48, 4, 150))
def experts_with_gates_and_two_layers(T, D, H, E, R):
    @intent.kernel
    def experts(
        x: I.In[I.bf16, (T, D)], up: I.In[I.bf16, (E, D, H)], down: I.In[I.bf16, (E, H, D)], gates: I.In[F, (R,)],
        tokens: I.In[I.i32, (R,)], offsets: I.In[I.i32, (E + 1,)], y: I.Out[F, (T, D)],
    ):  # fmt: skip
        for e in I.parallel(I.domain(0, E)):
            routes = I.domain(offsets[e], offsets[e + 1])
            hidden = I.cast(I.maximum(x[tokens[routes]] @ up[e], 0.0), I.bf16)
            I.scatter_reduce(y, (tokens[routes], slice(None)), (hidden @ down[e]) * gates[routes][:, None], "add")

    weights = [Input((E, D, H), jnp.bfloat16), Input((E, H, D), jnp.bfloat16), Input((R,))]
    return experts, [Input((T, D), jnp.bfloat16), *weights, integers((R,), 0, T), offsets_of(E, R)]


@case((4096, 2048, 16, 640), (50, 32, 3, 24))
def experts_with_a_capacity(T, D, E, C):
    @intent.kernel
    def experts(x: I.In[I.bf16, (T, D)], w: I.In[I.bf16, (E, D, D)], slots: I.In[I.i32, (E, C)], y: I.Out[F, (T, D)]):
        for e in I.domain(0, E):
            mine = slots[e]
            rows = I.gather(x, (mine, slice(None)), (mine >= 0)[:, None])
            I.scatter_reduce(y, (mine, slice(None)), rows @ w[e], "add", valid=(mine >= 0)[:, None])

    return experts, [Input((T, D), jnp.bfloat16), Input((E, D, D), jnp.bfloat16), integers((E, C), -1, T)]


@case((4096, 2048, 8, 8192), (50, 32, 4, 150))
def experts_that_add_into_16_bits(T, D, E, R):
    @intent.kernel
    def experts(
        x: I.In[I.bf16, (R, D)], w: I.In[I.bf16, (E, D, D)], tokens: I.In[I.i32, (R,)], starts: I.In[I.i32, (E + 1,)],
        y: I.Out[I.bf16, (T, D)],
    ):  # fmt: skip
        for e in I.domain(0, E):
            routes = I.domain(starts[e], starts[e + 1])
            I.scatter_reduce(y, (tokens[routes], slice(None)), I.cast(x[routes] @ w[e].T, I.bf16), "add")

    inputs = [Input((R, D), jnp.bfloat16), Input((E, D, D), jnp.bfloat16), integers((R,), 0, T), offsets_of(E, R)]
    return experts, inputs


# Gathered keys


def gathered(Q, H, D, K, S, dtype):
    @intent.kernel
    def attend(q: I.In["T", (Q, H, D)], k: I.In["T", (K, D)], which: I.In[I.i32, (Q, S)], y: I.Out[F, (Q, H, D)]):
        keys, seen = k[I.maximum(which[...], 0)], which[:, None, :] >= 0
        s = I.select(seen, (q @ keys.mT) / D, -I.inf)
        top = I.select(seen.any(2), I.reduce(s, 2, -I.inf, I.maximum_num), 0.0)
        p = I.select(seen, I.exp2(s - top[..., None]), 0.0)
        y[...] = I.cast(p, k.dtype) @ keys / p.sum(2, keepdims=True)

    return attend, [Input((Q, H, D), dtype), Input((K, D), dtype), integers((Q, S), -1, K)]


@case((64, 8, 512, 4096, 256), (2, 8, 288, 50, 40))
def keys_that_are_wide(*lengths):
    return gathered(*lengths, jnp.bfloat16)


@case((512, 64, 128, 32768, 2048), (2, 16, 16, 50, 300))
def keys_that_are_many(*lengths):
    return gathered(*lengths, jnp.float16)


@case((256, 128, 576, 512, 8192, 2048), (2, 16, 48, 32, 50, 300))
def keys_with_latent_values(Q, H, D, DV, K, S):
    @intent.kernel
    def attend(
        q: I.In[I.bf16, (Q, H, D)], kv: I.In[I.bf16, (K, D)], which: I.In[I.i32, (Q, S)], y: I.Out[F, (Q, H, DV)]
    ):
        for i in I.parallel(I.domain(0, Q)):
            s = (q[i] @ kv[which[i]].T) / D
            p = I.exp(s - s.max(1, keepdims=True))
            y[i] = I.cast(p, I.bf16) @ kv[which[i], :DV] / p.sum(1, keepdims=True)

    return attend, [Input((Q, H, D), jnp.bfloat16), Input((K, D), jnp.bfloat16), integers((Q, S), 0, K)]


# Ragged loops


@case((65536, 128, 4096), (60, 8, 5))
def ragged_scalars(T, D, G):
    @intent.kernel
    def sums(x: I.In[F, (T, D)], offsets: I.In[I.i32, (G + 1,)], y: I.Out[F, (G, D)]):
        groups = I.ragged(I.domain(0, G), I.domain(0, T), offsets)
        for g in I.parallel(groups.outer):
            for d in I.parallel(I.domain(0, D)):
                total = 0.0
                for t in groups[g]:
                    total += x[t, d]
                y[g, d] = total

    return sums, [Input((T, D)), offsets_of(G, T)]


@case((262144, 256, 2048), (60, 8, 5))
def ragged_by_starts_and_counts(T, D, G):
    @intent.kernel
    def sums(x: I.In[I.bf16, (T, D)], starts: I.In[I.i32, (G,)], counts: I.In[I.i32, (G,)], y: I.Out[F, (G, D)]):
        for g in I.parallel(I.domain(0, G)):
            total = I.zeros((D,))
            for t in I.domain(0, counts[g]):
                total += x[starts[g] + t]
            y[g] = total

    starts = Input((G,), jnp.int32, lambda _: np.arange(G) * (T // G))
    return sums, [Input((T, D), jnp.bfloat16), starts, integers((G,), 0, T // G)]


@case((50000, 128, 8192, 400000), (30, 8, 5, 70))
def ragged_bags(V, D, G, R):
    @intent.kernel
    def bags(table: I.In[F, (V, D)], ids: I.In[I.i32, (R,)], offsets: I.In[I.i32, (G + 1,)], y: I.Out[F, (G, D)]):
        groups = I.ragged(I.domain(0, G), I.domain(0, R), offsets, ids)
        for g in I.parallel(groups.outer):
            y[g] = table[I.members(groups[g])].sum(0)

    return bags, [Input((V, D)), integers((R,), 0, V), offsets_of(G, R)]


@case((131072, 64, 4096), (60, 8, 5))
def ragged_softmax(T, D, G):
    @intent.kernel
    def softmax(x: I.In[F, (T, D)], offsets: I.In[I.i32, (G + 1,)], y: I.Out[F, (T, D)]):
        for g in I.parallel(I.domain(0, G)):
            members = I.domain(offsets[g], offsets[g + 1])
            weights = I.exp(x[members] - x[members].max(0, keepdims=True))
            y[members] = weights / weights.sum(0, keepdims=True)

    return softmax, [Input((T, D)), offsets_of(G, T)]


@case((65536, 65536, 1 << 21), (30, 5, 70))
def ragged_sparse_rows(V, G, R):
    @intent.kernel
    def product(
        values: I.In[F, (R,)], x: I.In[F, (V,)], columns: I.In[I.i32, (R,)], offsets: I.In[I.i32, (G + 1,)],
        y: I.Out[F, (G,)],
    ):  # fmt: skip
        for g in I.parallel(I.domain(0, G)):
            total = 0.0
            for k in I.domain(offsets[g], offsets[g + 1]):
                total += values[k] * x[columns[k]]
            y[g] = total

    return product, [Input((R,)), Input((V,)), integers((R,), 0, V), offsets_of(G, R)]
