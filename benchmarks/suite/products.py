"""Dense products, from one row to square, with narrow weights, and in layers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import intent
import intent.language as I
from benchmarks.harness import ROUNDED, Settings, integers, normal
from benchmarks.peers import Peers, in_inductor, in_jax, in_torch
from benchmarks.peers.plain_c import in_c
from benchmarks.peers.problem import in_numpy
from benchmarks.peers.runtimes import Graph, in_onnx_runtime, in_openvino, in_runtimes
from benchmarks.suite.attention import swapped
from benchmarks.suite.entry import Entry
from intent import nn, ops
from lowering.cpus import host

F = I.f32
_HEAD = 64
_PRODUCT = Graph("a b", "y = MatMul(a, b)")


@intent.kernel
def mlp(x: I.In[F, ("N", "D")], up: I.In[F, ("D", "H")], down: I.In[F, ("H", "D")], y: I.Out[F, ("N", "D")]) -> None:
    hidden = x @ up / 16
    y[:, :] = (hidden * I.sigmoid(hidden)) @ down


_MLP = Graph(
    "x up! down!",
    "hidden = MatMul(x, up) gate = Sigmoid(hidden) active = Mul(hidden, gate) y = MatMul(active, down)",
    lambda x, up, down: (x, up / 16, down),
)


@intent.kernel
def vector_matrix(x: I.In[F, ("K",)], a: I.In[F, ("K", "N")], y: I.Out[F, ("N",)]) -> None:
    y[:] = x @ a


_VECTOR_MATRIX = in_c(
    "x[K] a[K][N] -> y[N]",
    """
    static aligned float parts[THREADS][N];
    memset(parts[me], 0, sizeof parts[me]);
    share(i, K / 4) lanes(j, N) unrolled(k, 4) parts[me][j] += x[4 * i + k] * a[4 * i + k][j];
    share(j, N) { y[j] = 0; unrolled(t, THREADS) y[j] += parts[t][j]; }""",
)


@intent.kernel
def matrix_vector(a: I.In[F, ("N", "K")], x: I.In[F, ("K",)], y: I.Out[F, ("N",)]) -> None:
    y[:] = a @ x


_MATRIX_VECTOR = in_c(
    "a[N][K] x[K] -> y[N]",
    """
    share(i, N / 4) {
        vec sums[4] = {0};
        for (long k = 0; k < K; k += LANES) unrolled(r, 4) sums[r] += at(a[4 * i + r][k]) * at(x[k]);
        unrolled(r, 4) y[4 * i + r] = across(sums[r]);
    }""",
)


@intent.kernel
def squared_and_shifted(a: I.In[F, ("N", "N")], y: I.Out[F, ("N", "N")]) -> None:
    y[...] = a @ a
    y += 1


@intent.kernel
def gram(x: I.In[F, ("N", "D")], y: I.Out[F, ("D", "D")]) -> None:
    y[:, :] = x.T @ x


@intent.kernel
def small_products(a: I.In[F, ("B", 16, 16)], b: I.In[F, ("B", 16, 16)], y: I.Out[F, ("B", 16, 16)]) -> None:
    y[...] = a @ b


_SMALL_PRODUCTS = """
    #define product(out, left, right) for (long j = 0; j < M; j += LANES) unrolled(i, M) { \\
        vec sum = {0}; unrolled(k, M) sum += left * at(right[k][j]); at(out[i][j]) = sum; }
    share(n, B) {
        product(y[n], a[n][i][k], b[n]);
        %s
    }"""
_SMALL_PRODUCTS_BACKWARD = """
        aligned float turned[M][M];
        each(i, M) unrolled(k, M) turned[k][i] = b[n][i][k];
        product(da[n], dy[n][i][k], turned);
        product(db[n], a[n][k][i], dy[n]);"""


def _kronecker(xp: Any, a: Any, b: Any, x: Any) -> Any:
    return xp.einsum("bik,lk->bil", xp.einsum("ij,bjk->bik", a, x), b)


@intent.kernel
def kronecker(
    a: I.In[F, ("M", "M")], b: I.In[F, ("K", "K")], x: I.In[F, ("B", "M", "K")], y: I.Out[F, ("B", "M", "K")]
) -> None:
    y[...] = _kronecker(I, a[...], b[...], x[...])


@intent.kernel
def narrow_product(a: I.In[I.bf16, ("M", "K")], b: I.In[I.bf16, ("K", "N")], y: I.Out[I.bf16, ("M", "N")]) -> None:
    y[:, :] = I.cast(a @ b, I.bf16)


@intent.kernel
def bf16_linear(x: I.In[I.bf16, ("M", "K")], w: I.In[I.bf16, ("N", "K")], y: I.Out[I.bf16, ("M", "N")]) -> None:
    y[:, :] = I.cast(x @ w.T, I.bf16)


@intent.kernel
def int8_linear(
    x: I.In[F, ("M", "K")], w: I.In[I.i8, ("N", "K")], scales: I.In[F, ("N",)], y: I.Out[F, ("M", "N")]
) -> None:
    y[:, :] = x @ I.cast(w.T, F) * scales


_PAIRED = in_c(
    "a[M][K] b[K][N] -> y[M][N]",
    """
    // AVX2 multiplies pairs of 16-bit integers, and adds each pair. Its product of bytes would saturate.
    typedef short halves __attribute__((vector_size(32), may_alias));
    typedef int words __attribute__((vector_size(32), __aligned__(4), may_alias));
    static aligned short left[M][K];
    share(i, M) lanes(k, K) left[i][k] = a[i][k];
    share(panel, N / 16) {
        aligned short right[K / 2][16][2];
        each(k, K / 2) each(j, 16) unrolled(p, 2) right[k][j][p] = b[2 * k + p][16 * panel + j];
        for (long i = 0; i < M; i += 4) {
            words sums[4][2] = {0};
            each(k, K / 2) unrolled(r, 4) unrolled(v, 2) {
                int pair;
                memcpy(&pair, &left[i + r][2 * k], 4);
                sums[r][v] += __builtin_ia32_pmaddwd256((halves)((words){0} + pair), *(halves *)right[k][8 * v]);
            }
            unrolled(r, 4) unrolled(v, 2) *(words *)&y[i + r][16 * panel + 8 * v] = sums[r][v];
        }
    }""",
)
_INT8_LINEAR = in_c(
    "x[M][K] w[N][K] scales[N] -> y[M][N]",
    """
    share(i, N / 4) {
        float a = 0, b = 0, c = 0, d = 0;
        int8_t (*own)[K] = w + 4 * i;
        float *row = x[0];
        each(k, K) a += row[k] * own[0][k], b += row[k] * own[1][k], c += row[k] * own[2][k], d += row[k] * own[3][k];
        each(r, 4) y[0][4 * i + r] = (float[]){a, b, c, d}[r] * scales[4 * i + r];
    }""",
)


@intent.kernel
def int4_linear(
    x: I.In[F, ("M", "K")], w: I.In[I.u8, ("N", "G", 16)], scales: I.In[F, ("N", "G")], y: I.Out[F, ("M", "N")]
) -> None:
    """A byte holds elements k and k + 16 of a group of 32."""
    levels = I.cast(I.concatenate([w & 15, w >> 4], 2), F) - 8
    y[:, :] = x @ (levels * scales[:, :, None]).reshape(w.shape[0], -1).T


def _int4_linear(as_float: Any, x: Any, w: Any, scales: Any) -> Any:
    """For one row, as sums of products that a compiler can fuse."""
    halves = x.reshape(-1, 2, 16)
    terms = (as_float(w & 15) - 8) * halves[:, 0] + (as_float(w >> 4) - 8) * halves[:, 1]
    return (terms * scales[:, :, None]).sum((1, 2))[None]


def _packed_linear(
    bits: int, N: int, block: int, arranged: Callable[..., Any], as_written: Graph | None = None
) -> Peers:
    """Each runtime exactly, and as it is quickest: with the activations rounded to int8."""

    def graph(level: int) -> Graph:
        attributes = f"K=4096, N={N}, bits={bits}, block_size={block}, accuracy_level={level}"
        return Graph("x w! scales!", f"y = com.microsoft.MatMulNBits<{attributes}>(x, w, scales)", arranged)

    # For 8 bits, ONNX Runtime's exact way expands all the weights in every call.
    return (
        (in_onnx_runtime(graph(1)) if bits == 4 else {})
        | in_onnx_runtime(graph(4), "ONNX Runtime" + ROUNDED)
        | in_openvino(as_written or graph(1))
        | in_openvino(as_written or graph(1), "OpenVINO" + ROUNDED, DYNAMIC_QUANTIZATION_GROUP_SIZE="32")
    )


def _int8_peers(N: int) -> Peers:
    def in_blocks(x: Any, w: Any, scales: Any) -> Any:
        return x, (w.view(np.uint8) ^ 128).reshape(N, -1, 128), scales.repeat(w.shape[1] // 128)

    nodes = "levels = Cast<to=1>(w) weights = Mul(levels, scales) y = Gemm<transB=1>(x, weights)"
    return _packed_linear(8, N, 128, in_blocks, Graph("x w! scales!", nodes, lambda x, w, own: (x, w, own[:, None])))


def _neighbours_in_a_byte(x: Any, w: Any, scales: Any) -> Any:
    levels = np.concatenate([w & 15, w >> 4], 2)
    return x, levels[..., ::2] | levels[..., 1::2] << 4, scales.ravel()


def _decoder_layer(norm: Any, matmul: Any, attend: Any, silu: Any) -> Callable[..., Any]:
    def layer(x: Any, gain: Any, wq: Any, wk: Any, wv: Any, wo: Any, gate: Any, up: Any, down: Any) -> Any:
        normed = norm(x, gain)
        heads = (matmul(normed, weight).reshape(1, len(x), -1, _HEAD) for weight in (wq, wk, wv))
        x = x + matmul(attend(*heads).reshape(x.shape), wo)
        normed = norm(x, gain)
        return x + matmul(silu(matmul(normed, gate)) * matmul(normed, up), down)

    return layer


def _torch_rms_norm(x: Any, gain: Any) -> Any:
    return functional.rms_norm(x, gain.shape, gain, 1e-6)


def _decoder_graph(N: int, width: int) -> Graph:
    heads = width // _HEAD
    nodes = f"""
        last = Constant<value=int32[1] {{{N - 1}}}>() length = Constant<value=int32 {{{N}}}>()
        normed = SimplifiedLayerNormalization<epsilon=1e-6>(x, gain)
        q = MatMul(normed, wq) k = MatMul(normed, wk) v = MatMul(normed, wv)
        mixed, keys, values = com.microsoft.GroupQueryAttention<num_heads={heads}, kv_num_heads={heads}>(
            q, k, v, "", "", last, length)
        attended = MatMul(mixed, wo) middle = Add(x, attended)
        again = SimplifiedLayerNormalization<epsilon=1e-6>(middle, gain)
        gates = MatMul(again, gate) ups = MatMul(again, up) opened = Sigmoid(gates) silu = Mul(gates, opened)
        hidden = Mul(silu, ups) out = MatMul(hidden, down) y = Add(middle, out)"""
    return Graph("x gain! wq! wk! wv! wo! gate! up! down!", nodes, lambda x, *rest: (x[None], *rest), (1, N, width))


def _decoder(N: int, width: int, hidden: int) -> Entry:
    shapes = *[(width, width)] * 4, *[(width, hidden)] * 2, (hidden, width)
    fused = swapped(partial(functional.scaled_dot_product_attention, is_causal=True))
    theirs = _decoder_layer(_torch_rms_norm, torch.matmul, fused, functional.silu)
    return Entry(
        f"decoder layer N={N}, width {width}",
        _decoder_layer(ops.rms_norm, ops.matmul, partial(nn.dot_product_attention, is_causal=True), jax.nn.silu),
        lambda: [*normal((N, width), (width,)), *(w * len(w) ** -0.5 for w in normal(*shapes, seed=2))],
        in_onnx_runtime(_decoder_graph(N, width)) | in_torch(theirs) | in_inductor(theirs),
        flops=2 * N * sum(rows * columns for rows, columns in shapes) + 2 * N * N * width,
    )


def _cross_entropy(N: int, D: int, V: int) -> Entry:
    def arrays() -> list[jax.Array]:
        x, weight = normal((N, D), (V, D))
        return [x, weight * D**-0.5, integers(V, N)]

    def theirs(x: Any, weight: Any, labels: Any) -> Any:
        return functional.cross_entropy(x @ weight.T, labels.long(), reduction="none")

    name, flops = f"linear cross-entropy N={N} D={D} V={V}", 2 * N * D * V
    return Entry(name, nn.linear_cross_entropy, arrays, gradients=2, gradient_peers=in_torch(theirs), flops=flops)


def _squares(settings: Settings) -> Iterator[Entry]:
    N, M, product = settings.size(2048, 3), settings.size(1024, 3), operator.matmul
    libraries = in_runtimes(_PRODUCT) | in_torch(product) | in_numpy(product) | in_jax(product)
    yield Entry(f"matmul f32 {N} cubed", ops.matmul, partial(normal, (N, N), (N, N)), libraries, flops=2 * N**3)
    yield Entry(
        f"a product that is read back, {M} cubed",
        squared_and_shifted,
        partial(normal, (M, M)),
        in_runtimes(Graph("a one!", "y = Gemm(a, a, one)", lambda a: (a, np.ones(len(a), a.dtype))))
        | in_torch(lambda a: (a @ a).add_(1))
        | in_jax(lambda a: a @ a + 1),
        flops=2 * M**3,
    )
    # Without AVX-512, PyTorch takes minutes over a product of bf16 or int8.
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    narrow = (
        in_torch(product) if is_wide else in_jax(product) | in_torch(lambda a, b: (a.float() @ b.float()).bfloat16())
    )
    bf16 = partial(Entry, products="bf16", tolerance=0.02)
    arrays = partial(normal, (N, N), (N, N), dtype=jnp.bfloat16)
    yield bf16(f"matmul bf16 {N} cubed", ops.matmul, arrays, narrow | in_openvino(_PRODUCT), flops=2 * N**3)
    arrays = partial(normal, (M, M), (M, M), dtype=jnp.bfloat16)
    yield bf16(f"bf16 product, {M} cubed", narrow_product, arrays, gradients=2, gradient_peers=narrow, flops=2 * M**3)
    unsigned = Graph(
        "a b! zero!", "y = MatMulInteger(a, b, zero)", lambda a, b: (a.view("u1") ^ 128, b, np.uint8([128]))
    )
    yield Entry(
        f"matmul int8 {N} cubed",
        ops.int8_matmul,
        lambda: [(x * 30).astype(jnp.int8) for x in normal((N, N), (N, N))],
        in_onnx_runtime(unsigned) | in_torch(torch._int_mm)
        if is_wide
        else in_jax(partial(jnp.matmul, preferred_element_type=jnp.int32)) | (_PAIRED if host().has("avx2") else {}),
        flops=2 * N**3,
        products="int8",
        tolerance=0,
    )


def _few_rows(settings: Settings) -> Iterator[Entry]:
    N, M, bound = settings.size(8192), settings.size(16384), partial(Entry, is_memory_bound=True)
    libraries = in_numpy(operator.matmul) | in_torch(operator.matmul) | in_jax(operator.matmul)
    yield bound(f"vector times {N} x 4096", vector_matrix, partial(normal, (N,), (N, 4096)), _VECTOR_MATRIX | libraries)
    yield bound(
        f"{N} x 4096 times vector", matrix_vector, partial(normal, (N, 4096), (4096,)), _MATRIX_VECTOR | libraries
    )
    yield bound(
        f"bf16 weights {N} x 4096, 4 rows",
        bf16_linear,
        partial(normal, (4, 4096), (N, 4096), dtype=jnp.bfloat16),
        in_torch(functional.linear) | in_openvino(Graph("x w!", "y = Gemm<transB=1>(x, w)")),
        tolerance=0.02,
    )
    yield bound(
        f"int8 weights {M} x 4096, one row",
        int8_linear,
        lambda: [*normal((1, 4096)), integers(128, M, 4096, dtype=np.int8, low=-127), *normal((M,))],
        _INT8_LINEAR | _int8_peers(M),
    )
    yield Entry(
        f"int4 weights {M} x 4096, one row",
        int4_linear,
        lambda: [*normal((1, 4096)), integers(256, M, 128, 16, dtype=np.uint8), *normal((M, 128))],
        _packed_linear(4, M, 32, _neighbours_in_a_byte) | in_inductor(partial(_int4_linear, torch.Tensor.float)),
    )


def entries(settings: Settings) -> Iterator[Entry]:
    n = settings.size
    yield from _squares(settings)
    yield from _few_rows(settings)
    yield Entry(
        f"Gram matrix of {n(65536)} x 128",
        gram,
        partial(normal, (n(65536), 128)),
        in_numpy(lambda x: x.T @ x) | in_torch(lambda x: x.T @ x) | in_runtimes(Graph("x", "y = Gemm<transA=1>(x, x)")),
        flops=2 * n(65536) * 128**2,
    )
    yield Entry(
        f"{n(16384)} products of 16 x 16",
        small_products,
        partial(normal, *[(n(16384), 16, 16)] * 2),
        in_c("a[B][M][M] b[B][M][M] -> y[B][M][M]", _SMALL_PRODUCTS % "") | in_torch(torch.bmm),
        gradients=2,
        gradient_peers=in_torch(torch.bmm)
        | in_c(
            "a[B][M][M] b[B][M][M] dy[B][M][M] -> y[B][M][M] da[B][M][M] db[B][M][M]",
            _SMALL_PRODUCTS % _SMALL_PRODUCTS_BACKWARD,
        ),
        is_memory_bound=True,
    )
    theirs = in_torch(lambda a, b, x: torch.bmm(a.expand(len(x), -1, -1), x) @ b.T)
    yield Entry(
        f"Kronecker layer, {n(2000)} rows",
        kronecker,
        partial(normal, (40, 40), (56, 56), (n(2000), 40, 56)),
        in_runtimes(Graph("a! b! x", "left = MatMul(a, x) y = MatMul(left, b)", lambda a, b, x: (a, b.T, x))) | theirs,
        gradients=3,
        gradient_peers=theirs | in_jax(partial(_kronecker, jnp)),
        flops=2 * n(2000) * 40 * 56 * (40 + 56),
    )
    theirs = in_torch(lambda x, up, down: functional.silu(x @ (up / 16)) @ down)
    theirs |= in_jax(lambda x, up, down: jax.nn.silu(x @ up / 16) @ down)
    yield Entry(
        f"MLP {n(2048)} x 256 x 1024",
        mlp,
        partial(normal, (n(2048), 256), (256, 1024), (1024, 256)),
        in_runtimes(_MLP) | theirs,
        gradients=3,
        gradient_peers=theirs,
        flops=4 * n(2048) * 256 * 1024,
    )
    yield _decoder(n(2048, 2), 512, 1408)
    yield _cross_entropy(n(4096, 3), n(768, 3), n(50257, 3))
