"""Which regions the cost model takes. The machine is named, so that the answer is the same on every host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import intent
from benchmarks import formulas
from intent.fusing import weighing
from intent.runtime.call import Derivative
from lowering.backends.native import launcher


def explained(f, shapes, prefer="speed", target="avx512"):
    fused = intent.fuse(f, prefer=prefer, options={"target": target})
    return fused.explain(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


@pytest.mark.parametrize("build", [formulas.cross_entropy, formulas.contrastive, formulas.distillation])
def test_shallow_products_are_taken_and_deep_ones_are_not(build):
    shallow, deep = explained(*build(2048, 64)), explained(*build(4096, 2048))
    assert shallow.plans and not shallow.declined and "taken since the cost model expects" in str(shallow)
    assert not deep.plans and "ms on XLA, with the gradient" in deep.declined[0].reason


def test_memory_is_preferred_on_request_or_where_there_is_much():
    assert "you prefer memory" in str(explained(*formulas.contrastive(4096, 2048), prefer="memory"))
    assert "512 MiB or more" in str(explained(*formulas.contrastive(16384, 2048)))


def test_an_activation_is_fused_only_for_memory():
    layer = (lambda x, up, down: jax.nn.gelu(x @ up) @ down), [(512, 128), (128, 512), (512, 128)]
    assert not explained(*layer).plans and explained(*layer, prefer="memory").plans


def test_what_has_no_gradient_is_weighed_without():
    explanation = explained(lambda x, y: (x @ y.T).argmax(1), [(2048, 64)] * 2)
    assert explanation.plans and "with the gradient" not in str(explanation)


@pytest.mark.slow
def test_only_a_call_that_could_be_differentiated_is_weighed_with_its_gradient():
    f, shapes = formulas.cross_entropy(4096, 640)
    fused, arrays = intent.fuse(f, options={"target": "avx512"}), [jax.ShapeDtypeStruct(x, np.float32) for x in shapes]
    assert "@fused" in fused.lower(*arrays).as_text() and "@fused" not in jax.jit(fused).lower(*arrays).as_text()


def test_a_close_decision_rests_on_the_plan_of_the_gradient(monkeypatch):
    case, seconds = formulas.cross_entropy(4096, 320), weighing._seconds
    assert explained(*case).plans
    monkeypatch.setattr(weighing, "_seconds", lambda call: seconds(call) * (2 if call.final_dtypes else 1))
    assert not explained(*case).plans

    def refuse(*_):
        raise intent.IntentError("there is no gradient")

    monkeypatch.setattr(Derivative, "backward", refuse)
    assert not explained(*case).plans


def test_a_diagonal_is_weighed_against_the_whole_product():
    assert explained(lambda x, y: jnp.diagonal(x @ y.T), [(4096, 2048)] * 2).plans


@pytest.mark.parametrize("width, is_taken", [(16, True), (512, False)])
def test_a_loop_would_compute_in_every_step_what_xla_computes_once(width, is_taken):
    def f(x, y):
        costs = x @ y.T
        return lax.fori_loop(0, 50, lambda _, g: -jax.nn.logsumexp(g - costs, 1), y[:, 0])

    assert bool(explained(f, [(2048, width)] * 2).plans) == is_taken


@pytest.mark.slow
@pytest.mark.parametrize(("target", "length"), [("avx2", 4096), pytest.param("h100", 16384, marks=pytest.mark.one_jax)])
@pytest.mark.parametrize("build", formulas.FORMULAS)
def test_every_formula_is_taken(build, target, length):
    explanation = explained(*build(length, 64), target=target)
    assert explanation.plans and not explanation.declined


@pytest.mark.slow
@pytest.mark.one_jax
def test_a_gpu_takes_few_pairs_only_for_a_clear_gain():
    """On an H100, such a loss took four times as long fused, and causal attention a seventh."""
    assert not explained(*formulas.contrastive(4096, 256), target="h100").plans
    attention = intent.fuse(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True), options={"target": "h100"})
    found = attention.explain(*[jax.ShapeDtypeStruct((1, 2048, 16, 128), jnp.bfloat16)] * 3)
    assert found.plans and "taken since the cost model expects" in str(found)


def test_a_bad_preference():
    with pytest.raises(intent.IntentError, match="'prefer' must be"):
        intent.fuse(jnp.sin, prefer="time")


def test_forces_in_a_periodic_box_are_taken():
    def energy(x):
        squares = ((jnp.mod(x[:, None] - x + 6, 12) - 6) ** 2).sum(-1)
        return jnp.exp(-jnp.sqrt(jnp.where(squares > 0, squares, 1))).sum()

    explanation = explained(jax.grad(energy), [(1331, 3)])
    assert explanation.plans and not explanation.declined


@pytest.mark.parametrize("function, is_taken", [(jnp.exp, True), (jnp.sin, True), (jnp.arctan, False)])
def test_a_gradient_would_call_the_c_library_again_for_each_f64(function, is_taken):
    fused = intent.fuse(lambda x: function(x[:, None] - x).sum(1), options={"target": "avx512"})
    with jax.enable_x64(True):
        assert bool(fused.explain(jax.ShapeDtypeStruct((2048,), np.float64)).plans) == is_taken


def attend(x):
    return jax.nn.softmax(x @ x.T) @ x


def layers(x):
    return lax.scan(lambda x, _: (attend(x), None), attend(attend(x)), length=2)[0]


def scheduled(f, schedule, *shapes):
    fused = intent.fuse(f, options={"target": "avx512", "schedule": schedule})
    return fused.explain(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


@pytest.mark.parametrize("rows, guess, other", [(1024, "kernel", "xla"), (128, "xla", "kernel")])
@pytest.mark.parametrize("number", ["", "#3"])
def test_a_site_is_forced_either_way_and_the_others_keep_their_names(rows, guess, other, number):
    name = f"region:attend[{rows},{rows}]"
    explanation = scheduled(layers, {name + number: other}, (rows, 8))
    expected = dict.fromkeys([name, f"{name}#2", f"{name}#3"], guess) | {name + number: other}
    assert explanation.schedule == expected and len(explanation.plans) == [*expected.values()].count("kernel")
    assert name + number in str(explanation) and "the schedule says so" in str(explanation)
    assert scheduled(layers, expected, (rows, 8)).schedule == expected


@pytest.mark.parametrize("build", [formulas.contrastive, formulas.distillation])
def test_regions_that_share_pairs_are_one_site(build):
    f, shapes = build(1024, 512)
    explanation = scheduled(f, {"region:f[1024,1024]": "kernel"}, *shapes)
    assert explanation.schedule == {"region:f[1024,1024]": "kernel"} and not explanation.declined


def test_a_librarys_site_is_not_named_for_its_caller():
    explanation = scheduled(jax.nn.dot_product_attention, {}, *[(512, 2, 8)] * 3)
    assert [*explanation.schedule] == ["region:dot_product_attention[2,512,512]"]


def returned(x):
    return (s := x @ x.T), s.max(1)


@pytest.mark.parametrize(
    "f, schedule, message",
    [
        (attend, {"region:attend[8,8]": "xla"}, r"'region:attend\[8,8\]' names no site .* region:attend\[512,512\]"),
        (attend, {"region:attend[512,512]": "yes"}, r"'region:attend\[512,512\]' cannot be 'yes'"),
        (returned, {"region:returned[512,512]": "kernel"}, "cannot be 'kernel'; it can be: 'xla'"),
        (attend, ["xla"], "schedule must be a mapping"),
    ],
)
def test_an_entry_that_does_not_fit(f, schedule, message):
    with pytest.raises(intent.IntentError, match=message):
        intent.fuse(f, options={"schedule": schedule})(jnp.ones((512, 8)))


def test_a_kernel_that_was_planned_to_be_weighed_is_compiled_meanwhile(monkeypatch):
    started, x = [], jax.ShapeDtypeStruct((1024, 5), np.float32)
    monkeypatch.setattr(launcher, "_register", lambda text, cpu, name: started.append(name) or name)
    monkeypatch.setattr(weighing.Weights, "is_clear_gain", property(lambda own: not own.is_bound))
    monkeypatch.setattr(weighing.Weights, "is_loss", False)
    for transform, expected in ((jax.jit, []), (jax.grad, ["fused"])):
        jax.eval_shape(transform(intent.fuse(lambda x: jnp.cos(x @ x.T).sum())), x)
        assert started[:1] == expected


def test_pairs_of_short_axes_are_cut_into_blocks_that_fit_a_cache():
    def clashes(x):
        return jnp.sqrt(1 + ((x[:, None, :, None] - x[None, :, None]) ** 2).sum(-1)).sum((0, 2))

    assert explained(clashes, [(192, 14, 3)], "memory").plans[0].scratch_bytes < 1 << 18


def test_triples_are_planned_for_their_own_length():
    def angles(x):
        d = x[:, None] - x
        return jnp.cos(d @ d.mT).sum(2).sum(1)

    assert not any(own.program.buckets for own in explained(angles, [(100, 3)], "memory", None).plans)


@pytest.mark.parametrize(
    "fused, stores_pairs, on_accelerator, ending",
    [
        (0.9, False, False, "with the gradient"),
        (0.9, True, False, "too small a gain to rely on"),
        (0.9, False, True, "too small a gain to rely on"),
        (0.5, False, True, "with the gradient"),
        (0.5, True, True, "too small a gain to rely on"),
        (1.1, False, True, "with the gradient"),
        (np.inf, False, True, "cannot be compiled"),
    ],
)
def test_a_reason_says_what_the_times_do_not(fused, stores_pairs, on_accelerator, ending):
    assert str(weighing.Weights(fused, 1, True, False, stores_pairs, on_accelerator)).endswith(ending)
