"""XLA's plans for a GPU or a TPU: what they launch and hold, and their results on a CPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz.slow import room_for

import intent
import intent.language as I
from intent import nn, ops
from intent.doctor.workloads import Input, Workload, difference, equations, workloads
from lowering.analysis.placement import place
from lowering.backends import dispatch
from lowering.backends.accelerator import mapped
from lowering.backends.accelerator.stages import launches
from lowering.backends.xla.backend import estimates, operations
from lowering.backends.xla.target import ELEMENTS_ON_XLA
from lowering.ir.nodes import constant
from lowering.ops import Contract, If, Load, Loop, Reduce, Store, control

F = I.f32
A100 = {"backend": "xla", "target": "a100"}
FULL_SIZE = workloads(8192, 128, 16, jnp.bfloat16)


def delta_rule(heads, tokens, width):
    def call(options, *arrays):
        return nn.gated_delta_rule(*arrays, options=options)

    rows = Input((1, heads, tokens, width), values=lambda random: random.normal(size=(heads, tokens, width)) / width)
    gates = Input((1, heads, tokens), values=lambda random: -random.uniform(0, 0.2, (heads, tokens)))
    beta = Input((1, heads, tokens), values=lambda random: random.uniform(0, 1, (heads, tokens)))
    return Workload("delta rule", call, [rows, rows, rows, gates, beta])


def of_kernel(kernel, *inputs):
    return Workload(kernel.__name__, lambda options, *arrays: kernel.options(**options)(*arrays), inputs)


def traced(plan):
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype.numpy) for x in plan.inputs]
    return jax.make_jaxpr(dispatch.executable(plan, "cuda"))(*shapes).jaxpr


def usual(block, times=1, unknown=math.nan):
    """Each node that runs where all tests pass, and how often. A loop of runtime length takes `unknown` steps."""
    for step in block.steps:
        yield step.node, times
        steps = constant(control.length(step.node)) if isinstance(step.node.op, Loop) else None
        steps = 1 if isinstance(step.node.op, If) else unknown if steps is None else steps
        for inner in step.blocks[:1] if isinstance(step.node.op, If) else step.blocks:
            yield from usual(inner, times * steps, unknown)


def runs(workload, kind, gradients=False, unknown=math.nan):
    blocks = (place(operations(plan)) for plan in workload.plans(A100, gradients))
    return sum(times for block in blocks for node, times in usual(block, 1, unknown) if isinstance(node.op, kind))


def primitives(workload, gradients=False):
    return {own.primitive.name for plan in workload.plans(A100, gradients) for own in equations(traced(plan))}


def largest_value(jaxpr):
    return max(x.aval.size for equation in equations(jaxpr) for x in equation.outvars)


def assert_agrees(workload, options, gradients=True):
    found, expected = (
        jax.jit(workload.function(own, gradients))(*workload.arrays()) for own in (options, {"backend": "reference"})
    )
    assert difference(found, expected) < 2e-4


@pytest.mark.parametrize("name", ["nn/causal", "examples/attention"])
def test_attention_runs_all_heads_at_once_and_skips_masked_blocks(name):
    blocks = 4 + 3 + 2 + 1
    assert runs(FULL_SIZE[name], Contract, gradients=True) == (2 + 5) * blocks
    assert primitives(FULL_SIZE[name], gradients=True).isdisjoint({"gather", "scatter", "scatter-add"})


def test_no_value_outgrows_the_room_however_many_heads_there_are():
    plans = workloads(8192, 64, 64, jnp.bfloat16)["nn/causal"].plans(A100, gradients=True)
    assert [largest_value(traced(plan)) for plan in plans] == [ELEMENTS_ON_XLA] * 2


def test_what_fits_is_not_tiled():
    x, vector = Input((100_003, 1000), jnp.bfloat16), Input((1000,), jnp.bfloat16)
    norm = Workload("norm", lambda options, *arrays: ops.layer_norm(*arrays, options=options), [x, vector, vector])
    assert runs(norm, Reduce) == 2
    assert "while" not in primitives(norm, gradients=True)
    lowered = jax.jit(norm.function(A100)).trace(*norm.shapes()).lower(lowering_platforms=("cuda",))
    assert "stablehlo.select" not in lowered.as_text(), "XLA would not make one kernel of it"
    matrices = [Input((16385, 4096), jnp.bfloat16), Input((4096, 14337), jnp.bfloat16)]
    product = Workload("product", lambda options, *arrays: ops.matmul(*arrays, options=options), matrices)
    assert runs(product, Contract) == 1
    assert runs(workloads(4096, 128, 2)["nn/causal"], Contract) == 2


def test_the_delta_rule_runs_only_its_states_in_order():
    chunks = 8192 // 32
    assert chunks <= runs(delta_rule(16, 8192, 128), Contract) < 4 * chunks


def test_the_cost_model_counts_batches():
    def seconds(heads):
        return sum(own.seconds for own in estimates(*workloads(128, 16, heads)["nn/causal"].plans(A100), "a100"))

    assert seconds(1) < seconds(16) < 2 * seconds(1)


def test_a_second_attempt_copies_no_input_for_each_tile():
    (plan,) = FULL_SIZE["nn/causal"].plans({"backend": "gpu", "target": "h100"})
    (retry,) = (launch for launch in launches(plan) if launch.stage.is_cold)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype.numpy) for x in retry.needed]
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(lambda *arrays: mapped.call(retry, dict(zip(retry.needed, arrays))))(*shapes).jaxpr
    assert largest_value(jaxpr) <= 16 * 8192 * 128


@pytest.mark.parametrize("name", FULL_SIZE)
@pytest.mark.parametrize(("target", "room"), [("a100", ELEMENTS_ON_XLA), ("v5e", 1 << 12)])
@pytest.mark.slow
def test_a_workload_agrees_with_the_reference(name, target, room):
    with room_for(room):
        assert_agrees(workloads(75, 16, 6)[name], {"backend": "xla", "target": target, "tile": 32, "chunk": 32})


def test_the_delta_rule_agrees_with_the_reference():
    assert_agrees(delta_rule(2, 70, 16), A100, gradients=False)


@pytest.mark.parametrize("room", [ELEMENTS_ON_XLA, 1 << 12])
def test_a_masked_value_that_is_not_finite_takes_the_careful_path(room):
    workload = workloads(70, 16, 3)["nn/causal"]
    q, k, v = workload.arrays()
    clean = jax.jit(workload.function({"backend": "reference"}))(q, k, v)[0]
    v[0, 50, 1] = np.nan
    with room_for(room):
        (found,) = jax.jit(workload.function(A100 | {"tile": 32, "chunk": 32}))(q, k, v)
    np.testing.assert_allclose(found, clean.at[0, 50:, 1].set(np.nan), atol=1e-5)


@intent.kernel
def collatz(x: I.In[I.i32, ("N",)], y: I.Out[I.i32, ("N",)]):
    for i in I.parallel(x.shape[0]):
        n, steps = x[i], I.cast(0, I.i32)
        if n > 0:  # from any other number, the loop never ends
            while n != 1:
                n, steps = I.select(n % 2 == 0, n // 2, 3 * n + 1), steps + 1
        y[i] = steps


@intent.kernel
def softmax_of_rows(x: I.In[F, ("N",)], starts: I.In[I.i32, ("R",)], y: I.Out[F, ("N",)]):
    for row in I.parallel(starts.shape[0] - 1):
        own = I.domain(starts[row], starts[row + 1])
        weights = I.exp(x[own] - x[own].max())
        y[own] = weights / weights.sum()


@intent.kernel
def powers(x: I.In[F, ("N",)], counts: I.In[I.i32, ("N",)], y: I.Out[F, ("N",)]):
    for i in I.parallel(x.shape[0]):
        power = x[i]
        for _ in I.domain(0, I.minimum(counts[i], 6)):
            power = I.tanh(power * x[i])
        y[i] = power


@intent.kernel
def routed(x: I.In[F, ("N", "D")], w: I.In[F, ("E", "D", "D")], experts: I.In[I.i32, ("N",)], y: I.Out[F, ("N", "D")]):
    for i in I.parallel(x.shape[0]):
        y[i] = I.tanh(x[i] @ w[experts[i]]) @ w[0]


@intent.kernel
def variance(x: I.In[F, ("N",)], y: I.Out[F, ()]):
    def merged(a, b):
        count, gap = a[0] + b[0], b[1] - a[1]
        share = b[0] / I.maximum(count, 1.0)
        return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share

    ones = I.full(x.shape, 1.0, F)
    count, _, squares = I.reduce((ones, x[:], ones * 0), 0, (0.0, 0.0, 0.0), merged)
    y[...] = squares / count


def integers(n, low, high):
    return Input((n,), jnp.int32, lambda random: random.integers(low, high, n))


def scalar_programs(n):
    starts = Input((n // 8,), jnp.int32, lambda random: np.sort(random.integers(0, n, n // 8)))
    return [
        of_kernel(collatz, integers(n, -3, 30)),
        of_kernel(softmax_of_rows, Input((n,)), starts),
        of_kernel(powers, Input((n,)), integers(n, -1, 8)),
        of_kernel(routed, Input((n, 4)), Input((3, 4, 4)), integers(n, 0, 3)),
        of_kernel(variance, Input((n,))),
    ]


@pytest.mark.parametrize("workload", scalar_programs(100_000), ids=lambda own: own.name)
def test_scalar_iterations_run_side_by_side(workload):
    assert 1 <= runs(workload, Store, unknown=1) < 10
    assert runs(workload, Load, unknown=1) < 30


@pytest.mark.parametrize("workload", scalar_programs(131), ids=lambda own: own.name)
@pytest.mark.parametrize("room", [ELEMENTS_ON_XLA, 200])
def test_iterations_that_diverge_agree_with_the_reference(workload, room):
    with room_for(room):
        assert_agrees(workload, A100, gradients=workload.name != "collatz")


def test_a_loop_whose_steps_overwrite_each_other_keeps_its_order():
    @intent.kernel
    def last_seen(keys: I.In[I.i32, ("N",)], y: I.Out[I.i32, (4,)]):
        for i in I.domain(0, keys.shape[0]):
            y[keys[i]] = I.cast(i, I.i32)

    workload = of_kernel(last_seen, integers(50, 0, 4))
    assert runs(workload, Store) == 50
    assert_agrees(workload, A100, gradients=False)


def test_a_product_that_is_used_twice_has_the_same_bits_both_times():
    @intent.kernel
    def gaps(x: I.In[F, ("N", "D")], scale: I.In[F, ("N", "D")], y: I.Out[F, ("N",)]):
        scores = x * scale
        y[:] = (scores - scores.max(1)[:, None]).max(1)

    assert not np.any(gaps.options(**A100)(*np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)))
