"""The examples, layers and operators as calls of any size, for trying them on a device or on its compiler."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from intent import nn, ops
from intent.fusing.fused import fuse
from intent.runtime.primitives import kernel_p
from lowering.ir.nodes import Program
from lowering.jax_internals import jaxprs_in_params

EXAMPLES = Path(__file__).parents[2] / "examples"
"""In a checkout. A wheel has only the layers."""
SPOILED = ", with a NaN"
Settings = Mapping[str, Any]
Size = tuple[int, int, int, str]
"""Tokens, width, heads and dtype."""


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: Any = jnp.float32
    values: Callable[[np.random.Generator], Any] | None = None
    """Normally distributed, unless given."""


@dataclass(frozen=True)
class Workload:
    name: str
    call: Callable[..., Any]
    """`(options, *arrays)`. Gradients are those of its first result."""
    inputs: Sequence[Input]
    has_nan: bool = False
    """Whether NaN is a right result. It is then given as -1, so that it must stand in just the right places."""

    def shapes(self, sharding: Any = None) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in self.inputs]

    def arrays(self) -> list[np.ndarray[Any, Any]]:
        random = np.random.default_rng(0)
        drawn = (x.values(random) if x.values else random.normal(size=x.shape) for x in self.inputs)
        return [np.broadcast_to(values, x.shape).astype(jnp.dtype(x.dtype)) for values, x in zip(drawn, self.inputs)]

    def function(self, options: Settings, gradients: bool = False) -> Callable[..., list[Any]]:
        """Gives the first result, and then its gradient by each float input. `weights` can give the cotangent."""
        floats = [k for k, x in enumerate(self.inputs) if jnp.issubdtype(x.dtype, jnp.floating)]

        def run(*arrays: Any, weights: Any = None) -> list[Any]:
            def first(*moving: Any) -> Any:
                given = dict(zip(floats, moving))
                return jax.tree.leaves(self.call(options, *(given.get(k, x) for k, x in enumerate(arrays))))[0]

            if not gradients:
                return [first(*(arrays[k] for k in floats))]
            value, pull_back = jax.vjp(first, *(arrays[k] for k in floats))
            return [value, *pull_back(cotangent(value) if weights is None else weights.astype(value.dtype))]

        return (lambda *arrays: [jnp.nan_to_num(x, nan=-1) for x in run(*arrays)]) if self.has_nan else run

    def plans(self, options: Settings, gradients: bool = False, platform: str | None = None) -> list[Program]:
        """Of the kernels that the function calls."""
        traced = equations(jax.make_jaxpr(self.function(options, gradients))(*self.shapes()).jaxpr)
        return [own.params["call"].plan_for(platform) for own in traced if own.primitive is kernel_p]


def cotangent(value: Any) -> Any:
    return jnp.cos(jnp.arange(value.size, dtype=jnp.float32)).reshape(value.shape).astype(value.dtype)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those inside others too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def difference(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest error, as a share of its array's largest value. NaN if there is one."""
    pairs = [(np.asarray(x, np.float64), np.asarray(y, np.float64)) for x, y in zip(found, expected, strict=True)]
    return float(np.max([np.abs(x - y).max() / max(np.abs(y).max(), 1e-30) for x, y in pairs]))


@functools.cache
def example(file: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"intent_example_{file}", EXAMPLES / f"{file}.py")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _examples(tokens: int, width: int, heads: int, dtype: Any) -> list[Workload]:
    def of(file: str, kernel: str, inputs: Sequence[Input], *rest: Any) -> Workload:
        def call(options: Settings, *arrays: Any) -> Any:
            return getattr(example(file), kernel).options(**options)(*arrays, *rest)

        return Workload(f"examples/{file}", call, inputs)

    words = 2 * tokens + 1
    labels = Input((tokens,), jnp.int32, lambda random: random.integers(0, words, tokens))
    scanned = [Input((heads, tokens, width))] * 3 + [Input((heads, width, width))]
    return [
        of("attention", "attention", [Input((1, heads, tokens, width), dtype)] * 3, width**-0.5, True),
        of("cross_entropy", "cross_entropy", [Input((tokens, width)), Input((words, width)), labels]),
        of("drawdown", "drawdown", [Input((heads, tokens))]),
        of("kernel_density", "density", [Input((tokens, 2)), Input((tokens, 2))], 0.5),
        of("linear_attention", "linear_attention", scanned),
    ]


