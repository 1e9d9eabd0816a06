"""Random functions in plain JAX, as text: `intent.fuse(f)` must agree with `f`, in values and in gradients."""

import itertools
import random
import traceback
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

import intent
from lowering.errors import Unsupported

SCORES = [
    "q @ k.mT * 0.4",
    "jnp.einsum('hkd,hqd->hkq', k, q).mT / 3",
    "-((q[:, :, None, :3] - k[:, None, :, :3]) ** 2).sum(-1)",
    "jax.vmap(lambda a, b: a @ b.T)(q, k) * t",
    "(q @ k.mT).reshape(H, 1, N, M)[:, 0] * 0.3",
    "jnp.einsum('hqd,kd->hqk', q, k[0]) * 0.5",
    "(q * 0.5) @ jnp.pad(k, ((0, 0), (1, 2), (0, 0))).mT[:, :, 1:-2]",
    "jnp.where(ids[i] <= ids[j], k[:, None, :, 0], -1.0)",
]
CHANGES = [
    "s", "s", "5 * jnp.tanh(s / 5)", "s - 0.02 * jnp.abs(i - j)", "s + bias", "s * t",
    "s + table[jnp.clip(i - j, -7, 7)]",
    "jax.nn.softplus(s)", "jax.lax.clamp(-2.0, s, 2.0)", "s + 30", "s - jax.lax.stop_gradient(s) * 0.5",
]  # fmt: skip
MASKS = [
    "i >= j", "i > j", "(i - j < 70) & (j - i < 9)", "i // 48 == j // 48", "ids[i] == ids[j]", "j < length",
    "(i < length) & (j <= i)", "(i + j) % 3 != 0", "jnp.tril(jnp.ones((N, M))) > 0", "(j < 4) | (jnp.abs(i - j) < 40)",
    "(i - j) // 5 != -1", "i < length",
]  # fmt: skip
HIDINGS = [
    "s", "jnp.where(c, s, -jnp.inf)", "jnp.where(c, s, -1e30)", "jnp.where(c, s, jnp.finfo(s.dtype).min)",
    "jnp.where(~c, -1e4, s) * 0.7", "s + jnp.where(c, 0, -jnp.inf)", "s + (1 - c.astype(s.dtype)) * -1e9",
    "jnp.where(c.astype(s.dtype) != 0, s, -1e9) / jax.lax.stop_gradient(t)",
    "jnp.where(c, s, -20.0)", "s + (1 - padding) * -1e9",
    "jnp.where(j < length, jnp.where(c, s, -jnp.inf), -1e30)", "8 * jnp.tanh(jnp.where(c, s, -1e30) / 8)",
]  # fmt: skip
WEIGHTS = [
    "jax.nn.softmax(s)",
    "jax.nn.softmax(s, where=c)",
    "(e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)",
    "jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))",
    "jnp.exp(jax.nn.log_softmax(s))",
    "(e := jnp.exp(s - s.max(-1, keepdims=True))) / (e.sum(-1, keepdims=True) + 1)",
    "(e := jnp.exp(s - (m := jnp.maximum(s.max(-1, keepdims=True), t)))) / (e.sum(-1, keepdims=True) + jnp.exp(t - m))",
    "(e := jnp.exp2((s - s.max(-1, keepdims=True)) * 0.5)) * (1 / e.sum(-1, keepdims=True))",
    "(e := jnp.exp((-s).min(-1, keepdims=True) + s)) / e.sum(-1, keepdims=True)",
    "jnp.where(keep, jax.nn.softmax(s) / 0.8, 0)",
    "jax.nn.softmax(s) - 0.3 * jax.nn.softmax(s * 2 + bias)",
    "jnp.where(jax.random.bernoulli(jax.random.key(length), 0.8, s.shape), jax.nn.softmax(s) / 0.8, 0)",
    "jax.nn.softmax(s) * jax.random.bernoulli(jax.random.PRNGKey(1), 0.01, (N, M))",
    "jax.nn.softmax(s - s.max(-1, keepdims=True))",
    "jax.nn.softmax(jnp.concatenate([s, jnp.broadcast_to(t, (H, N, 1))], -1))[..., :-1]",
    "jax.nn.softmax((z := jnp.concatenate([q @ q.mT * 0.2, s], -1)) - z.max(-1, keepdims=True))[..., N:]",
    "(e := jnp.exp((z := jnp.dstack([s, q])) - z.max(-1, keepdims=True)))[..., :M] / (e.sum(-1, keepdims=True) + 1)",
    "jax.nn.softmax(jnp.dstack([s, -s]), where=(jnp.arange(2 * M) + i) % 5 > 0)[..., :M]",
    "jax.nn.softmax(s, axis=1)",
    "jax.nn.sigmoid(s) * c",
    "jnp.where(c, jax.nn.relu(s), 0) / M",
]
RESULTS = [
    "p @ v", "p @ v", "jnp.einsum('hkd,hqk->dqh', v, p)", "(p * p).sum(-1)", "p @ v, jax.nn.logsumexp(s, -1)",
    "(p * bias).sum()", "p.mT @ q", "p @ v, p.max(-1)", "(p * (bias - (p * bias).sum(-1, keepdims=True)) ** 2).sum(-1)",
    "jnp.take_along_axis(p, labels[None, :, None], -1)", "p[:, 1:] @ v", "p @ v, p[:, 0]", "jnp.sort(p) @ v",
    "jnp.dstack([p, jnp.tanh(s)]) @ jnp.hstack([v, k])",
    "jnp.dstack([q[..., :2] / 99, jnp.nan_to_num(p)]).max(-1)",  # XLA's maximum on a CPU may drop a NaN
    "jnp.take_along_axis(jnp.dstack([q, p]), labels[None, :, None] * 2 - 9, -1)",
]  # fmt: skip
CALLS = [
    "body(q, k, v)",
    "body(q, k, v)",
    "jax.jit(body)(q, k, v)",
    "jax.checkpoint(body)(q, k, v)",
    "jax.lax.scan(lambda x, y: (x * 0.9, body(x, y, v)), q, jnp.stack([k, -k]))[1]",
    "jax.vmap(body, (0, None, None))(jnp.stack([q, -q]), k, v)",
    "jax.lax.cond(length > 0, body, lambda q, k, v: body(-q, k, v), q, k, v)",
]


