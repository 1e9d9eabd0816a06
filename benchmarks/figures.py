# mypy: disable-error-code="name-defined, valid-type"
"""Measurements of Intent alone: latency, memory, scaling, and what each pass gains."""

import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I
from benchmarks.harness import Figure, Rows, Run, Settings, in_child, jitted, normal, scratch_megabytes, warm_times
from examples.attention import attention
from examples.cross_entropy import with_logits
from examples.drawdown import drawdown
from examples.linear_attention import linear_attention, token_by_token
from examples.sinkhorn import sinkhorn_step
from intent import nn


@intent.kernel
def ragged_energy(
    x: I.In[I.f32, ("B", "N", "D")], lengths: I.In[I.i32, ("B",)], sums: I.Out[I.f32, ("B", "D")]
) -> None:
    for b in I.parallel(x.shape[0]):
        sums[b] = I.reduce.sum(I.tanh(x[b, I.domain(0, lengths[b])]) ** 2, axis=0)


def _attend(shape: tuple[int, ...], causal: bool = True, **options: Any) -> Run:
    """`disabled` is a setting for measurements, which `kernel.options` does not offer."""
    kernel = intent.Kernel(attention._function, options)
    return jitted(partial(kernel, scale=shape[-1] ** -0.5, CAUSAL=causal), *normal(*[shape] * 3))


def _gradient(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    return jax.grad(lambda *arrays: jnp.square(function(*arrays)).sum(), range(count))


def _causal(q: Any, k: Any, v: Any, **options: Any) -> Any:
    return attention.options(**options)(q, k, v, 0.125, True)


def _windowed(x: Any) -> Any:
    return nn.attention(x, x, x, mask_fn=nn.masks.window(255))


def _shapes(*shapes: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def _milliseconds(seconds: Mapping[str, float]) -> dict[str, float]:
    return {f"{name}, ms": own * 1e3 for name, own in seconds.items()}


def _time_ratio(settings: Settings, runs: Mapping[str, Run], **goal: Any) -> Figure:
    """The first run's time over the second's."""
    seconds = warm_times(runs, settings)
    first, second = seconds.values()
    return Figure(first / second, "x", details=_milliseconds(seconds), **goal)


def _seconds_of_first_call(N: int, gradients: bool) -> float:
    arrays = jax.block_until_ready(normal(*[(1, 8, N, 64)] * 3))
    start = time.perf_counter()
    jax.block_until_ready((_gradient(_causal, 3) if gradients else _causal)(*arrays))
    return time.perf_counter() - start


def _first_calls(N: int, gradients: bool, processes: int) -> list[float]:
    """In one new process after another, which share a cache that starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        shared = {"INTENT_CACHE": cache}
        return [in_child(_seconds_of_first_call, N, gradients, environment=shared) for _ in range(processes)]


def _first_process(N: int, gradients: bool) -> Figure:
    return Figure(_first_calls(N, gradients, 1)[0], "s", most=3 if gradients else 2)


def _second_process(N: int) -> Figure:
    first, second = _first_calls(N, True, 2)
    return Figure(second / first, "x", most=max(0.3, 0.5 / first), details={"first, s": first, "second, s": second})


def _eager_call(settings: Settings, function: Callable[..., Any]) -> Figure:
    """On arrays so small that the call is all overhead."""
    arrays = normal(*[(1, 1, 4, 8)] * 3)
    return Figure(warm_times({"call": partial(function, *arrays)}, settings)["call"] * 1e6, "us", most=100)


def latency_rows(settings: Settings) -> Rows:
    N = settings.size(2048)
    yield f"first call in a new process N={N}", partial(_first_process, N, False)
    yield f"first call with gradients N={N}", partial(_first_process, N, True)
    yield "the same in a second process, over the first", partial(_second_process, N)
    yield "warm eager call of a kernel", partial(_eager_call, settings, partial(attention, scale=0.125, CAUSAL=True))
    yield (
        "warm eager call of intent.nn",
        partial(_eager_call, settings, partial(nn.dot_product_attention, is_causal=True)),
    )


def _growth(function: Callable[..., Any], shapes: Callable[[int], list[Any]], lengths: list[int]) -> Figure:
    """Scratch at the longest length over scratch at the shortest, which linear growth keeps near the lengths' ratio."""
    sizes = {f"N={N}, MB": scratch_megabytes(function, *shapes(N)) for N in lengths}
    first, *_, last = sizes.values()
    return Figure(last / first if last else 1.0, "x", most=1.2 * lengths[-1] / lengths[0], details=sizes)


def _loss_memory(N: int, D: int, V: int) -> Figure:
    arrays = *_shapes((N, D), (V, D)), jax.ShapeDtypeStruct((N,), jnp.int32)
    own, plain = (scratch_megabytes(_gradient(loss, 2), *arrays) for loss in (nn.linear_cross_entropy, with_logits))
    return Figure(own / plain, "x", most=0.2, details={"Intent, MB": own, "JAX, MB": plain})


def _sinkhorn_memory(N: int) -> Figure:
    return Figure(scratch_megabytes(sinkhorn_step, *_shapes((N, 3), (N, 3), (N,), (N,), ())), "MB", most=300)


def _device_memory(N: int) -> Figure:
    sizes = {}
    for count in (2, 4, 8):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:count]), ("seq",))
        spread = jax.NamedSharding(mesh, jax.P(None, None, "seq"))
        step = jax.jit(_gradient(partial(_causal, mesh=mesh, shard={"Q": "seq", "K": "seq"}), 3))
        memory: Any = step.lower(*[jax.ShapeDtypeStruct((1, 8, N, 64), jnp.float32, sharding=spread)] * 3).compile()
        memory = memory.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        sizes[f"{count} devices, MB"] = held / 1e6
    two, _, eight = sizes.values()
    return Figure(two / eight, "x", least=3.5, details=sizes)


