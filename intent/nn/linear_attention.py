# mypy: disable-error-code="name-defined, valid-type"
"""Gated linear attention, as a scan over chunks. A log gate of -inf is *closed*: nothing crosses it."""

from typing import Any

import jax

import intent
import intent.language as I
from intent.nn.arguments import as_array, configured, require_floats, zeros
from intent.nn.heads import scale_for
from lowering.errors import IntentError
from lowering.options import OptionsArgument

# With a gate for each channel, a chunk's decays fill [chunk, chunk, D] and cannot come from a contraction.
_CHANNEL_CHUNK = 16


def decay(log: I.Tensor, closed: I.Tensor) -> I.Tensor:
    """Across a closed gate it is a strong zero, which clears NaN and infinity too."""
    return I.select(closed, 0.0, I.exp(log))


def closings_of(gates: I.Tensor) -> I.Tensor:
    return I.cast(gates == -I.inf, I.i32)


def _summarize(q: I.Tensor, k: I.Tensor, v: I.Tensor, gates: I.Tensor, positions: I.Tensor) -> Any:
    """What a chunk does to the state: `decay * state + update`."""
    log, closings = (I.cumsum(x, axis=0, inclusive=False, reverse=True) for x in (gates, closings_of(gates)))
    faded = k * decay(log, closings > 0)
    update = I.matmul(faded, v, transpose_lhs=True, acc_dtype=gates.dtype)
    return I.record(decay=decay(I.reduce.sum(gates, axis=0), I.reduce.any(gates == -I.inf, axis=0)), update=update)


def _strong(factor: I.Tensor) -> I.Tensor:
    return I.select(factor == 0, 0.0, factor)


def _apply(summary: Any, state: I.Tensor) -> I.Tensor:
    return _strong(summary.decay)[:, None] * state + summary.update


def _combine(earlier: Any, later: Any) -> Any:
    return I.record(decay=earlier.decay * _strong(later.decay), update=_apply(later, earlier.update))


def _emit(q: I.Tensor, k: I.Tensor, v: I.Tensor, gates: I.Tensor, positions: I.Tensor, state: I.Tensor) -> I.Tensor:
    wide = gates.dtype
    i, j = positions[:, None], positions[None, :]
    closings = I.cumsum(closings_of(gates), axis=0)
    # The gates between j and i are summed directly: a difference of running sums would lose digits, and turn a gate
    # of -inf into NaN.
    if gates.shape[1] == 1:
        decays = decay(I.cumsum(I.select(i > j, gates, 0.0), axis=0), closings != closings.T)
        scores = I.matmul(q, k, transpose_rhs=True, acc_dtype=wide) * decays
    else:
        log = I.cumsum(I.select((i > j)[:, :, None], gates[:, None, :], 0.0), axis=0)
        decays = decay(log, closings[:, None, :] != closings[None, :, :])
        scores = I.reduce.sum(I.cast(q, wide)[:, None, :] * k[None, :, :] * decays, axis=2)
    carried = I.matmul(q * decay(I.cumsum(gates, axis=0), closings > 0), state, acc_dtype=wide)
    return carried + I.matmul(I.select(i >= j, scores, 0.0), v, acc_dtype=wide)


@intent.kernel
def gated_scan(
    q: I.In["T", ("B", "H", "N", "D")],
    k: I.In["T", ("B", "H", "N", "D")],
    v: I.In["T", ("B", "H", "N", "DV")],
    log_decay: I.In["G", ("B", "H", "N", "C")],
    initial_state: I.In["S", ("B", "H", "D", "DV")],
    output: I.Out["T", ("B", "H", "N", "DV")],
    final_state: I.Out["A", ("B", "H", "D", "DV")],
    scale: I.In["A", ()],
) -> None:
    require_floats(q=q, log_decay=log_decay, initial_state=initial_state)
    (B, H, N, D), DV, wide = q.shape, v.shape[3], scale.dtype
    for b in I.parallel(I.domain(0, B)):
        for h in I.parallel(I.domain(0, H)):
            outputs, state = I.region_scan(
                source=(q[b, h], k[b, h], v[b, h], I.cast(log_decay[b, h], wide), I.indices(I.domain(0, N))),
                axis=0,
                summarize=_summarize,
                combine=_combine,
                identity=I.record(decay=I.full((log_decay.shape[3],), 1.0, wide), update=I.zeros((D, DV), wide)),
                initial_state=I.cast(initial_state[b, h], wide),
                apply=_apply,
                emit=_emit,
            )
            output[b, h] = I.cast(outputs * scale, output.dtype)
            final_state[b, h] = state


def gated_linear_attention(
    q: Any,
    k: Any,
    v: Any,
    log_decay: Any = None,
    initial_state: Any = None,
    *,
    scale: Any = None,
    options: OptionsArgument = None,
) -> tuple[jax.Array, jax.Array]:
    """For each token, `state = exp(log_decay) * state + outer(k, v)` and `output = scale * q @ state`.

    `q` and `k` are [B, H, N, D] and `v` is [B, H, N, DV]. `log_decay` is [B, H, N], or [B, H, N, D] for a gate on each
    channel; -inf clears the state. Returns the outputs and the final state [B, H, D, DV], in at least f32.
    """
    q, k, v = as_array("q", q, 4, "[B, H, N, D]"), as_array("k", k), as_array("v", v, 4, "[B, H, N, DV]")
    (B, H, N, D), scale = q.shape, scale_for(scale, q)
    gates = zeros((B, H, N), scale.dtype) if log_decay is None else as_array("log_decay", log_decay)
    if gates.shape not in ((B, H, N), (B, H, N, 1), q.shape):
        raise IntentError(f"'log_decay' must have the shape {[B, H, N]} or {[B, H, N, D]}, but got {list(gates.shape)}")
    gates = gates if gates.ndim == 4 else gates.reshape(B, H, N, 1)
    if initial_state is None:
        initial_state = zeros((B, H, D, v.shape[3]), scale.dtype)
    kernel = gated_scan if gates.shape[3] == 1 else gated_scan.options(chunk=_CHANNEL_CHUNK)
    return configured(kernel, options, "B N")(q, k, v, gates, as_array("initial_state", initial_state), scale)
