"""Normalisations and losses, with their backward passes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from torch.nn import functional

import intent
import intent.language as I
from benchmarks.harness import Settings, integers, normal
from benchmarks.peers import in_jax, in_torch
from benchmarks.peers.plain_c import in_c
from benchmarks.peers.runtimes import Graph, in_runtimes
from benchmarks.suite.entry import Entry
from benchmarks.suite.monoids import SOFTMAX_PEERS
from intent import ops

F = I.f32


@intent.kernel
def layer_norm(x: I.In[F, ("N", "D")], gain: I.In[F, ("D",)], bias: I.In[F, ("D",)], y: I.Out[F, ("N", "D")]) -> None:
    centred = x - x.mean(1, keepdims=True)
    y[:, :] = centred * I.rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * gain + bias


def _scaled(centred: bool) -> str:
    """Finds the `mean` and the `scale` of the `WIDTH` elements from `row`."""
    return f"""
        float mean = 0, squares = 0;
        if ({centred:d}) {{ each(d, WIDTH) mean += row[d]; mean /= WIDTH; }}
        each(d, WIDTH) squares += (row[d] - mean) * (row[d] - mean);
        float scale = 1 / sqrtf(squares / WIDTH + {1e-5 if centred else 1e-6}f);"""


def _row_norm(centred: bool, backward: bool = False) -> Any:
    """A layer norm if it is `centred`, and otherwise an RMS norm."""
    bias, dbias = ("bias[D]", "dbias[D]") if centred else ("", "")
    row = f"""enum {{ WIDTH = D }}; float *row = x[i]; {_scaled(centred)}
        lanes(d, D) y[i][d] = (row[d] - mean) * scale * gain[d] {"+ bias[d]" * centred};"""
    if not backward:
        return in_c(f"x[N][D] gain[D] {bias} -> y[N][D]", f"share(i, N) {{ {row} }}")
    return in_c(
        f"x[N][D] gain[D] {bias} dy[N][D] -> y[N][D] dx[N][D] dgain[D] {dbias}",
        f"""
        static aligned float parts[THREADS][2][D];
        memset(parts[me], 0, sizeof parts[me]);
        share(i, N) {{
            {row}
            float shift = 0, overlap = 0;
            each(d, D) {{
                float unit = (row[d] - mean) * scale, slope = dy[i][d] * gain[d];
                overlap += slope * unit, parts[me][0][d] += dy[i][d] * unit;
                if ({centred:d}) shift += slope, parts[me][1][d] += dy[i][d];
            }}
            lanes(d, D) dx[i][d] = scale * (dy[i][d] * gain[d] - shift / D - (row[d] - mean) * scale * overlap / D);
        }}
        share(d, D) {{
            float sums[2] = {{0}};
            each(t, THREADS) each(k, 2) sums[k] += parts[t][k][d];
            dgain[d] = sums[0]; {"dbias[d] = sums[1];" * centred}
        }}""",
    )


_GROUP_NORM = in_c(
    "x[N][D] -> y[N][D]",
    f"""
    enum {{ WIDTH = D / 8 }};
    share(i, N) each(group, 8) {{
        float *row = x[i] + group * WIDTH; {_scaled(True)}
        lanes(d, WIDTH) y[i][group * WIDTH + d] = (row[d] - mean) * scale;
    }}""",
)
_RMS_NORM = Graph("x gain!", "y = SimplifiedLayerNormalization<epsilon=1e-6>(x, gain)")


@intent.kernel
def batch_norm(x: I.In[F, ("N", "D")], y: I.Out[F, ("N", "D")]) -> None:
    centred = x - x.mean(0)
    y[:, :] = centred * I.rsqrt((centred * centred).mean(0) + 1e-5)


_BATCH_NORM = """
    static aligned float parts[THREADS][4][D];
    aligned float mean[D] = {0}, scale[D] = {0};
    memset(parts[me], 0, sizeof parts[me]);
    share(i, N) lanes(d, D) parts[me][0][d] += x[i][d];
    each(t, THREADS) lanes(d, D) mean[d] += parts[t][0][d] / N;
    share(i, N) lanes(d, D) parts[me][1][d] += (x[i][d] - mean[d]) * (x[i][d] - mean[d]);
    each(t, THREADS) lanes(d, D) scale[d] += parts[t][1][d] / N;
    lanes(d, D) scale[d] = 1 / sqrtf(scale[d] + 1e-5f);
    share(i, N) lanes(d, D) y[i][d] = (x[i][d] - mean[d]) * scale[d];"""
_BATCH_NORM_BACKWARD = """
    aligned float shift[D] = {0}, overlap[D] = {0};
    share(i, N) lanes(d, D) parts[me][2][d] += dy[i][d], parts[me][3][d] += dy[i][d] * y[i][d];
    each(t, THREADS) lanes(d, D) shift[d] += parts[t][2][d] / N, overlap[d] += parts[t][3][d] / N;
    share(i, N) lanes(d, D) dx[i][d] = scale[d] * (dy[i][d] - shift[d] - y[i][d] * overlap[d]);"""


@intent.kernel
def label_loss(logits: I.In[F, ("N", "V")], labels: I.In[I.i32, ("N",)], loss: I.Out[F, ("N",)]) -> None:
    top = I.stop_gradient(logits.max(1))
    rows = I.indices(I.domain(0, labels.shape[0]))
    loss[:] = top + I.log(I.exp(logits - top[:, None]).sum(1)) - logits[rows, labels[:]]


_LABEL_LOSS_GRADIENTS = in_c(
    "x[N][V] labels[N] dy[N] -> y[N] dx[N][V]",
    """
    share(i, N) {
        float top = x[i][0], total = 0;
        each(v, V) top = fmaxf(top, x[i][v]);
        each(v, V) total += dx[i][v] = expf(x[i][v] - top);
        y[i] = top + logf(total) - x[i][labels[i]];
        float scale = dy[i] / total;
        lanes(v, V) dx[i][v] *= scale;
        dx[i][labels[i]] -= dy[i];
    }""",
)


def entries(settings: Settings) -> Iterator[Entry]:
    n, bound = settings.size, partial(Entry, is_memory_bound=True)
    square, vector = (n(4096), 4096), (4096,)
    size = f"{n(4096)} x 4096"
    their_layer_norm = in_torch(lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias))
    yield bound(f"softmax {size}", ops.softmax, partial(normal, square), SOFTMAX_PEERS)
    yield bound(
        f"RMS norm {size}",
        ops.rms_norm,
        partial(normal, square, vector),
        _row_norm(False) | in_runtimes(_RMS_NORM),
        gradients=2,
        gradient_peers=_row_norm(False, backward=True),
    )
    yield bound(
        f"layer norm {size}",
        ops.layer_norm,
        partial(normal, square, vector, vector),
        _row_norm(True)
        | in_runtimes(Graph("x gain! bias!", "y = LayerNormalization(x, gain, bias)"))
        | their_layer_norm,
    )
    yield bound(
        f"layer norm {n(8192)} x 1024",
        layer_norm,
        partial(normal, (n(8192), 1024), (1024,), (1024,)),
        gradients=3,
        gradient_peers=_row_norm(True, backward=True) | their_layer_norm,
    )
    yield bound(
        f"group norm {size}",
        lambda x: ops.group_norm(x, 8),
        partial(normal, square),
        _GROUP_NORM | in_torch(lambda x: functional.group_norm(x, 8)),
    )
    theirs = in_torch(lambda x: functional.batch_norm(x, None, None, training=True))
    yield Entry(
        f"batch norm {n(16384)} x 512",
        batch_norm,
        partial(normal, (n(16384), 512)),
        in_c("x[N][D] -> y[N][D]", _BATCH_NORM) | theirs,
        gradients=1,
        gradient_peers=in_c("x[N][D] dy[N][D] -> y[N][D] dx[N][D]", _BATCH_NORM + _BATCH_NORM_BACKWARD) | theirs,
    )
    yield bound(
        f"cross-entropy of given logits, {n(1024)} x 8192",
        label_loss,
        lambda: [*normal((n(1024), 8192)), integers(8192, n(1024))],
        gradients=1,
        gradient_peers=_LABEL_LOSS_GRADIENTS
        | in_jax(lambda x, labels: jax.nn.logsumexp(x, 1) - x[jnp.arange(len(x)), labels]),
    )
