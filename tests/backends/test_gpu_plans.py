"""Programs that must become sensible kernels on every GPU, and the digits that their products keep."""

import math
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.irregular import CASES
from fusing.spellings import causal

import intent
import intent.language as I
from intent import nn
from intent import ops as operators
from intent.doctor.workloads import Input, Workload, difference, equations, workloads
from intent.runtime.primitives import kernel_p
from lowering import ops
from lowering.backends.accelerator.stages import launches
from lowering.backends.gpu import backend as gpu
from lowering.backends.gpu.target import BLOCKS_IN_LONG_SCANS, blocking_of
from lowering.options import Options
from lowering.text.parser import parse
from lowering.text.printer import show

F = I.f32
TARGETS = ["a100", "rtx4090", "h100", "b200"]


def shape(*lengths, dtype=np.float32):
    return jax.ShapeDtypeStruct(lengths, dtype)


def rounded_to(plan):
    return {note.split()[-1] for note in plan.notes if "rounds its operands" in note}


FROM_F32 = {
    "scaled": lambda x, w: (x * 3 + 1) @ w,
    "on the right": lambda x, w: w @ I.tanh(x),
    "softmax": lambda x, w: I.exp(x - x.max(1, keepdims=True)) @ w,
    "normalised": lambda x, w: (x * I.rsqrt((x * x).sum(1, keepdims=True))) @ w,
    "beside a narrow term": lambda x, w: (x + w) @ w,
    "running sums": lambda x, w: I.cumsum(x, 1) @ w,
    "an outer product": lambda x, w: (x[:, :1] * x[:1, :]) @ w,
    "beside scaled and masked weights": lambda x, w: I.select(x > 0, I.exp(x * 2), 0.0) @ (w * x[:, :1]),
}


@pytest.mark.parametrize("name", FROM_F32)
def test_what_comes_from_f32_arguments_is_not_rounded_to_bf16(name):
    @intent.kernel
    def product(x: I.In[F, ("N", "N")], w: I.In[I.bf16, ("N", "N")], y: I.Out[F, ("N", "N")]):
        y[...] = FROM_F32[name](x[...], w[...])

    for length in 256, 2048:
        on_h100 = product.options(target="h100", backend="gpu")
        plan = on_h100.lower(shape(length, length), shape(length, length, dtype=jnp.bfloat16))
        assert rounded_to(plan) == {"tf32"} and "bf16(" not in str(plan)


@pytest.mark.parametrize("name", ["nn/causal", "nn/relative bias", "nn/cross-entropy"])
@pytest.mark.slow
def test_bf16_workloads_keep_bf16_products(name):
    plans = workloads(2048, 128, 8, jnp.bfloat16)[name].plans({"target": "h100", "backend": "gpu"}, gradients=True)
    assert set().union(*map(rounded_to, plans)) == {"bf16"}


def programs(launch):
    return math.prod(launch.stage.grid)


def has_products(launch):
    return not launch.stage.is_cold and any(isinstance(node.op, ops.Contract) for node in launch.nodes)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_irregular_programs_are_kernels_that_fill_the_device(name, target):
    (plan,) = CASES[name](is_large=True).plans({"target": target})
    assert plan.settings["backend"] == "gpu", plan.notes[0]
    found = launches(plan)
    assert max(map(programs, found)) >= 64 and all(programs(own) >= 64 for own in found if has_products(own))
    assert not any("does not use the matrix unit" in note for note in plan.notes)
    emitters = plan.settings.get("emitters", "").split()
    assert not any(has_products(launch) for launch, emitter in zip(found, emitters) if emitter == "xla")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_gradients_of_irregular_programs_are_kernels(name):
    for plan in CASES[name](is_large=True).plans({"target": "h100"}, gradients=True):
        assert plan.settings["backend"] == "gpu", plan.notes[0]


def springs(x):
    return jnp.sqrt(1 + ((x[:, None] - x[None]) ** 2).sum(2)).sum(1)


def overlaps(x):
    return jnp.exp(-((x[:, None, :, None] - x[None, :, None]) ** 2).sum(4)).sum(0)


def inversions(x):
    return jnp.log1p(jnp.exp(x[:, :, None] - x[:, None])).sum((1, 2))


def among_themselves(x):
    return jax.nn.logsumexp(x @ x.T, 1)


def in_two_passes(x):
    scores = x @ x.T
    return jnp.tanh(jax.nn.logsumexp(scores, 1, keepdims=True) - scores).sum(1)


def over_many_words(x, words):
    return jax.nn.logsumexp(x @ words.T, 1)


