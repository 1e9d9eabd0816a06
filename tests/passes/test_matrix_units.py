"""The passes for a matrix unit, on a machine where small blocks count as large. Plans run in NumPy."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz import interpreter
from passes.machines import GPU_PASSES, SMALL_UNIT, changed, with_passes
from passes.products import MIXES, arguments, in_documents, mixed

import intent
import intent.language as I
from intent.doctor.workloads import example
from intent.nn.linear_attention import gated_scan
from intent.nn.losses import cross_entropy
from lowering import ops
from lowering.analysis.placement import stages
from lowering.analysis.rounding import operand_type
from lowering.analysis.verifier import verify_plan
from lowering.backends import reference
from lowering.backends.gpu.passes import slabs, speculate
from lowering.ir.nodes import postorder
from lowering.ir.types import BF16, F16, F32
from lowering.ops.reductions import reduces_by
from lowering.options import Options
from lowering.passes.pipeline import lower
from lowering.transforms.gradients.reverse import Gradient

UNIT = with_passes(SMALL_UNIT, GPU_PASSES, without="promote promote_scaled")


def assert_alike(found, expected, tolerance=2e-2):
    """NaN and each infinity must be in the same places."""
    for x, y in zip(found, expected, strict=True):
        x, y = x.astype(np.float64), y.astype(np.float64)
        np.testing.assert_allclose(x, y, atol=tolerance * np.abs(y[np.isfinite(y)]).max(initial=1e-30))


def both_ways(program, arrays, size_of_cotangents=1.0):
    """The forward and the backward program, each with its arguments."""
    gradient = Gradient(program, [x.dtype.is_float and x.shape != () for x in program.inputs], Options(chunk=8))
    with np.errstate(all="ignore"):
        results = reference.run(gradient.forward, arrays)
    cotangent = np.cos(np.arange(results[0].size)).reshape(results[0].shape) * size_of_cotangents
    given = [k == 0 for k in range(len(program.outputs))]
    saved = results[len(program.outputs) :]
    return [
        (gradient.forward, arrays),
        (gradient.backward(given), [*arrays, *saved, cotangent.astype(results[0].dtype)]),
    ]


def checked(program, arrays, target=UNIT, tolerance=2e-2):
    plan = lower(program, target, Options())
    verify_plan(plan, trusted=True)
    with np.errstate(all="ignore"):
        assert_alike(interpreter.run(plan, arrays, 8), reference.run(program, arrays, reference.every(8)), tolerance)
    return plan


def hot_nodes(plan):
    return [node for stage in stages(plan) if not stage.is_cold for node in postorder(stage.body.roots)]


def traced(mix, arrays):
    return mixed._trace([*arrays, mix])


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.slow
def test_loops_hold_only_16_bit_products_and_no_branches(mix, dtype, monkeypatch):
    """And neither padding nor an empty row needs a second attempt."""
    monkeypatch.setattr(speculate._Speculation, "second", lambda *_: None)
    arrays = arguments(2, 43, 16, dtype)
    for program, own in both_ways(traced(mix, arrays), arrays):
        nodes = hot_nodes(checked(program, own))
        assert not any(isinstance(node.op, ops.If) for node in nodes)
        products = [node for node in nodes if isinstance(node.op, ops.Contract)]
        assert {operand_type(node, (BF16, F16), exact=False)[0].bits for node in products} == {16}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("where", range(3))
@pytest.mark.slow
def test_nan_and_infinity_go_just_where_the_reference_sends_them(mix, where):
    arrays = arguments(2, 43, 16, jnp.bfloat16)
    arrays[where][0, 27, 3], arrays[where][1, 37, 5] = np.nan, np.inf if where == 2 else np.nan
    for program, own in both_ways(traced(mix, arrays), arrays):
        checked(program, own)


@pytest.mark.parametrize("mix", ["softmax", "divided"])
def test_the_scale_of_scores_joins_their_exponential(mix):
    arrays = arguments(1, 32, 16, jnp.bfloat16)
    nodes = hot_nodes(checked(traced(mix, arrays), arrays))
    assert any(node.op is ops.FMA and isinstance(node.args[0].op, ops.Contract) for node in nodes)


@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0, np.inf])
def test_a_maximum_is_scaled_last_whatever_the_scale_turns_out_to_be(scale):
    q, k, v = (x[None] for x in arguments(1, 43, 16, jnp.bfloat16))
    arrays = [q * 8, k * 8, v, np.float32(scale)]
    nodes = hot_nodes(checked(example("attention").attention._trace([*arrays, True]), arrays))
    assert any(reduces_by(node, ops.MAXIMUM) and isinstance(node.args[0].op, ops.Contract) for node in nodes)


def test_huge_scores_are_not_scaled_before_their_maximum_is_taken_off():
    q, k, v = arguments(1, 32, 16, jnp.bfloat16)
    arrays = [q * 2**17, k * 2**17, v]
    checked(traced("softmax", arrays), arrays)


def wide(x):
    return x.astype(I.f32)


UNDERFLOWS = {
    "a scale leaves an operand": (lambda a, b, u, v: (wide(a) * u[:, None]) @ b, (1e-25, 1e-25, 1e30, 1)),
    "two scales meet": (lambda a, b, u, v: (a @ b) * u[:, None] * v[:, None], (1e15, 1e15, 1e-25, 1e-25)),
    "a scale passes another": (
        lambda a, b, u, v: (a @ b) * u[:, None] * v[None, :] * I.abs(u[:, None]) ** 0.01, (1e-12, 1e-12, 1e30, 1e-30),
    ),
    "a scale passes a block": (lambda a, b, u, v: ((a @ b) * u[:, None]) * (a @ a), (1e-11, 1e-15, 1e30, 1)),
    "a scale goes to a product": (lambda a, b, u, v: (a @ a) @ (wide(b) * u[:, None]), (1e-15, 1e30, 1e-20, 1)),
    "a scale goes to weights": (lambda a, b, u, v: I.exp(a @ a - 60) @ (wide(b) * u[:, None]), (0.1, 1e30, 1e-25, 1)),
    "a scale enters a sum": (
        lambda a, b, u, v: ((a @ a) * u[:, None] + u[:, None] * 1e-30) * (b @ b) * 1e-20, (1e-15, 1e15, 1, 1),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", UNDERFLOWS)
def test_no_reordered_scale_underflows(name):
    """Every step of the written order is a normal number. The sigmoid makes the stage worth its shortcuts."""
    formula, sizes = UNDERFLOWS[name]
    square, vector = I.In[I.bf16, (16, 16)], I.In[I.f32, (16,)]

    def body(a, b, u, v, y):
        y[:, :] = formula(a[:, :], b[:, :], u[:], v[:]) * I.sigmoid(a[:, :] @ a[:, :] * 1e-38)

    body.__annotations__ = {"a": square, "b": square, "u": vector, "v": vector, "y": I.Out[I.f32, (16, 16)]}
    blocks, vectors = (np.random.default_rng(0).uniform(1, 2, shape) for shape in ((2, 16, 16), (2, 16)))
    dtypes = jnp.bfloat16, jnp.bfloat16, np.float32, np.float32
    arrays = [(x * size).astype(dtype) for x, size, dtype in zip([*blocks, *vectors], sizes, dtypes)]
    program = intent.kernel(body)._trace(arrays)
    assert np.abs(reference.run(program, arrays)[0]).min() > 1e-30
    assert any(stage.is_cold for stage in stages(checked(program, arrays)))


@pytest.mark.parametrize("size", [1e-7, 1e3])
def test_f16_gradients_keep_their_digits_at_any_size(size):
    """The products of the cotangents lie far outside the range of f16."""
    q, k, v = arguments(1, 40, 16, np.float16)
    arrays = [q, k, v * np.float16(size**0.5 * 30)]
    program, own = both_ways(traced("softmax", arrays), arrays, size**0.5 * 30)[1]
    assert "to fit f16" in " ".join(checked(program, own, tolerance=3e-3).notes)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("garbage", ["in an ignored token", "in a word"])
@pytest.mark.slow
def test_wide_sums_go_through_slabs(dtype, garbage):
    x, weight = (own[0] for own in arguments(1, 45, 40, dtype)[:2])
    labels = np.where(np.arange(20) % 6, np.arange(20) * 2, -100).astype(np.int32)
    (x if garbage == "in an ignored token" else weight)[6] = np.nan
    arrays = [x[:20], weight, labels]
    settings = -100, F32, jax.tree.structure((None, None)), 0.0, 0.0, False
    program, own = both_ways(cross_entropy((), None)._trace([*arrays, *settings]), arrays)[1]
    with mock.patch.object(slabs, "SLAB_BYTES", 1):
        plan = checked(program, own)
    assert any(stage.repeat is not None for stage in stages(plan))
    assert max(node.shape[-1] for node in hot_nodes(plan) if isinstance(node.op, ops.Contract)) <= 16


@pytest.mark.parametrize("mix", ["softmax", "sigmoid"])
@pytest.mark.slow
def test_slabs_of_a_batch(mix):
    arrays = arguments(2, 43, 16, jnp.bfloat16, value_width=40)
    program, own = both_ways(traced(mix, arrays), arrays)[1]
    with mock.patch.object(slabs, "SLAB_BYTES", 1):
        assert "slab" in " ".join(checked(program, own).notes)


@pytest.mark.slow
def test_the_passes_over_states_hold_no_product_and_no_tape():
    q, k, v = (x[None] for x in arguments(2, 43, 16, jnp.bfloat16))
    gates = -np.random.default_rng(0).uniform(0, 0.3, (1, 2, 43, 1)).astype(np.float32)
    gates[0, 1, 20] = -np.inf
    arrays = [q, k, v, gates, np.ones((1, 2, 16, 16), np.float32), np.float32(0.25)]
    for program, own in both_ways(gated_scan._trace(arrays), arrays):
        nodes = hot_nodes(checked(program, own))
        passes = [node for node in nodes if isinstance(node.op, ops.Loop) and node.effect]
        assert passes and not any(isinstance(x.op, ops.Contract) for loop in passes for x in loop.regions[0].nodes)
        assert not any(isinstance(node.op, ops.Indexing) for node in nodes)


def test_runs_keep_the_census():
    """Blocks are counted alike whether a loop tests them or earlier stages do."""
    x = np.zeros((1024, 64), jnp.bfloat16)
    ids = np.arange(1024, dtype=np.int32) // 300
    listed, tested = (
        in_documents.options(tile=128, chunk=64, **own).lower(x, ids)
        for own in ({"target": "h100"}, {"backend": "xla"})
    )
    assert "list the runs" in str(listed) and listed.blocks == tested.blocks and listed.blocks.skipped
    assert listed.flops == tested.flops


def test_the_highest_precision_takes_no_shortcut_that_rounds():
    arrays = arguments(1, 43, 16, np.float32)
    for program, own in both_ways(traced("softmax", arrays), arrays):
        checked(
            program, own, changed(UNIT, matrix=dataclasses.replace(UNIT.machine.matrix, rounds=False)), tolerance=1e-5
        )
