"""Tests that need four devices. `test_processes.py` runs them in a process that has as many."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import intent
import intent.language as I
from intent import IntentError, nn, ops
from intent.plans import Plan
from intent.runtime.call import Call
from lowering.options import Options
from tests.examples.programs import load
from tests.examples.test_kernels import CASES
from tests.nn import dense
from tests.nn.dense import assert_close, assert_same_function, normal


def mesh_of(kind=AxisType.Auto, **sizes):
    devices = np.array(jax.devices()[: np.prod([*sizes.values()])]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


LINE, THREE, SQUARE = mesh_of(x=4), mesh_of(x=3), mesh_of(x=2, y=2)
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
N = 24
i, j = np.ogrid[:N, :N]
QKV = normal((4, 4, N, 4), (4, 2, N, 4), (4, 2, N, 3))
RING = {"Q": "x", "K": "x"}
attention = load("attention").attention


def collectives(function, *arrays):
    text = jax.jit(function).lower(*arrays).compile().as_text()
    return set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(", text))


def with_backward(function):
    def run(*arrays):
        output, pull_back = jax.vjp(function, *arrays)
        return output, pull_back(output)

    return run


def spread(mesh, spec, *arrays):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x in arrays]


def causal(q, k, v, **options):
    return nn.attention(q, k, v, mask_fn=nn.masks.causal(), options=options)


def dense_causal(q, k, v):
    return dense.attention(q, k, v, j <= i)[0]


@pytest.mark.parametrize(
    "mesh, shard, backend",
    [
        (SQUARE, {"B": "x", "H": "y"}, "xla"),
        (LINE, {"H": "x"}, "reference"),
        (SQUARE, {"Q": ("x", "y")}, "reference"),
        (THREE, {"K": "x"}, "native"),
        (LINE, RING, "native"),
        (THREE, RING, "reference"),
        (SQUARE, {"Q": "x", "K": "y"}, "reference"),
        (mesh_of(AxisType.Explicit, x=2, y=2), {"B": "y", **RING}, "reference"),
    ],
    ids=lambda x: str(dict(x.shape) if isinstance(x, Mesh) else x),
)
@pytest.mark.slow
def test_attention_with_operands(mesh, shard, backend):
    ids = np.int32(np.arange(N) // np.array([[5], [7], [30], [2]]))
    visible = (j <= i) & (ids[:, None, :, None] == ids[:, None, None, :])

    def own(q, k, v, bias, scale):
        rules = {"mask_fn": nn.masks.causal() & nn.masks.documents(ids), "score_fn": nn.scores.bias(bias)}
        options = {"mesh": mesh, "shard": shard, "backend": backend}
        return nn.attention(q, k, v, **rules, scale=scale, return_lse=True, options=options)

    def formula(q, k, v, bias, scale):
        return dense.attention(q, k, v, visible, lambda s: s + bias, scale)

    assert_same_function(own, formula, *QKV, *normal((N, N)), np.float32(0.6))


@pytest.mark.parametrize("shard", [{"K": "x"}, RING], ids=str)
@pytest.mark.slow
def test_gradients_where_all_maxima_are_equal(shard):
    own = functools.partial(causal, mesh=LINE, shard=shard, backend="reference")
    assert_same_function(own, dense_causal, 0 * QKV[0], *QKV[1:])


def test_eager_call_moves_its_inputs_and_shards_its_result():
    q, k, v = jax.device_put(QKV[0], jax.devices()[3]), *spread(SQUARE, P("y"), *QKV[1:])
    output = causal(q, k, v, mesh=LINE, shard=RING, backend="reference")
    assert output.sharding.is_equivalent_to(NamedSharding(LINE, P(None, None, "x")), 4)
    assert_close(output, dense_causal(*QKV))


def test_ring_under_jvp_and_vmap():
    own = functools.partial(causal, mesh=LINE, shard=RING, backend="reference")
    assert_close(jax.jvp(own, QKV, QKV), jax.jvp(dense_causal, QKV, QKV))
    stacked = [x[:, None] for x in QKV]
    assert_close(jax.vmap(own)(*stacked)[:, 0], dense_causal(*QKV))


def test_dropout_does_not_depend_on_devices():
    def dropped(**options):
        keywords = {
            "dropout_rate": 0.5,
            "dropout_rng": jax.random.key(0),
            "options": {"backend": "reference", **options},
        }
        return nn.dot_product_attention(*(x.swapaxes(1, 2) for x in QKV), **keywords)

    assert_close(dropped(mesh=SQUARE, shard={"H": "y", **RING}), dropped())


POINTS, LENGTHS = normal((8, 5), (12, 5)), np.int32([3, 24, 0, 13])
POOLS = [x.reshape(-1, 2, 6, x.shape[-1]) for x in QKV[1:]]


@pytest.mark.parametrize(
    "layer, arrays, shard",
    [
        (nn.decode_attention, (QKV[0][:, :, :2], *QKV[1:], LENGTHS), {"H": "x", "K": "y"}),
        (nn.paged_attention, (QKV[0][:, :, :1], *POOLS, np.arange(16).reshape(4, 4), LENGTHS), {"B": "x", "H": "y"}),
        (nn.gated_linear_attention, [QKV[0]] * 3, {"B": "x", "DV": "y"}),
        (nn.pairwise_logsumexp, POINTS, {"N": "x", "M": "x"}),
        (functools.partial(nn.nearest_neighbors, k=3), POINTS, {"N": "x", "M": "y"}),
    ],
    ids=["decode", "paged", "linear", "logsumexp", "neighbors"],
)
@KINDS
@pytest.mark.slow
def test_other_layers(layer, arrays, shard, kind):
    mesh, expected = mesh_of(kind, x=2, y=2), layer(*arrays, options={"backend": "reference"})
    with jax.set_mesh(mesh):
        found = jax.jit(functools.partial(layer, options={"mesh": mesh, "shard": shard, "backend": "reference"}))(
            *arrays
        )
    assert_close(found, expected)


def test_parts_of_a_ring_skip_their_masked_blocks():
    arrays = [jax.ShapeDtypeStruct((1, 1, 256, 4), jnp.float32)] * 3
    call, _ = attention.options(mesh=LINE, shard=RING)._prepare((*arrays, 1.0, True), {})
    partition = call._local.partition
    (queries, keys), (exchange,) = partition.splits, partition.exchanges
    plan = Call(exchange.summarize, Options(tile=16, chunk=16)).plan()

    def blocks(home, origin):
        numbers = {queries.number: np.int32(home), keys.number: np.int32(origin)}
        counted = Plan(plan, [numbers.get(buffer) for buffer in exchange.summarize.inputs]).blocks
        return counted.skipped, counted.full, counted.mixed

    assert [blocks(2, origin) for origin in (1, 2, 3)] == [(0, 16, 0), (6, 6, 4), (16, 0, 0)]


@intent.kernel
def path_products(steps: I.In[I.f32, ("N", 2)], starts: I.In[I.f32, ("N",)], ends: I.Out[I.f32, ("N",)]):
    """Each start goes through the affine steps at other places than its own: a monoid that does not commute."""
    N = starts.shape[0]
    places = I.indices(I.domain(0, N))

    def summarize(steps, others):
        used = places[:, None] != others[None, :]
        gains, shifts = I.select(used, steps[:, 0][None], 1.0), I.select(used, steps[:, 1][None], 0.0)
        return I.reduce.prod(gains, 1), I.reduce.sum(shifts * I.cumprod(gains, 1, inclusive=False, reverse=True), 1)

    def combine(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    gain, shift = I.region_fold((steps, places), 0, summarize, combine, (I.full((N,), 1.0), I.zeros((N,))))
    ends[:] = gain * starts + shift


@pytest.mark.parametrize("mesh", [LINE, THREE], ids=["four", "three"])
@pytest.mark.slow
def test_ring_keeps_the_order(mesh):
    def formula(steps, x):
        for n, (gain, shift) in enumerate(steps):
            x = jnp.where(np.arange(12) == n, x, gain * x + shift)
        return x

    steps, starts = normal((12, 2), (12,))
    assert_same_function(path_products.options(mesh=mesh, shard={"N": "x"}), formula, 1 + steps / 3, starts)


@pytest.mark.parametrize(
    "name, symbol", [("drawdown.drawdown", "N"), ("cross_entropy.cross_entropy", "V"), ("kernel_density.density", "M")]
)
def test_examples_on_a_folds_axis(name, symbol):
    (formula, arrays, fixed), (module, function) = CASES[name], name.split(".")
    kernel = getattr(load(module), function).options(mesh=THREE, shard={symbol: "x"}, backend="reference")
    assert_same_function(functools.partial(kernel, **fixed), formula, *arrays)


def test_vocabulary_parallel_loss_never_gathers_its_weight():
    labels, (x, weight) = np.int32([0, 39, -100, 17]), normal((4, 6), (40, 6))
    own = functools.partial(nn.linear_cross_entropy, labels=labels, options={"mesh": LINE, "shard": {"V": "x"}})
    formula = lambda x, weight: -(jax.nn.log_softmax(x @ weight.T) * jax.nn.one_hot(labels, 40)).sum(1)  # noqa: E731
    assert_same_function(own, formula, x, weight)
    assert "all-gather" not in collectives(with_backward(own), x, *spread(LINE, P("x"), weight))


@intent.kernel
def ragged_softmax(
    x: I.In[I.f32, ("B", "N")],
    w: I.In[I.f32, ("N", "C")],
    lengths: I.In[I.i32, ("B",)],
    mean: I.InOut[I.f32, ("B", "C")],
    best: I.Out[I.i32, ("B",)],
):
    """Plain reductions that depend on each other, of runtime length, one of them over indices."""
    for b in I.parallel(x.shape[0]):
        live = I.domain(0, lengths[b])
        top, place = I.arg_reduce.max(x[b, live], 0)
        weights = I.exp(x[b, live] - top)
        mean[b] = mean[b] + I.vecmat(weights, w[live]) / I.reduce.sum(weights)
        best[b] = I.cast(place, I.i32)


def test_reductions_and_contractions_of_runtime_length():
    (x, w, start), lengths = normal((2, 12), (12, 3), (2, 3)), np.int32([5, 11])
    kernel = ragged_softmax.options(mesh=SQUARE, shard={"B": "x", "N": "y"}, backend="reference")
    masked = np.where(np.arange(12) < lengths[:, None], x, -np.inf)
    assert_close(kernel(x, w, lengths, start), (start + jax.nn.softmax(masked) @ w, masked.argmax(1)))


@intent.kernel
def orders_and_solves(
    x: I.In["T", ("B", "N")],
    a: I.In[I.f32, ("B", 5, 5)],
    rising: I.Out[I.f32, ("B", "N")],
    solved: I.Out[I.f32, ("B", 5)],
):
    rising[...] = I.cast(I.sort(x), I.f32)
    solved[...] = I.solve_triangular(a, I.cast(I.top_k(x, 5)[0], I.f32)[:, :, None], unit_diagonal=True)[:, :, 0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float8_e5m2])
def test_sorts_and_solves_stay_on_their_devices(dtype):
    x, a = normal((4, 72), (4, 5, 5))
    arrays = spread(LINE, P("x"), x.astype(dtype), a)
    expected = with_backward(orders_and_solves.options(backend="reference"))(x.astype(dtype), a)
    for kernel in (orders_and_solves, orders_and_solves.options(mesh=LINE, shard={"B": "x"})):
        assert not collectives(with_backward(kernel), *arrays)
        for ours, theirs in zip(*map(jax.tree.leaves, (jax.jit(with_backward(kernel))(*arrays), expected))):
            assert_close(ours.astype(jnp.float32), theirs.astype(jnp.float32))


@pytest.mark.parametrize("length", [400, 4400])
def test_top_k_along_a_sharded_axis(length):
    @intent.kernel
    def best(x: I.In[I.f32, (3, "N")], values: I.Out[I.f32, (3, 4)], indices: I.Out[I.i32, (3, 4)]):
        values[...], indices[...] = I.top_k(x, 4)

    x = np.round(normal((3, length))[0] * 3)
    for found in (best.options(mesh=LINE, shard={"N": "x"})(x), best(*spread(LINE, P(None, "x"), x))):
        np.testing.assert_array_equal(found, jax.lax.top_k(x, 4))


def test_scan_on_its_parallel_axis():
    formula, arrays, _ = CASES["linear_attention.linear_attention"]
    kernel = load("linear_attention").linear_attention.options(mesh=SQUARE, backend="reference")
    assert_same_function(
        kernel.options(shard={"H": "x", "DV": "y"}), formula, *arrays[:2], *normal((2, 37, 2), (2, 4, 2))
    )
    with pytest.raises(IntentError, match=r"linear_attention.py:\d+: linear_attention cannot be sharded on N"):
        kernel.options(shard={"N": "x"})(*(x[:, :36] for x in arrays))


def test_collectives_of_each_way():
    def used(shard, spec):
        arrays = spread(SQUARE, spec, *QKV)
        return collectives(with_backward(functools.partial(causal, mesh=SQUARE, shard=shard, backend="xla")), *arrays)

    assert used({"B": "x"}, P("x")) == set()
    assert used({"B": "y", **RING}, P("y", None, "x")) - {"all-reduce"} == {"collective-permute"}


def test_memory_falls_with_the_number_of_devices():
    def scratch(count):
        mesh = mesh_of(x=count)
        array = jax.ShapeDtypeStruct(
            (1, 16, 1 << 18, 32), jnp.float32, sharding=NamedSharding(mesh, P(None, None, "x"))
        )
        step = jax.jit(with_backward(functools.partial(causal, mesh=mesh, shard=RING)))
        return step.lower(array, array, array).compile().memory_analysis().temp_size_in_bytes

    assert scratch(4) < 0.65 * scratch(2)


@KINDS
@pytest.mark.parametrize("spec", [P("x", "y"), P(("x", "y"))], ids=str)
@pytest.mark.slow
def test_inputs_sharded_on_parallel_axes_need_no_collective(kind, spec):
    arrays = spread(mesh_of(kind, x=2, y=2), spec, *QKV)
    assert collectives(with_backward(causal), *arrays) == set()
    output, gradients = jax.jit(with_backward(causal))(*arrays)
    assert_close((output, gradients), with_backward(dense_causal)(*QKV))
    assert all(x.sharding.is_equivalent_to(arrays[0].sharding, 4) for x in (output, *gradients))


@KINDS
@pytest.mark.slow
def test_sharded_tokens_sum_the_gradient_of_a_shared_weight(kind):
    mesh, labels, (x, weight) = mesh_of(kind, x=4), np.int32([0, 39, -100, 17] * 2), normal((8, 6), (40, 6))

    def step(x, labels, weight):
        return with_backward(lambda x, weight: nn.linear_cross_entropy(x, weight, labels))(x, weight)

    arrays = *spread(mesh, P("x"), x, labels), *spread(mesh, P(), weight)
    assert collectives(step, *arrays) == {"all-reduce"}
    assert_close(jax.jit(step)(*arrays), jax.jit(step)(x, labels, weight))


def test_fusing_adds_no_collective():
    def loss(x, weight, labels):
        mixed = jax.nn.softmax(x @ x.mT) @ x
        return jnp.take_along_axis(jax.nn.log_softmax(mixed @ weight.T), labels[..., None], 2).mean()

    x, weight = normal((4, 256, 4), (512, 4))
    labels = np.arange(1024, dtype=np.int32).reshape(4, 256) // 2
    arrays = *spread(LINE, P("x"), x), *spread(LINE, P(), weight), *spread(LINE, P("x"), labels)
    fused = intent.fuse(loss)
    assert len(fused.explain(x, weight, labels).plans) == 2
    assert collectives(jax.grad(fused, (0, 1)), *arrays) == {"all-reduce"}


@pytest.mark.parametrize("way", ["automatic", "explicit", "manual"])
def test_fusing_a_sink_and_dropout(way):
    def mix(x, key):
        weights = jax.nn.softmax(jnp.concatenate([jax.nn.relu(x @ x.mT), x[..., :1]], 2))[..., :-1]
        return jnp.where(jax.random.bernoulli(key, 0.8, weights.shape), weights, 0) @ x

    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto if way == "automatic" else AxisType.Explicit,))
    f = jax.shard_map(mix, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x")) if way == "manual" else mix
    arrays = *spread(mesh, P("x"), *normal((4, 256, 4))), jax.random.key(0)
    with jax.set_mesh(mesh):
        fused, plain = (jax.grad(lambda *own, g=g: jnp.sin(g(*own)).sum()) for g in (intent.fuse(f), f))
        assert intent.fuse(f).explain(*arrays).plans
        assert collectives(fused, *arrays) <= collectives(plain, *arrays)
        assert_close(jax.jit(fused)(*arrays), jax.jit(plain)(*arrays))


def test_sums_over_a_sharded_axis_gather_nothing():
    def step(x, weight, gain):
        return with_backward(lambda *own: ops.sum(ops.matmul(ops.rms_norm(own[0], own[2]), own[1]), 0))(x, weight, gain)

    x, *weights = normal((8, 3, 6), (6, 5), (6,))
    arrays = *spread(LINE, P("x"), x), *spread(LINE, P(), *weights)
    assert collectives(step, *arrays) == {"all-reduce"}
    assert_close(jax.jit(step)(*arrays), jax.jit(step)(x, *weights))


def test_one_device_and_exports_use_no_callback():
    step = jax.jit(causal)
    assert "CustomSPMDPartitioning" not in step.lower(*QKV).as_text()
    arrays = spread(LINE, P("x"), *QKV)
    assert "CustomSPMDPartitioning" in step.lower(*arrays).as_text()
    exported = jax.export.export(jax.jit(functools.partial(causal, backend="xla")))(*arrays)
    assert_close(exported.call(*arrays), dense_causal(*QKV))


@pytest.mark.parametrize(
    "kind, spec", [(AxisType.Auto, P(None, None, "x")), (AxisType.Explicit, P(None, None, None, "x"))]
)
@pytest.mark.slow
def test_other_shardings_are_still_right(kind, spec):
    q, k = spread(mesh_of(kind, x=4), spec, *QKV[:2])
    assert_close(jax.jit(with_backward(causal))(q, k, k), with_backward(dense_causal)(*QKV[:2], QKV[1]))


@pytest.mark.parametrize("names", [("batch", "heads"), ("heads", "batch")])
def test_a_partly_manual_mesh_gathers_nothing(names):
    def layer(x):
        return nn.attention(x, x, x, mask_fn=lambda b, h, i, j: j <= i + h)

    mesh, spec = mesh_of(**dict.fromkeys(names, 2)), P("batch")
    (x,) = spread(mesh, P("batch", "heads"), QKV[0])
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={"batch"})
    assert collectives(mapped, x) == set()
    assert_close(jax.jit(mapped)(x), layer(QKV[0]))


def test_vmap_over_a_sharded_axis():
    arrays = spread(LINE, P("x"), *(x[:, None] for x in QKV))
    assert collectives(with_backward(jax.vmap(causal)), *arrays) == set()
    assert_close(jax.jit(jax.vmap(causal))(*arrays)[:, 0], dense_causal(*QKV))


@pytest.mark.parametrize("platform, backend", [("cuda", "gpu"), ("tpu", "tpu")])
@pytest.mark.slow
def test_ring_lowers_for_accelerators(platform, backend):
    array = jax.ShapeDtypeStruct((1, 2, 2048, 128), jnp.bfloat16)
    kernel = attention.options(mesh=LINE, shard=RING, backend=backend)
    step = jax.jit(with_backward(lambda q, k, v: kernel(q, k, v, 0.1, True)))
    text = step.trace(array, array, array).lower(lowering_platforms=(platform,)).as_text()
    assert "collective_permute" in text and "all_gather" not in text
    assert ("tpu_custom_call" if platform == "tpu" else ".visible .entry intent_") in text


@pytest.mark.parametrize(
    "message, options",
    [
        ("go together", {"mesh": LINE}),
        ("go together", {"shard": RING}),
        ("must be a jax.sharding.Mesh", {"mesh": "x", "shard": RING}),
        ("mapping from shape symbols", {"mesh": LINE, "shard": {"B": 0}}),
        ("no shape symbol 'S'", {"mesh": LINE, "shard": {"S": "x"}}),
        ("puts B on 'data'", {"mesh": LINE, "shard": {"B": "data"}}),
        ("'q' has B = 4, which the 3 devices", {"mesh": THREE, "shard": {"B": "x"}}),
        ("two axes of 'output'", {"mesh": LINE, "shard": {"B": "x", "Q": "x"}}),
        ("must share all their axes", {"mesh": SQUARE, "shard": {"Q": "x", "K": ("x", "y")}}),
        ("cannot be sharded on D", {"mesh": LINE, "shard": {"D": "x"}}),
    ],
)
def test_bad_options(message, options):
    with pytest.raises(IntentError, match=message):
        attention.options(**options)(QKV[0], QKV[0], QKV[0], 1.0, True)


@pytest.mark.slow
@KINDS
def test_an_index_out_of_bounds_stops_no_device_alone(kind):
    @intent.kernel
    def looked_up(table: I.In[I.i32, ("V",)], places: I.In[I.i32, ("N",)], out: I.Out[I.i32, ("N",)]):
        out[:] = table[places[:]]

    mesh, table = mesh_of(kind, x=4), np.arange(8, dtype=np.int32)
    good, bad = spread(mesh, P("x"), np.int32([1, 2, 3, 4]), np.int32([1, 2, 3, 8]))
    plan = intent.parse_plan(str(looked_up.lower(table, np.int32([1, 2, 3, 4]))))
    for kernel in looked_up, looked_up.options(mesh=mesh, shard={"N": "x"}), plan:
        with pytest.raises(intent.IntentError, match="index 8 is out of bounds"):
            kernel(table, bad)
        least = jax.jit(lambda places: kernel(table, places).min())
        assert (least(good), least(bad)) == (1, -(1 << 31))
    by_hand = jax.jit(jax.shard_map(lambda own: looked_up(table, own), mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    assert by_hand(bad).tolist() == [1, 2, 3, -(1 << 31)]