AWKWARD = {
    springs: ([(3000, 3)], [(300, 3)]),
    overlaps: ([(192, 14, 3)], [(70, 5, 3)]),
    inversions: ([(32, 512)], [(3, 700)]),
    among_themselves: ([(4096, 64)], [(300, 64)]),
    in_two_passes: (None, [(300, 64)]),
    over_many_words: ([(256, 64), (40_000, 64)], None),
}
"""Long rows of pairs, short axes beside them, few results, a sum along both axes, and few rows. Large, then small."""


def with_gradients(f, arrays, **options):
    f = intent.fuse(f, prefer="memory", options={"target": "h100", "interpret": True, **options}) if options else f
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(f(*args)).sum(), range(len(arrays))))


@pytest.mark.parametrize("f", [f for f, (large, _) in AWKWARD.items() if large])
@pytest.mark.slow
def test_awkward_pairs_are_kernels_that_fill_the_device_and_hardly_spill(f):
    arrays = [shape(*own) for own in AWKWARD[f][0]]
    traced = equations(with_gradients(f, arrays, precision="default").trace(*arrays).jaxpr.jaxpr)
    plans = [own.params["call"].plan() for own in traced if own.primitive is kernel_p]
    assert [plan.settings["backend"] for plan in plans] == ["gpu", "gpu"]
    for plan in plans:
        busiest = max(gpu.kernels_of(plan), key=lambda own: own.cost.work_seconds)
        assert programs(busiest.launch) >= 64 and busiest.cost.seconds < 1.5 * busiest.unspilled.seconds


@pytest.mark.parametrize("f", [f for f, (_, small) in AWKWARD.items() if small])
@pytest.mark.slow
def test_awkward_pairs_agree_with_plain_jax(f):
    arrays = [np.random.default_rng(0).standard_normal(own, np.float32) / 4 for own in AWKWARD[f][1]]

    def mean(*args):
        return f(*args) / args[0].size

    found, expected = (with_gradients(mean, arrays, **own)(*arrays) for own in ({"precision": "highest"}, {}))
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-3 * np.abs(y).max())


@pytest.mark.parametrize("backend", ["gpu", None])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_irregular_programs_agree_with_the_reference(name, backend):
    """With no back end named, the stages that only scatter run on XLA."""
    workload = CASES[name](is_large=False)
    arrays, options = workload.arrays(), {"backend": backend, "target": "h100", "interpret": True}
    expected = workload.function({"backend": "reference"}, gradients=True)(*arrays)
    for found, right in zip(jax.jit(workload.function(options, gradients=True))(*arrays), expected, strict=True):
        assert difference([found], [right]) < max(1e-2, float(jnp.finfo(found.dtype).eps))  # one step of an 8-bit float


def test_ragged_groups_that_reach_past_their_table_of_rows():
    @intent.kernel
    def sums(x: I.In[F, (300,)], rows: I.In[I.i32, (40,)], ends: I.In[I.i32, (3,)], y: I.Out[F, (4,)]):
        for group in I.domain(0, 2):
            members = I.domain(ends[group], ends[group + 1])
            i = I.indices(members)
            I.scatter_reduce(y, (I.gather(rows, (i,), i < 40),), x[members], "add")

    arrays = np.ones(300, np.float32), np.ones(40, np.int32), np.array([0, 100, 300], np.int32)
    assert sums.options(target="h100", interpret=True)(*arrays).tolist() == [260, 40, 0, 0]


@pytest.mark.parametrize("name", ["examples/drawdown", "nn/relative bias", "nn/pages", "nn/neighbours"])
@pytest.mark.slow
def test_gradients_that_scatter_agree_with_the_reference(name):
    workload = workloads(144, 32, 2)[name]
    arrays, options = workload.arrays(), {"target": "h100", "interpret": True, "precision": "highest"}
    assert {plan.settings["backend"] for plan in workload.plans(options, gradients=True)} == {"gpu"}
    expected = workload.function({"backend": "reference"}, gradients=True)(*arrays)
    assert difference(jax.jit(workload.function(options, gradients=True))(*arrays), expected) < 1e-4


def stored(plan):
    return sum(buffer.bytes for buffer in plan.temporaries if buffer.writable)


@pytest.mark.parametrize(
    "page, heads, queries, precision", [(16, 2, 1, None), (12, 4, 3, "highest"), (64, 2, 17, "highest")]
)
@pytest.mark.slow
def test_pages_that_are_shared_unused_or_partly_filled_get_their_gradients(page, heads, queries, precision):
    table = np.int32([[3, 1, 4, 0], [3, 1, 99, -7], [3, 3, 6, 3]])
    tables = [Input(x.shape, jnp.int32, lambda _, x=x: x) for x in (table, np.int32([4, 2, 4]) * page - [0, 5, 1])]
    inputs = [Input((3, heads, queries, 32)), *[Input((8, 2, page, 32))] * 2, *tables]
    workload = Workload("", lambda options, *arrays: nn.paged_attention(*arrays, options=options), inputs)
    arrays, options = workload.arrays(), {"target": "h100", "interpret": True, "precision": precision or "default"}
    assert any("fetches its own terms" in note for note in workload.plans(options, gradients=True)[1].notes)
    expected = workload.function({"backend": "reference"}, gradients=True)(*arrays)
    assert difference(jax.jit(workload.function(options, gradients=True))(*arrays), expected) < 1e-5


