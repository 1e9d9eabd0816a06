# mypy: disable-error-code="name-defined, valid-type"
"""The gated delta rule, a chunk at a time.

A token's *correction* is what it writes along its key: `beta * (v - k @ state)`. Within a chunk each depends on the
earlier ones, through a triangular system. Once that is solved, the chunk is one of gated linear attention.
"""

from typing import Any

import jax

import intent
import intent.language as I
from intent.nn.arguments import as_array, configured, require_floats, zeros
from intent.nn.heads import scale_for
from intent.nn.linear_attention import closings_of, decay
from lowering.options import OptionsArgument

_CHUNK = 32


def _inverse(links: I.Tensor, is_linked: I.Tensor) -> I.Tensor:
    """Of the identity plus a strictly lower triangle, by products alone. Each step doubles the blocks that are done."""
    i, j = I.arange(_CHUNK)[:, None], I.arange(_CHUNK)[None, :]
    inverse = I.select(i == j, 1.0, I.select(i // 2 == j // 2, -links, 0.0))
    for level in I.domain(1, _CHUNK.bit_length() - 1):
        blocks, is_corner = I.select(is_linked, inverse, 0.0), (i ^ j) >> level == 1
        corners = I.select(is_linked, blocks @ I.select(is_corner & is_linked, links, 0.0), 0.0) @ blocks
        inverse = I.select(is_corner, -corners, inverse)
    return I.select(is_linked, inverse, 0.0)


def _advanced(state: I.Tensor, q: I.Tensor, k: I.Tensor, v: I.Tensor, gates: I.Tensor, beta: I.Tensor) -> Any:
    """A chunk's outputs, and the state after it. Gates and `beta` are columns."""
    i, j = I.arange(_CHUNK)[:, None], I.arange(_CHUNK)[None, :]
    closings = I.cumsum(closings_of(gates), axis=0)
    is_linked = (i >= j) & (closings == closings.T)
    # The gates between j and i are summed directly: a difference of running sums would lose digits.
    between = I.cumsum(I.select(i > j, gates, 0.0), axis=0)
    decays, from_start = decay(between, ~is_linked), decay(I.cumsum(gates, axis=0), closings > 0)
    to_end = decay(I.cumsum(gates, axis=0, inclusive=False, reverse=True), closings != closings[-1])

    corrections = _inverse(beta * (k @ k.T) * decays, is_linked) @ (beta * (v - from_start * (k @ state)))
    outputs = from_start * (q @ state) + ((q @ k.T) * decays) @ corrections
    return outputs, from_start[-1] * state + (k * to_end).T @ corrections


@intent.kernel
def delta_scan(
    q: I.In["T", ("B", "H", "N", "D")],
    k: I.In["T", ("B", "H", "N", "D")],
    v: I.In["T", ("B", "H", "N", "DV")],
    log_decay: I.In["G", ("B", "H", "N")],
    beta: I.In["W", ("B", "H", "N")],
    initial_state: I.In["S", ("B", "H", "D", "DV")],
    output: I.Out["T", ("B", "H", "N", "DV")],
    final_state: I.Out["A", ("B", "H", "D", "DV")],
    scale: I.In["A", ()],
) -> None:
    require_floats(q=q, log_decay=log_decay, beta=beta, initial_state=initial_state)
    (B, H, N, _), wide = q.shape, scale.dtype
    for b in I.parallel(I.domain(0, B)):
        for h in I.parallel(I.domain(0, H)):
            state = I.cast(initial_state[b, h], wide)
            for chunk in I.domain(0, -(-N // _CHUNK)):
                # Past the end, a token of zeros leaves the state as it is.
                tokens = I.domain(chunk * _CHUNK, (chunk + 1) * _CHUNK)
                exists = I.indices(tokens)[:, None] < N
                rows = [I.gather(x, (b, h, tokens), exists) for x in (q, k, v)]
                columns = [I.gather(x, (b, h, tokens, None), exists) for x in (log_decay, beta)]
                outputs, state = _advanced(state, *[I.cast(x, wide) for x in rows + columns])
                I.scatter_unique(output, (b, h, tokens), I.cast(outputs * scale, output.dtype), exists)
            final_state[b, h] = state


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    log_decay: Any,
    beta: Any,
    initial_state: Any = None,
    scale: Any = None,
    *,
    options: OptionsArgument = None,
) -> tuple[jax.Array, jax.Array]:
    """For each token, `S = exp(log_decay) * S`, then `S += beta * outer(k, v - k @ S)`, and `output = scale * q @ S`.

    `q` and `k` are [B, H, N, D], `v` is [B, H, N, DV], and `log_decay` and `beta` are [B, H, N]. A `log_decay` of -inf
    clears the state. Returns the outputs and the final state [B, H, D, DV], in at least f32.
    """
    q, k, v = as_array("q", q, 4, "[B, H, N, D]"), as_array("k", k), as_array("v", v, 4, "[B, H, N, DV]")
    (B, H, N, D), scale = q.shape, scale_for(scale, q)
    gates = zeros((B, H, N), scale.dtype) if log_decay is None else as_array("log_decay", log_decay)
    if initial_state is None:
        initial_state = zeros((B, H, D, v.shape[3]), scale.dtype)
    beta, initial_state = as_array("beta", beta), as_array("initial_state", initial_state)
    return configured(delta_scan, options, "B N")(q, k, v, gates, beta, initial_state, scale)
