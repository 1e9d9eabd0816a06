"""Causal linear attention as a scan: matrix products within a chunk, and one small state between chunks."""

import argparse

import jax
import jax.numpy as jnp

import intent
import intent.language as I


@intent.fn
def emit(q: I.Tensor, k: I.Tensor, v: I.Tensor, positions: I.Tensor, state: I.Tensor) -> I.Tensor:
    scores = I.select(positions[:, None] >= positions[None, :], I.matmul(q, k, transpose_rhs=True), 0.0)
    return q @ state + scores @ v


@intent.kernel
def linear_attention(
    q: I.In[I.f32, ("H", "N", "D")],
    k: I.In[I.f32, ("H", "N", "D")],
    v: I.In[I.f32, ("H", "N", "DV")],
    output: I.Out[I.f32, ("H", "N", "DV")],
    state: I.InOut[I.f32, ("H", "D", "DV")],
) -> None:
    H, N, _ = q.shape
    for h in I.parallel(I.domain(0, H)):
        output[h], state[h] = I.region_scan(
            source=(q[h], k[h], v[h], I.indices(I.domain(0, N))),
            axis=0,
            summarize=lambda q, k, v, positions: I.matmul(k, v, transpose_lhs=True),
            combine=lambda earlier, later: earlier + later,
            identity=I.zeros(state.shape[1:]),
            initial_state=state[h],
            apply=lambda prefix, initial: initial + prefix,
            emit=emit,
        )


@jax.jit
def token_by_token(q: jax.Array, k: jax.Array, v: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    def step(state: jax.Array, token: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, k, v = token
        state += k[:, :, None] * v[:, None, :]
        return state, jnp.einsum("hd,hde->he", q, state)

    state, output = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v)])
    return output.swapaxes(0, 1), state


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    args = parser.parse_args(argv)
    q, k, v = jax.random.normal(jax.random.key(0), (3, 4, args.tokens, 64)) / 8
    empty, half = jnp.zeros((4, 64, 64)), args.tokens // 2

    whole, _ = linear_attention(q, k, v, empty)
    print(f"against a scan over tokens: {abs(whole - token_by_token(q, k, v, empty)[0]).max():.1e}")
    _, state = linear_attention(q[:, :half], k[:, :half], v[:, :half], empty)
    rest, _ = linear_attention(q[:, half:], k[:, half:], v[:, half:], state)
    print(f"against a run that resumes from the state halfway: {abs(whole[:, half:] - rest).max():.1e}")


if __name__ == "__main__":
    main()