def generate(seed):
    rng = random.Random(seed)
    pick = rng.choice
    return f"""\
H, N, M, D = 2, {pick([192, 257, 300])}, {pick([192, 257, 300])}, 8

def f(q, k, v, t, bias, table, ids, labels, padding, keep, length):
    i, j = jnp.arange(N)[:, None], jnp.arange(M)[None, :]
    c = jnp.broadcast_to({pick(MASKS)}, (N, M))

    def body(q, k, v):
        s = {pick(SCORES)}
        s = {pick(CHANGES)}
        s = {pick(HIDINGS)}
        p = {pick(WEIGHTS)}
        return {pick(RESULTS)}

    return {pick(CALLS)}
"""


def _arguments(seed, H, N, M, D):
    rng = np.random.default_rng(seed)
    floats = [rng.standard_normal(shape, np.float32) for shape in ((H, N, D), (H, M, D), (H, M, D), (), (M,), (15,))]
    floats[3] = np.float32(0.5 + abs(floats[3]) / 4)
    ids, labels = np.sort(rng.integers(0, 4, max(N, M))), rng.integers(0, M, N)
    padding, keep = (np.arange(M) < 150).astype(np.float32), rng.random((N, M)) < 0.8
    return floats, list(map(jnp.asarray, (ids, labels, padding, keep, rng.integers(100, 190))))


def _values_and_gradients(f, floats, others):
    def total(*own):
        results = jax.tree.leaves(f(*own, *others))
        weighted = (jnp.cos(jnp.arange(y.size)).reshape(y.shape) * y for y in results)
        return sum(y.sum() for y in weighted), results

    gradients, results = jax.jit(jax.grad(total, range(len(floats)), has_aux=True))(*floats)
    return [np.asarray(x) for x in (*results, *gradients)], len(results)


def check(seed, backend=None):
    """Whether anything was fused. Raises if the results differ wherever `f` gives a number."""
    text, names = generate(seed), {"jax": jax, "jnp": jnp}
    exec(text, names)
    floats, others = _arguments(seed, *(names[own] for own in "HNMD"))
    options = {"backend": backend, "interpret": backend in ("gpu", "tpu"), "precision": "highest"} if backend else None
    fused = intent.fuse(names["f"], options=options)
    (expected, count), (found, _) = (_values_and_gradients(own, floats, others) for own in (names["f"], fused))
    has_nan = any(np.isnan(x).any() for x in expected[:count])
    for position, (own, other) in enumerate(zip(found, expected, strict=True)):
        is_number = np.isfinite(other)
        if position < count or not has_nan:
            scale = np.abs(other[is_number & (np.abs(other) < 1e3)]).max(initial=1)
            message = f"array {position}, of seed {seed}:\n{text}"
            np.testing.assert_allclose(own[is_number], other[is_number], 2e-3, 1e-3 * scale, err_msg=message)
    return "intent_kernel" in str(jax.make_jaxpr(fused)(*floats, *others))


def run(seeds, backends=(None,)):
    counts = Counter()
    for seed, backend in itertools.product(seeds, backends):
        try:
            counts["agree, fused" if check(seed, backend) else "agree, left to XLA"] += 1
        except Unsupported as error:
            counts["refused"] += 1
            print(f"seed {seed} is refused by {backend or 'the default back end'}: {error.message}", flush=True)
        except Exception as error:
            counts["differ"] += 1
            is_wrong = isinstance(error, AssertionError) and "of seed" in str(error)
            print(error if is_wrong else f"seed {seed}:\n{generate(seed)}{traceback.format_exc(-6)}", flush=True)
    return counts