@pytest.mark.slow
def test_a_long_table_of_blocks_adds_into_what_a_buffer_holds_and_drops_what_is_out_of_bounds():
    text = """intent plan 2
kernel add(in x: f32[1200, 128], in table: i32[300], in y: f32[5, 4, 128], out z: f32[5, 4, 128] = y):
  for start, chunk in chunks(1200, parallel=true, role="tile"):
    positions: index[chunk, 1] = span(start, chunk)[:, None]
    z[index(table[positions // 4]), positions % 4, span(0, 128)[None, :]] += x[start :+ chunk, :]
"""
    random = np.random.default_rng(0)
    x, y = (random.normal(size=own).astype(np.float32) for own in ((1200, 128), (5, 4, 128)))
    table = random.choice(np.int32([-3, 0, 1, 1, 1, 4, 5]), 300)
    options = Options(backend="gpu", interpret=True, precision="highest", schedule=(("owners:z[300]", "yes"),))
    plan = gpu.plan(parse(text, "add"), options, "h100", None)
    assert "fetches its own terms" in show(plan)
    expected = y + [x.reshape(300, 4, 128)[table == row].sum(0, np.float64) for row in range(5)]
    assert difference(gpu.run(plan, [x, table, y]), [expected]) < 2e-7


@pytest.mark.parametrize("target", ["a100", "b200"])
@pytest.mark.slow
def test_states_pages_and_copies_take_little_memory(target):
    found, options = layers(8192), {"target": target}
    assert stored(*found["examples/linear_attention"].plans(options)) < 130 << 20
    assert stored(found["nn/pages"].plans(options, gradients=True)[1]) < 1 << 20
    assert "f64" not in show(found["layer norm"].plans(options, gradients=True)[1])


@pytest.mark.slow
def test_a_scan_in_lengthened_chunks_agrees_with_the_reference():
    workload = workloads(2000, 128, 8)["examples/linear_attention"]
    arrays, options = workload.arrays(), {"target": "rtx4090", "interpret": True}
    options["schedule"] = {"blocks": str(blocking_of(BLOCKS_IN_LONG_SCANS[0], has_long_scans=True))}
    assert ("lengthen", "yes") in {(own.kind, own.choice) for plan in workload.plans(options) for own in plan.schedule}
    q, k, v, state = (x[:1].astype(np.float64) for x in arrays)
    (found,) = jax.jit(workload.function(options))(*arrays)
    assert difference([found[:1]], [q @ state + np.tril(q @ k.swapaxes(1, 2)) @ v]) < 2e-3


def test_groups_that_overlap_all_add_their_rows():
    """Nothing promises that offsets rise."""
    workload = CASES["experts_that_add"](is_large=False)
    arrays = [*workload.arrays()[:3], np.int32([0, 140, 20, 150, 149])]
    found = workload.function({"backend": "gpu", "interpret": True})(*arrays)
    assert difference(found, workload.function({"backend": "reference"})(*arrays)) < 1e-5


def test_a_maximum_that_ignores_nan_is_one_reduction():
    @intent.kernel
    def greatest(x: I.In[F, (2, 3)], y: I.Out[F, (2,)]):
        y[...] = I.reduce(x[...], 1, -I.inf, I.maximum_num)

    x = np.float32([[np.nan, -2, -5], [np.nan] * 3])
    np.testing.assert_array_equal(greatest(x), [-2, -np.inf])
    assert "range(" not in str(greatest.options(target="h100").lower(x))


