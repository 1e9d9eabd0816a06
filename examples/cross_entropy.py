"""Cross-entropy over a large vocabulary, with its gradient, and no matrix of logits."""

import argparse

import jax
import jax.numpy as jnp

import intent
import intent.language as I
from intent.nn import softmax


@intent.kernel
def cross_entropy(
    x: I.In[I.f32, ("N", "D")],
    weight: I.In[I.f32, ("V", "D")],
    labels: I.In[I.i32, ("N",)],
    losses: I.Out[I.f32, ("N",)],
) -> None:
    tokens = x[:, :]
    summary = I.region_fold(
        source=weight[:, :],
        axis=0,
        summarize=lambda rows: softmax.summarize(I.matmul(tokens, rows, transpose_rhs=True)),
        combine=softmax.combine,
        identity=softmax.identity(x.shape[0]),
    )
    losses[:] = softmax.logsumexp(summary) - I.dot(tokens, weight[labels[:], :])


def with_logits(x: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ weight.T), labels[:, None], axis=1)[:, 0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--vocabulary", type=int, default=50257)
    args = parser.parse_args(argv)
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (args.tokens, args.width))
    weight = jax.random.normal(keys[1], (args.vocabulary, args.width)) * args.width**-0.5
    labels = jax.random.randint(keys[2], (args.tokens,), 0, args.vocabulary, jnp.int32)

    for name, losses in (("Intent", cross_entropy), ("plain JAX", with_logits)):
        step = jax.jit(jax.value_and_grad(lambda x, weight: losses(x, weight, labels).mean(), (0, 1)))
        compiled = step.lower(x, weight).compile()
        loss, (_, gradient) = compiled(x, weight)
        megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
        print(f"{name}: loss {loss:.5f}, gradient norm {jnp.linalg.norm(gradient):.5f}, {megabytes:.0f} MB of scratch")


if __name__ == "__main__":
    main()
