"""Random functions in plain JAX, as text: `intent.fuse(f)` must agree with `f`, in values and in gradients."""

import ast
import itertools
import random
import re
import traceback
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from fuzz.campaign import UNDECIDED, collect_seldom
from fuzz.limit import limited
from fuzz.slow import QUICKLY

import intent
from lowering.errors import Unsupported
from lowering.limits import with_room_for_frames

SCORES = [
    "q @ k.mT * 0.4",
    "jnp.einsum('hkd,hqd->hkq', k, q).mT / 3",
    "-((q[:, :, None, :3] - k[:, None, :, :3]) ** 2).sum(-1)",
    "jax.vmap(lambda a, b: a @ b.T)(q, k) * t",
    "(q @ k.mT).reshape(H, 1, N, M)[:, 0] * 0.3",
    "jnp.einsum('hqd,kd->hqk', q, k[0]) * 0.5",
    "(q * 0.5) @ jnp.pad(k, ((0, 0), (1, 2), (0, 0))).mT[:, :, 1:-2]",
    "jnp.where(ids[i] <= ids[j], k[:, None, :, 0], -1.0)",
    "(((q[:, :, None, :3] - k[:, None, :, :3]) ** 2).sum(-1) + 0.7 + (i == j) * 1e20) ** -3",
]
CHANGES = [
    "s", "s", "5 * jnp.tanh(s / 5)", "s - 0.02 * jnp.abs(i - j)", "s + bias", "s * t",
    "s + table[jnp.clip(i - j, -7, 7)]",
    "jax.nn.softplus(s)", "jax.lax.clamp(-2.0, s, 2.0)", "s + 30", "s - jax.lax.stop_gradient(s) * 0.5",
    "s - jnp.diagonal(s, 0, 1, 2).mean(-1)[:, None, None]", "s + jax.random.gumbel(jax.random.key(length), s.shape)",
    "clipped(s)", "straight(s)", "gated(s, bias)", "reversed_gradient(s)", "twice(s, 30)", "s[:, ::-1, ::-1]",
    "s.at[:, jnp.arange(N), labels * 2 - 9].set(t)", "s.at[:, jnp.arange(192), jnp.arange(192)].add(-3.0)",
    "jnp.einsum('hqk,h->hqk', s, table[:H])", "s - peak(s)[..., None]", "s - length_of(q[:, :, None] - k[:, None])",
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
    "jnp.where(d, jnp.where(c, s, -jnp.inf), jnp.where(c, s, -1e3) / jax.lax.stop_gradient(t))",
    "jnp.where(d, s / t + jnp.where(c, 0, -1e3), -jnp.inf)", "s - jnp.where(d, bias, jnp.where(c, 1.0, jnp.inf))",
    "-jnp.where(c, -s, jnp.inf)", "s - jnp.where(c, 0, 1e9) - jnp.where(d, 0, jnp.inf)",
    "s + jnp.where(j > length, 0, jnp.finfo(s.dtype).min) * jnp.sign(jax.lax.stop_gradient(t))",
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
    "jax.nn.softmax(gated(jnp.dstack([s, -s]), jnp.tile(bias, 2)))[..., :M]",
    "jax.nn.softmax(s, axis=1)",
    "(e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum((-2, -1), keepdims=True) * N",
    "(e := jnp.exp(s - s.max(-1, keepdims=True))) / jnp.maximum(e.sum(-1, keepdims=True), 3.5)",
    "(e := jnp.exp(s - s.max(-1, keepdims=True))) / jnp.sqrt((e * e).sum(-1, keepdims=True))",
    "jnp.exp(s - s.max(-1, keepdims=True)) / jnp.exp(s - s.max(-1, keepdims=True)).sum(-1, keepdims=True)",
    "jnp.exp(s - (m := s.max(-1, keepdims=True)) - jnp.log(jnp.exp(s - m).sum(-1, keepdims=True)))",
    "jnp.exp(s - s.max(-1, keepdims=True)) / 9",
    "jax.nn.softmax(s) * (s == s.max(-1, keepdims=True))",
    "jax.nn.softmax(s.reshape(H * N, M)).reshape(H, N, M)",
    "jnp.exp(s - peak(s)[..., None])",
    "jnp.exp(jnp.where(c, jnp.tanh(s), -jnp.inf)) / M",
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
    "p @ v, jnp.log(jnp.exp(s - (m := s.max(-1, keepdims=True))).sum(-1)) + m[..., 0]", "(p * s).sum(-1)",
    "p[..., ::-1] @ v", "jnp.nanmean(p * d / d, -1)", "jnp.nansum(jnp.log(p * d - 1e-3) * p, -1)",
    "jnp.diagonal(p, 0, 1, 2), p @ v", "(s[:, :192] == jnp.diagonal(s, 0, 1, 2)[:, :192, None]).any(-1) * 1.0",
    "(s >= s.max(1, keepdims=True)) * p @ v", "jnp.nan_to_num(s).argmax(-1) * 1.0, p @ v",
    "(p @ v) / (c & d).sum()", "(s > 0.5).sum(-1) * 1.0", "jax.lax.top_k(jnp.nan_to_num(s), 3)[0]", "peak(s), p @ v",
    "p.reshape(2 * N, M) @ v[0]", "solved(lambda x: x + jnp.tanh(p[0]).T @ (jnp.tanh(p[0]) @ x) / M**2, v[0])",
    "recurrence(jnp.tanh(s), p, v[..., 0])",
]  # fmt: skip
PARTS = [
    f"(p * (s {compared}))[{part}]"
    for compared in ("== s.max(-1, keepdims=True)", "> s.min(-1, keepdims=True)")
    for part in ("..., ::-1", ":, ::-1, ::-1", "..., (jnp.arange(M) + 5) % M")
]
"""Weights that hold a comparison of the scores with themselves, read in another order."""
CALLS = [
    "body(q, k, v)",
    "body(q, k, v)",
    "jax.jit(body)(q, k, v)",
    "jax.checkpoint(body)(q, k, v)",
    "jax.lax.scan(lambda x, y: (x * 0.9, body(x, y, v)), q, jnp.stack([k, -k]))[1]",
    "jax.vmap(body, (0, None, None))(jnp.stack([q, -q]), k, v)",
    "jax.lax.cond(length > 0, body, lambda q, k, v: body(-q, k, v), q, k, v)",
    "jax.lax.map(lambda x: body(x, k, v), jnp.stack([q, -q]))",
    "jax.vmap(lambda n: repeated(body, n, q, k, v))(length % 2 + jnp.arange(2))",
]
DISGUISES = ["jax.lax.stop_gradient({})"] * 3 + ["({}).astype(jnp.float16).astype(jnp.float32)"]
"""Of any float. A maximum may also become an integer."""
HEADER = "from fuzz.rules import *\n"


