"""A Gaussian kernel density estimate: a fold over pairs that is a plain sum. Its gradient fits the bandwidth."""

import argparse
import math

import jax
import jax.numpy as jnp

import intent
import intent.language as I


@intent.kernel
def density(
    points: I.In[I.f32, ("N", "D")],
    samples: I.In[I.f32, ("M", "D")],
    output: I.Out[I.f32, ("N",)],
    bandwidth: I.f32,
) -> None:
    (N, D), M = points.shape, samples.shape[0]

    def summarize(chunk: I.Tensor) -> I.Tensor:
        squared = sum((points[:, d][:, None] - chunk[:, d][None, :]) ** 2 for d in range(D))
        return I.reduce.sum(I.exp(squared * (-0.5 / bandwidth**2)), axis=1)

    total = I.region_fold(samples[:, :], 0, summarize, combine=lambda a, b: a + b, identity=I.zeros((N,)))
    output[:] = total / (M * (math.sqrt(2 * math.pi) * bandwidth) ** D)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10000)
    args = parser.parse_args(argv)
    samples, held_out = jax.random.normal(jax.random.key(0), (2, args.points, 2))

    @jax.jit
    @jax.value_and_grad
    def surprise(log_bandwidth: jax.Array) -> jax.Array:
        return -jnp.log(density(held_out, samples, jnp.exp(log_bandwidth))).mean()

    log_bandwidth = jnp.zeros(())
    for _ in range(10):
        loss, slope = surprise(log_bandwidth)
        print(f"bandwidth {jnp.exp(log_bandwidth):.3f}: {loss:.4f} nats for each held-out point")
        log_bandwidth -= slope
    print(f"the true density would give about {1 + math.log(2 * math.pi):.4f}")


if __name__ == "__main__":
    main()