def memory_rows(settings: Settings) -> Rows:
    def heads(N: int) -> list[Any]:
        return _shapes(*[(1, 8, N, 64)] * 3)

    size = settings.size
    short = [size(4096), size(40960)]
    yield "growth of attention's scratch", partial(_growth, _causal, heads, [size(2048), size(20480), size(65536)])
    yield (
        "growth of a window's scratch",
        partial(_growth, _windowed, lambda N: heads(N)[:1], [size(10**5), size(10**6)]),
    )
    yield "growth of the additive backward pass", partial(_growth, _gradient(_causal, 3), heads, short)
    yield (
        "growth of the general backward pass",
        partial(_growth, _gradient(drawdown, 1), lambda N: _shapes((64, N)), short),
    )
    yield "cross-entropy's scratch over plain JAX's", partial(_loss_memory, size(4096), size(768), size(50257))
    yield f"scratch of a Sinkhorn step N={size(50000)}", partial(_sinkhorn_memory, size(50000))
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    yield (
        "ring attention with gradients, 2 devices over 8",
        partial(in_child, _device_memory, size(65536), environment=devices),
    )


def _seconds_of_attention(settings: Settings, shape: tuple[int, ...]) -> float:
    return warm_times({"run": _attend(shape)}, settings)["run"]


def _cores(settings: Settings, shape: tuple[int, ...]) -> Figure:
    turns = [in_child(_seconds_of_attention, settings, shape, cores=n) for n in (1, 2) * (1 if settings.quick else 3)]
    one, two = min(turns[::2]), min(turns[1::2])
    return Figure(one / two, "x", least=1.8, details=_milliseconds({"one core": one, "two cores": two}))


def scaling_rows(settings: Settings) -> Rows:
    size = settings.size

    def row(runs: Callable[[], Mapping[str, Run]], **goal: Any) -> Callable[[], Figure]:
        return lambda: _time_ratio(settings, runs(), **goal)

    def windows() -> dict[str, Run]:
        return {f"N={N}": jitted(_windowed, *normal((1, 1, N, 64))) for N in (size(10**6), size(10**5))}

    def scan(function: Callable[..., Any], N: int) -> Run:
        return jitted(function, *normal(*[(8, N, 64)] * 3, (8, 64, 64)))

    def ragged() -> dict[str, Run]:
        (x,), N = normal((32, size(8192), 64)), size(8192)
        lengths = {"a total of 1/8": [N, N] + [N // 15] * 30, "all full": [N] * 32}
        return {name: jitted(ragged_energy, x, jnp.array(own)) for name, own in lengths.items()}

    def caches() -> dict[str, Run]:
        arrays, K = normal((1, 32, 1, 128), *[(1, 8, size(16384), 128)] * 2), size(16384)
        return {f"{live} keys": jitted(nn.decode_attention, *arrays, jnp.array([live])) for live in (K // 8, K)}

    for D in (64, 128):
        shape = (1, 8, size(2048), D)
        runs = partial(lambda shape: {"causal": _attend(shape), "dense": _attend(shape, False)}, shape)
        yield f"causal time over dense D={D}", row(runs, most=0.6)
    long = size(16384)
    yield "one core over two, causal H=8", partial(_cores, settings, (1, 8, size(2048), 64))
    yield "one core over two, causal H=1", partial(_cores, settings, (1, 1, size(8192), 64))
    yield "a window's time at ten times the length", row(windows, most=12)
    yield (
        "linear attention at four times the length",
        row(lambda: {f"N={N}": scan(linear_attention, N) for N in (4 * long, long)}, most=5),
    )
    yield (
        "a scan over tokens, over linear attention",
        row(lambda: {"lax.scan": scan(token_by_token, long), "Intent": scan(linear_attention, long)}, least=3),
    )
    yield "a ragged batch over a full one", row(ragged, most=0.2)
    yield "a cache that is 1/8 full over a full one", row(caches, most=0.2)


def pass_rows(settings: Settings) -> Rows:
    """Only what stands well clear of a shared machine's noise."""
    shape = (1, 8, settings.size(2048), 64)

    def gain() -> Figure:
        return _time_ratio(settings, {"off": _attend(shape, disabled=frozenset({"project"})), "on": _attend(shape)})

    yield "causal D=64, gain from range projection", gain
