"""The helpers that random functions in plain JAX call: custom derivatives, and loops."""

import jax
import jax.numpy as jnp


@jax.custom_jvp
def clipped(x):
    """Its rule is not linear, so it has only a forward derivative."""
    return x


@jax.custom_jvp
def straight(x):
    """Its rule gives another value than it does."""
    return jnp.tanh(x)


@jax.custom_jvp
def gated(x, w):
    return jnp.tanh(x) * w


@jax.custom_vjp
def reversed_gradient(x):
    return x


clipped.defjvp(lambda x, t: (x[0], jnp.clip(t[0], -0.1, 0.1)))
straight.defjvp(lambda x, t: jax.jvp(jnp.sin, x, t))
gated.defjvp(lambda x, t: (gated(*x), t[0] * x[1] + t[1]))
reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def twice(s, steps):
    """A walk along every path takes 2 ** steps."""
    for _ in range(steps):
        s = s * 0.75 + 0.25 * s
    return s


def repeated(body, count, q, k, v):
    """A loop whose length may differ by example."""

    def step(number, results):
        return jax.tree.map(jnp.add, results, body(q / (number + 1), k, v))

    return jax.lax.fori_loop(0, count, step, jax.tree.map(jnp.zeros_like, jax.eval_shape(body, q, k, v)))


@jax.custom_jvp
def peak(s):
    return jax.nn.logsumexp(s, -1)


@peak.defjvp
def _(primals, tangents):
    top = jnp.nan_to_num(peak(*primals), posinf=0, neginf=0)
    return top, (jnp.exp(primals[0] - top[..., None]) * tangents[0]).sum(-1) / 2


@jax.custom_jvp
def length_of(x):
    return jnp.sqrt((x * x).sum(-1))


length_of.defjvp(lambda x, t: (length_of.fun(*x), (x[0] * t[0]).sum(-1) / 3))


def solved(times, b):
    return jax.scipy.sparse.linalg.cg(times, b)[0]


def recurrence(decays, inputs, weights):
    """Along the rows, with a state for each head and column."""

    def step(h, x):
        return (h := x[0] * h + x[1]), (h * weights).sum(-1)

    return jax.lax.scan(step, weights, (decays.swapaxes(0, 1), inputs.swapaxes(0, 1)))[1]
