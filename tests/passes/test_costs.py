"""Plans of programs that are slow when cut in the obvious way. Each test reads the plan; none measures time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from passes.machines import changed, processor

import intent
import intent.language as I
from intent.nn import softmax
from lowering import ops
from lowering.analysis.work import elements
from lowering.ir.nodes import constant, postorder
from lowering.options import Options
from lowering.passes.pipeline import lower
from lowering.schedule.cost import estimates, least_seconds, seconds
from lowering.text.printer import show
from lowering.transforms.gradients.reverse import Gradient

F = I.f32
AVX2, BF16_DOT = (processor(name) for name in ("avx2", "avx512-bf16"))


def traced(kernel, *shapes, dtype=np.float32):
    return kernel._trace([jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])


def backward(program):
    return Gradient(program, [True] * len(program.inputs), Options()).backward([True])


def staged(program, **options):
    return lower(program, AVX2, Options(**options), after="distribute")


def products(plan):
    return [node for node in postorder(plan.body.roots) if isinstance(node.op, ops.Contract)]


@intent.kernel
def product(a: I.In[F, ("M", "K")], b: I.In[F, ("K", "N")], y: I.Out[F, ("M", "N")]):
    y[...] = a @ b


@intent.kernel
def mlp(x: I.In[F, ("N", "D")], up: I.In[F, ("D", "H")], down: I.In[F, ("H", "D")], y: I.Out[F, ("N", "D")]):
    y[...] = I.tanh(x @ up) @ down


@intent.kernel
def by_column(x: I.In[F, ("M", "N")], y: I.Out[F, ("N",)]):
    for j in I.parallel(x.shape[1]):
        y[j] = (x[:, j] * x[:, j]).sum()


@intent.kernel
def read_back(a: I.In[F, ("N", "N")], y: I.Out[F, ("N", "N")]):
    y[...] = a @ a
    y[...] = y[...] + 1


@intent.kernel
def running(x: I.In[F, ("N",)], y: I.Out[F, ("N",)]):
    y[:] = I.cumsum(x[:], axis=0)


def test_the_model_ranks_tiles_as_a_processor_would():
    program = traced(product, (1024, 1024), (1024, 1024))
    chosen, tiny, whole = (seconds(staged(program, tile=tile), AVX2.machine) for tile in (None, 2, 1024))
    assert least_seconds(program, AVX2.machine) <= chosen < min(tiny, whole) / 1.5


def test_a_backward_pass_computes_no_product_twice():
    program = backward(traced(mlp, (2048, 256), (256, 1024), (1024, 256)))
    assert len(products(staged(program))) == 5


@pytest.mark.parametrize(
    ("kernel", "shape"), [(by_column, (2048, 2048)), (read_back, (1024, 1024)), (running, (1 << 22,))]
)
def test_every_core_works_and_memory_is_read_in_order(kernel, shape):
    program = traced(kernel, shape)
    plan = staged(program)
    heaviest = max(estimates(plan, AVX2.machine), key=lambda stage: stage.seconds)
    assert heaviest.busy > 1.9
    assert seconds(plan, AVX2.machine) < 5 * least_seconds(program, AVX2.machine)


def test_a_short_last_chunk_is_not_padded_to_the_whole_axis():
    @intent.kernel
    def centred(x: I.In[F, ("N", 64)], y: I.Out[F, ("N", 64)]):
        for block in I.parallel((x.shape[0] + 63) // 64):
            rows = I.domain(block * 64, I.minimum(block * 64 + 64, x.shape[0]))
            y[rows] = (x[rows] @ x[rows].T) @ x[rows]

    plan = lower(traced(centred, (2000, 64)), AVX2, Options())
    assert max(elements(node.op.domain(node)) for node in products(plan)) <= 64**3


@intent.kernel
def weighted(s: I.In[F, (64, 64)], v: I.In[I.bf16, (64, 64)], y: I.Out[I.bf16, (64, 64)], BOUNDED: I.Constexpr):
    y[...] = I.cast((I.exp(s[...] - s[...].max(1, keepdims=True)) if BOUNDED else s[...]) @ v, I.bf16)


@pytest.mark.parametrize(
    ("bounded", "precision", "is_rounded"), [(True, None, True), (True, "highest", False), (False, None, False)]
)
def test_only_proved_weights_are_rounded_to_bf16(bounded, precision, is_rounded):
    arrays = jax.ShapeDtypeStruct((64, 64), np.float32), jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)
    kernel = weighted.options(backend="native", target="avx512-bf16", precision=precision)
    plan = kernel.lower(*arrays, BOUNDED=bounded)
    assert ("dot(" in str(plan)) == any("rounds its weights" in note for note in plan.notes) == is_rounded


def test_the_cotangent_of_a_bf16_result_stays_narrow():
    @intent.kernel
    def narrow(a: I.In[I.bf16, (256, 256)], b: I.In[I.bf16, (256, 256)], y: I.Out[I.bf16, (256, 256)]):
        y[...] = (a @ b).astype(I.bf16)

    plan = lower(backward(traced(narrow, (256, 256), (256, 256), dtype=jnp.bfloat16)), BF16_DOT, Options())
    assert {str(x.dtype) for node in products(plan) for x in node.args[:2]} == {"bf16"}, show(plan)


def test_a_long_scan_goes_backwards_from_a_tape_and_not_from_its_start():
    @intent.kernel
    def decayed(x: I.In[F, ("N", "C")], y: I.Out[F, ("N", "C")]):
        y[...] = I.scan(x[...], axis=0, identity=0.0, combine=lambda a, b: a + b + a * b)

    program = backward(traced(decayed, (1 << 20, 64)))
    loops = [node for node in postorder(program.body.roots) if isinstance(node.op, ops.Loop)]
    assert len(loops) == 2 and all(constant(loop.args[1]) == 1 << 20 for loop in loops)


def test_a_sum_for_each_row_is_not_repeated_for_each_tile_of_columns():
    @intent.kernel
    def mixed(q: I.In[F, ("N", "D")], k: I.In[F, ("N", "D")], y: I.Out[F, ("N", "D")]):
        def summarize(keys):
            return softmax.summarize(q @ keys.T, keys)

        y[...] = softmax.mean(I.region_fold(k, 0, summarize, softmax.combine, softmax.identity(*q.shape)))

    def row_sums_beside_products(**options):
        program = backward(traced(mixed, *[(2048, 64)] * 2))
        plan = lower(program, changed(AVX2, caches_stores=False), Options(**options))
        stages = [list(postorder([stage])) for stage in plan.body.effects]
        heavy = [nodes for nodes in stages if any(isinstance(node.op, ops.Contract) for node in nodes)]
        return sum(
            isinstance(x.op, ops.Reduce) and x.op.combine is ops.ADD and x.rank == 1 for own in heavy for x in own
        )

    not_kept = (("keep:d_y+saved_maximum+saved_total", "no"),)
    assert row_sums_beside_products() == 0 < row_sums_beside_products(schedule=not_kept)


def test_the_gradient_of_a_stencil_is_one_store_and_needs_no_copies():
    @intent.kernel
    def curvature(x: I.In[F, ("N", "M")], y: I.Out[F, (298, 498)]):
        y[...] = x[2:, 1:-1] + x[1:-1, :-2] - 3 * x[:-2, 2:]

    x, y = np.random.default_rng(0).standard_normal((2, 300, 500), np.float32)
    y = y[:298, :498]
    plan = lower(backward(traced(curvature, x.shape)), AVX2, Options())
    assert len(plan.body.effects) == 1 and not plan.temporaries
    expected = jax.vjp(lambda x: x[2:, 1:-1] + x[1:-1, :-2] - 3 * x[:-2, 2:], x)[1](y)
    np.testing.assert_allclose(jax.vjp(curvature, x)[1](y), expected, atol=1e-5)


@pytest.mark.slow
def test_sums_down_long_columns_are_saved_for_the_backward_pass():
    def standardised(x):
        centred = x - x.mean(0)
        return centred / (centred * centred).mean(0) ** 0.5

    @intent.kernel
    def kernel(x: I.In[F, ("N", "D")], y: I.Out[F, ("N", "D")]):
        y[...] = standardised(x[...])

    x, cotangent = np.random.default_rng(0).standard_normal((2, 9000, 130), np.float32)
    forward = Gradient(traced(kernel, x.shape), [True], Options()).forward
    assert [buffer.shape for buffer in forward.outputs[1:]] == [(130,), (130,)]

    def curvature(function):
        return jax.jvp(lambda x: jax.vjp(function, x)[1](cotangent)[0], (x,), (cotangent[::-1],))

    np.testing.assert_allclose(curvature(kernel), curvature(standardised), atol=1e-4)


@pytest.mark.parametrize(("depth", "width", "kept"), [(512, 1024, True), (32, 1024, False), (512, 8192, False)])
def test_a_product_is_kept_only_if_it_is_deep_and_small(depth, width, kept):
    gradient = Gradient(traced(mlp, (8192, depth), (depth, width), (width, depth)), [True] * 3, Options())
    assert len(gradient.forward.outputs) == 1 + kept
    assert len(products(gradient.backward([True]))) == 5 - kept


def test_two_stores_that_cover_a_result_need_no_zeros_first():
    @intent.kernel
    def halves(x: I.In[F, ("N", 8)], y: I.Out[F, ("N", 16)], z: I.Out[F, ("N", 16)]):
        y[:, :8], y[:, 8:] = x[...], -x[...]
        z[:, :8], z[:, 7:15] = x[...], -x[...]

    assert [buffer.name for buffer in staged(traced(halves, (4096, 8))).filled] == ["y"]


def test_gradients_that_share_costly_functions_share_a_stage():
    @intent.kernel
    def iterated(x: I.In[F, ("N",)], rate: I.In[F, ("N",)], y: I.Out[F, ("N",)]):
        state = x[:]
        for _ in range(8):
            state = x[:] + rate[:] * I.sin(state)
        y[:] = state

    assert len(staged(backward(traced(iterated, *[(1 << 20,)] * 2))).body.effects) == 1


@pytest.mark.parametrize(("width", "is_contended"), [(100, True), (70, True), (128, False)])
def test_the_model_sees_workers_divide_scattered_rows_within_a_line(width, is_contended):
    @intent.kernel
    def votes(x: I.In[F, ("E", "D")], places: I.In[I.i32, ("E",)], y: I.Out[F, (200, "D")]):
        I.scatter_reduce(y, (places[:], slice(None)), x[...], "add")

    program = votes._trace([jax.ShapeDtypeStruct((4096, width), np.float32), jax.ShapeDtypeStruct((4096,), np.int32)])

    def contended(tile):
        stages = estimates(staged(program, tile=tile), AVX2.machine)
        return any(stage.is_contended(access) for stage in stages for access in stage.stage.traffic)

    assert contended(tile=64) == is_contended
    assert not contended(tile=width)


def test_the_gradient_of_gathered_rows_keeps_them_whole():
    @intent.kernel
    def gaps(a: I.In[F, ("N", 100)], b: I.In[F, (200, 100)], pairs: I.In[I.i32, ("E", 2)], y: I.Out[F, ("E",)]):
        y[:] = abs(a[pairs[:, 0]] - b[pairs[:, 1]]).sum(1)

    shapes = ((15000, 100), np.float32), ((200, 100), np.float32), ((200000, 2), np.int32)
    program = gaps._trace([jax.ShapeDtypeStruct(*own) for own in shapes])
    plan = lower(Gradient(program, [True, True, False], Options()).backward([True]), BF16_DOT, Options(), "tiled")
    assert all(own.choice == 100 for own in plan.schedule if own.is_step and own.name.endswith("[100]"))
    assert max(estimates(plan, BF16_DOT.machine), key=lambda stage: stage.seconds).busy > 1.9