def _layers(tokens: int, width: int, heads: int, dtype: Any) -> list[Workload]:
    def layer(name: str, function: Callable[..., Any], inputs: Sequence[Input], **keywords: Any) -> Workload:
        return Workload(f"nn/{name}", lambda options, *arrays: function(*arrays, options=options, **keywords), inputs)

    def packed(q: Any, k: Any, v: Any, ids: Any, options: Settings) -> Any:
        return nn.dot_product_attention(q, k, v, is_causal=True, segment_ids=ids, options=options)

    def biased(q: Any, k: Any, v: Any, table: Any, options: Settings) -> Any:
        return nn.attention(q, k, v, score_fn=nn.scores.relative_bias(table), options=options)

    def integers(shape: tuple[int, ...], values: Any) -> Input:
        return Input(shape, jnp.int32, lambda _: values)

    by_token, by_head = Input((1, tokens, heads, width), dtype), Input((1, heads, tokens, width), dtype)
    grouped = [by_token, *[Input((1, tokens, max(heads // 2, 1), width), dtype)] * 2]
    query, lengths = Input((2, heads, 1, width), dtype), integers((2,), [tokens, tokens // 3])
    slots, words = -(-tokens // 16), 2 * tokens + 1
    pages = [
        *[Input((2 * slots, heads, 16, width), dtype)] * 2,
        integers((2, slots), np.arange(2 * slots)[::-1].reshape(2, -1)),
    ]
    labels = integers((tokens,), np.where(np.arange(tokens) % 7, np.arange(tokens) // 2, -100))
    decay = Input((1, heads, tokens), values=lambda random: -random.uniform(0, 0.2, (1, heads, tokens)))
    points = [Input((tokens, 3)), Input((tokens, 3))]
    return [
        layer("causal", nn.dot_product_attention, [by_token] * 3, is_causal=True),
        layer("window, grouped", nn.dot_product_attention, grouped, local_window_size=(tokens // 4, 0)),
        layer("documents", packed, [*[by_token] * 3, integers((1, tokens), np.arange(tokens) * 5 // tokens)]),
        layer("relative bias", biased, [*[by_head] * 3, Input((heads, 9))]),
        layer("decoding", nn.decode_attention, [query, *[Input((2, heads, tokens, width), dtype)] * 2, lengths]),
        layer("pages", nn.paged_attention, [query, *pages, lengths]),
        layer(
            "cross-entropy",
            nn.linear_cross_entropy,
            [Input((tokens, width), dtype), Input((words, width), dtype), labels],
        ),
        layer("gated scan", nn.gated_linear_attention, [*[by_head] * 3, decay]),
        layer("pairwise", nn.pairwise_logsumexp, [*points, Input((tokens,))]),
        layer("neighbours", nn.nearest_neighbors, points, k=2),
    ]


def workloads(tokens: int, width: int, heads: int, dtype: Any = jnp.float32) -> dict[str, Workload]:
    """`dtype` is for the inputs of kernels that take any."""
    found = _examples(tokens, width, heads, dtype) if (EXAMPLES / "attention.py").exists() else []
    return {workload.name: workload for workload in found + _layers(tokens, width, heads, dtype)}


def _causal(q: Any, k: Any, v: Any) -> Any:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def _spoiled(workload: Workload) -> Workload:
    """One of attention's values is NaN. The rows that cannot see it must not show it, and so need a second attempt."""
    q, k, v, *others = workload.inputs

    def values(random: np.random.Generator) -> Any:
        drawn = random.normal(size=v.shape)
        drawn[tuple(length // 2 for length in v.shape)] = np.nan
        return drawn

    return Workload(
        workload.name + SPOILED, workload.call, [q, k, dataclasses.replace(v, values=values), *others], True
    )


def _further(tokens: int, width: int, heads: int, dtype: Any) -> list[Workload]:
    """What the examples and the layers leave out: other types, `ops` and `fuse`."""

    def delta_rule(options: Settings, q: Any, k: Any, *others: Any) -> Any:
        return nn.gated_delta_rule(q, k * width**-0.5, *others, options=options)

    def gate(low: float, high: float) -> Input:
        return Input((1, heads, tokens), values=lambda random: random.uniform(low, high, (1, heads, tokens)))

    by_token, by_head = Input((1, tokens, heads, width), dtype), Input((1, heads, tokens, width), dtype)
    rows, vector = Input((tokens, heads * width), dtype), Input((heads * width,), dtype)
    return [
        dataclasses.replace(workloads(tokens, width, heads)["nn/causal"], name="nn/causal, f32"),
        Workload("nn/delta rule", delta_rule, [*[by_head] * 3, gate(-0.2, 0), gate(0, 1)]),
        Workload("ops/layer_norm", lambda options, *x: ops.layer_norm(*x, options=options), [rows, vector, vector]),
        Workload(
            "ops/matmul", lambda options, *x: ops.matmul(*x, options=options), [rows, Input(vector.shape * 2, dtype)]
        ),
        Workload("fuse/causal", lambda options, *x: fuse(_causal, options=options)(*x), [by_token] * 3),
    ]


def everything(tokens: int, width: int, heads: int, dtype: Any = jnp.float32) -> dict[str, Workload]:
    usual = workloads(tokens, width, heads, dtype)
    spoiled = [_spoiled(usual[name]) for name in ("nn/causal", "nn/documents")]
    return usual | {workload.name: workload for workload in (*_further(tokens, width, heads, dtype), *spoiled)}