def _disguised(text, rng):
    """Perhaps with `stop_gradient` or a cast around one of its values."""
    tree = ast.parse(text)

    def is_float(node):
        name = getattr(node, "id", None) or getattr(getattr(node, "func", None), "attr", None)
        return name in ("s", "e", "p", "m", "max", "min", "sum", "exp", "log") and not isinstance(
            getattr(node, "ctx", None), ast.Store
        )

    floats = [node for node in ast.walk(tree) if is_float(node) and "key" not in ast.unparse(node)]
    if not floats or rng.random() < 0.75:
        return text
    node = rng.choice(floats)
    inner = text[node.col_offset : node.end_col_offset]
    whole = (
        ["(({}) * 0.99).astype(jnp.int32).astype(jnp.float32)"] * 2 * bool(re.fullmatch(r"m|s\.max\([^()]*\)", inner))
    )
    return text[: node.col_offset] + rng.choice(DISGUISES + whole).format(inner) + text[node.end_col_offset :]


def generate(seed):
    rng = random.Random(seed)
    pick = rng.choice
    call = pick(CALLS)
    change = pick([own for own in CHANGES if "repeated" not in call or "reversed" not in own])  # JAX has no derivative
    text = f"""{HEADER}
H, N, M, D = 2, {pick([192, 257, 300])}, {pick([192, 257, 300])}, 8

def f(q, k, v, t, bias, table, ids, labels, padding, keep, length):
    i, j = jnp.arange(N)[:, None], jnp.arange(M)[None, :]
    c = jnp.broadcast_to({pick(MASKS)}, (N, M))
    d = jnp.broadcast_to({pick(MASKS)}, (N, M))

    def body(q, k, v):
        s = {pick(SCORES)}
        s = {change}
        s = {pick(HIDINGS)}
        p = {_disguised(pick(WEIGHTS), rng)}
        return {_disguised(pick(RESULTS), rng)}

    return {call}
"""
    part = f"        p = {pick(PARTS)}\n" if rng.random() < 0.1 else ""
    return text.replace("        return ", part + "        return ")