def layers(tokens):
    def layer(function, *inputs, **keywords):
        return Workload("", lambda options, *arrays: function(*arrays, options=options, **keywords), inputs)

    def fused(*arrays, options):
        return intent.fuse(causal, options=options)(*arrays)

    heads, gates = Input((1, 16, tokens, 128), jnp.bfloat16), Input((1, 16, tokens))
    rows, vector = Input((tokens, 4096), jnp.bfloat16), Input((4096,), jnp.bfloat16)
    return workloads(tokens, 128, 16, jnp.bfloat16) | {
        "delta rule": layer(nn.gated_delta_rule, heads, heads, heads, gates, gates),
        "f32 attention": layer(nn.dot_product_attention, *[Input((1, tokens, 16, 128))] * 3, is_causal=True),
        "fused attention": layer(fused, *[Input((1, tokens, 16, 128), jnp.bfloat16)] * 3),
        "layer norm": layer(operators.layer_norm, rows, vector, vector),
        "matmul": layer(operators.matmul, rows, Input((4096, 4096), jnp.bfloat16)),
    }


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", layers(8192))
@pytest.mark.slow
def test_every_workload_and_its_gradient_is_a_few_kernels_in_linear_memory(name, target):
    """But for the tables of a mask that depends on data, which have a few words for each block of pairs."""

    def temporaries(tokens):
        plans = layers(tokens)[name].plans({"target": target}, gradients=True)
        assert [plan.settings["backend"] for plan in plans] == ["gpu"] * len(plans)
        assert all(launch.repeat is None for plan in plans for launch in launches(plan))
        buffers = [buffer for plan in plans for buffer in plan.temporaries if buffer.writable]
        tables = sum(own.bytes for own in buffers if own.name.startswith(("kinds", "tests", "begin", "middle", "end")))
        assert tables < 16 * tokens**2 / 64
        return sum(own.bytes for own in buffers) - tables

    assert temporaries(16384) <= 2.2 * temporaries(8192) + (1 << 20)


@pytest.mark.slow
def test_outputs_of_16_bits_need_no_wide_copy_of_the_states():
    (plan,) = layers(2048)["delta rule"].plans({"target": "a100"})
    assert {own.dtype.name for own in plan.temporaries if own.shape[-3:] == (64, 128, 128)} == {"bf16"}


@pytest.mark.slow
def test_tiles_are_shorter_than_a_product_wants_where_its_rows_spill():
    def best(q: I.In[F, ("M", 64)], k: I.In[F, ("N", 64)], places: I.Out[I.i32, ("M", 33)]):
        places[:, :] = I.top_k(q[:, :] @ k[:, :].T, 33)[1]

    options = {"target": "h100", "interpret": True}
    plan = intent.kernel(best).options(**options).lower(*[jax.ShapeDtypeStruct((4096, 64), np.float32)] * 2)
    assert plan.settings["backend"] == "gpu" and plan.settings["tile"] < 16
    q, k = (np.float32(np.random.default_rng(n).integers(-9, 9, (n, 64))) for n in (21, 1100))
    short = intent.kernel(best).options(**options, backend="gpu", schedule={"blocks": "16x128x128 in 8192"})
    np.testing.assert_array_equal(short(q, k), np.argsort(-q @ k.T, kind="stable")[:, :33])


@pytest.mark.slow
def test_a_scan_whose_state_can_be_sliced_stores_no_states():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "linear_attention.py"))
    linear_attention = example["linear_attention"]
    shapes = [jax.ShapeDtypeStruct((16, n, 128), np.float32) for n in (8192, 8192, 8192, 128)]
    options = {"target": "h100", "interpret": True}
    plan = linear_attention.options(**options).lower(*shapes)
    assert plan.backend == "gpu" and "temporary" not in str(plan)

    q, k, v, state = (np.float32(np.random.default_rng(n).integers(-2, 3, (1, n, 64))) for n in (200, 201, 202, 64))
    k, v = k[:, :200], v[:, :200]
    ways = {"axis:output+state[200,64]": "cut 1", "axis:output+state[200,tile]": "whole", "states:output[4]": "no"}
    sliced = linear_attention.options(**options, chunk=64, schedule=ways, precision="highest")
    output, last = sliced(q, k, v, state)
    np.testing.assert_array_equal(output, q @ state + np.tril(q @ k.mT) @ v)
    np.testing.assert_array_equal(last, state + k.mT @ v)


def test_a_whole_axis_on_the_grid_is_not_cut_where_its_parts_would_add_into_one_place():
    def pairs(x: I.In[F, (24, 64)], y: I.In[F, (64, 64)], w: I.In[F, (64,)], out: I.Out[F, (24,)]):
        def summarize(chunk):
            return I.sin((I.abs(x[...][:, None, :] - chunk[None, :, :]) * w[:][None, None, :]).sum(2)).sum(1)

        out[:] = I.region_fold(y[...], 0, summarize, lambda a, b: a + b, 0.0)

    kernel = intent.kernel(pairs).options(backend="gpu", target="h100", interpret=True, tile=16, chunk=128)
    plan = kernel.lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in ((24, 64), (64, 64), (64,)))).backward()
    writers = [own for own in launches(plan.program) if "d_w" in {buffer.name for buffer in own.written}]
    assert writers and all(set(own.stage.grid) <= {1} for own in writers)
