"""Entropic optimal transport between two large point clouds, without their cost matrix."""

import argparse
import math

import jax
import jax.numpy as jnp

from intent import nn


def soft_minimum(x: jax.Array, y: jax.Array, potential: jax.Array, blur: jax.Array) -> jax.Array:
    """For each x, the soft minimum over y of `|x - y|^2 - potential`."""
    return -blur * nn.pairwise_logsumexp(x, y, potential / blur - math.log(len(y)), scale=1 / blur)


@jax.jit
def sinkhorn_step(
    x: jax.Array, y: jax.Array, f: jax.Array, g: jax.Array, blur: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """New potentials, and how much mass the old ones misplaced."""
    balanced = soft_minimum(x, y, g, blur)
    return balanced, soft_minimum(y, x, balanced, blur), jnp.abs(jnp.expm1((f - balanced) / blur)).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=50000)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--blur", type=float, default=0.05, help="the final weight of the entropy")
    args = parser.parse_args(argv)
    x, y = jax.random.uniform(jax.random.key(0), (2, args.points, 3))
    shift = jnp.array([0.6, 0.0, -0.8])
    y, f, g = y + shift, jnp.zeros(args.points), jnp.zeros(args.points)

    memory = sinkhorn_step.lower(x, y, f, g, 1.0).compile().memory_analysis()
    used = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    print(f"a step holds {used / 1e6:.1f} MB; the cost matrix would take {4 * args.points**2 / 1e6:,.0f} MB")
    for step in range(args.steps):
        blur = max(0.5**step, args.blur)
        f, g, misplaced = sinkhorn_step(x, y, f, g, blur)
        print(f"step {step:2}: blur {blur:.3f}, cost {f.mean() + g.mean():.4f}, misplaced mass {misplaced:.1e}")

    # The gradient of a point's potential is twice the way back from where the point is sent.
    moves = -jax.grad(lambda x: soft_minimum(x, y, g, blur).sum())(x) / 2
    print(f"mean move {moves.mean(axis=0).round(3)}; the clouds are {shift} apart")


if __name__ == "__main__":
    main()