def _arguments(seed, H, N, M, D):
    rng = np.random.default_rng(seed)
    floats = [rng.standard_normal(shape, np.float32) for shape in ((H, N, D), (H, M, D), (H, M, D), (), (M,), (15,))]
    floats[3] = np.float32(0.5 + abs(floats[3]) / 4)
    ids, labels = np.sort(rng.integers(0, 4, max(N, M))), rng.integers(0, M, N)
    padding, keep = (np.arange(M) < 150).astype(np.float32), rng.random((N, M)) < 0.8
    return floats, list(map(jnp.asarray, (ids, labels, padding, keep, rng.integers(100, 190))))


def _with_derivatives(f, others, is_forward):
    """A function of the floats, which gives the results and their derivatives."""

    def results(*floats):
        return jax.tree.leaves(f(*floats, *others))

    def directions(arrays):
        return [jnp.cos(jnp.arange(x.size)).reshape(x.shape) for x in arrays]

    def both(floats):
        if is_forward:
            return jax.jvp(results, floats, directions(floats))
        outputs, pull_back = jax.vjp(results, *floats)
        return outputs, pull_back(directions(outputs))

    # The maximum of YNNPACK, which XLA would call, drops NaN.
    exactly = {"xla_allow_excess_precision": False, "xla_cpu_experimental_ynn_fusion_type": ""}
    compiled = jax.jit(both, compiler_options=QUICKLY | exactly)
    return lambda floats: jax.tree.map(np.asarray, compiled(floats))


def _differences(found, expected, tolerance):
    """For each array, where the plain function gives a number and the other does not agree."""
    has_nan = any(np.isnan(x).any() for x in expected[0])
    pairs = [*zip(found[0], expected[0], strict=True), *(() if has_nan else zip(found[1], expected[1], strict=True))]
    scales = (np.abs(other[np.abs(other) < 1e3]).max(initial=1) for _, other in pairs)
    return [
        (own, other, np.isfinite(other) & ~np.isclose(own, other, 2 * tolerance, tolerance * scale))
        for (own, other), scale in zip(pairs, scales)
    ]


def check(seed, backend=None):
    """What became of the function. Raises if the results differ wherever `f` gives a number that rounding leaves."""
    text, names = generate(seed), {"jax": jax, "jnp": jnp}
    exec(text, names)
    floats, others = _arguments(seed, *(names[own] for own in "HNMD"))
    is_absent = backend in ("gpu", "tpu") and backend != jax.default_backend()
    options = {"backend": backend, "interpret": is_absent, "precision": "highest"} if backend else None
    fused = intent.fuse(names["f"], options=options)
    is_forward = "repeated(" in text or "clipped(" in text or (seed % 5 == 0 and "reversed_gradient(" not in text)
    plain, tolerance = _with_derivatives(names["f"], others, is_forward), 1e-2 if "float16" in text else 1e-3
    expected = plain(floats)
    differences = _differences(_with_derivatives(fused, others, is_forward)(floats), expected, tolerance)
    if not any(is_wrong.any() for *_, is_wrong in differences):
        return (
            "agree, fused" if "intent_kernel" in str(jax.make_jaxpr(fused)(*floats, *others)) else "agree, left to XLA"
        )
    rng = np.random.default_rng(seed)
    for _ in range(8):
        nudged = plain([np.float32(x * (1 + 3e-7 * rng.standard_normal(x.shape))) for x in floats])
        for (*_, is_wrong), (*_, moves) in zip(differences, _differences(nudged, expected, tolerance / 4)):
            is_wrong &= ~moves
    with jax.disable_jit():  # XLA may multiply in another order, and so escape an overflow of the written one
        as_written = _differences(plain(floats), expected, tolerance)
    for (own, _, is_wrong), (written, *_) in zip(differences, as_written):
        is_wrong &= ~(np.isnan(own) & np.isnan(written))
    for position, (own, other, is_wrong) in enumerate(differences):
        what = f"array {position} has {own[is_wrong][:3]}, not {other[is_wrong][:3]}, in {is_wrong.sum()} places"
        assert not is_wrong.any(), f"{what}, of seed {seed}:\n{text}"
    return UNDECIDED


@with_room_for_frames
def run(seeds, backends=(None,)):
    counts = Counter()
    collect_seldom()
    for seed, backend in itertools.product(seeds, backends):
        try:
            with limited(f"seed {seed}"), np.errstate(all="ignore"):
                counts[check(seed, backend)] += 1
        except Unsupported as error:
            counts["refused"] += 1
            print(f"seed {seed} is refused by {backend or 'the default back end'}: {error.message}", flush=True)
        except Exception as error:
            counts["differ"] += 1
            is_wrong = isinstance(error, AssertionError) and "of seed" in str(error)
            print(error if is_wrong else f"seed {seed}:\n{generate(seed)}{traceback.format_exc(-6)}", flush=True)
    return counts
