"""`scaled_dot_product_attention` against PyTorch's own, and the attention under it against a formula."""

import ctypes
import gc
import itertools
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from intent.torch import families, threads
from intent.torch import scaled_dot_product_attention as sdpa
from intent.torch.attention import _program_name, attention
from lowering.backends.native import engine
from lowering.errors import IntentError


def theirs(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*args, **kwargs)


def normal(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def with_gradients(function, *tensors, **keywords):
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    output = function(*tensors, **keywords)
    (weights,) = normal(output.shape, dtype=output.dtype)
    return output, *torch.autograd.grad(output, [x for x in tensors if x.requires_grad], weights)


def close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def agree(*tensors, **keywords):
    close(with_gradients(sdpa, *tensors, **keywords), with_gradients(theirs, *tensors, **keywords))


@pytest.mark.slow
def test_causal_grouped_heads_with_a_value_width_of_their_own():
    for queries, keys in (300, 270), (257, 511):
        tensors = normal((3, 4, queries, 16), (3, 2, keys, 16), (3, 1, keys, 24))
        agree(*tensors, is_causal=True, enable_gqa=True, scale=-0.3)


@pytest.mark.slow
def test_a_float_mask_with_its_gradient():
    *tensors, mask = normal((2, 3, 2, 150, 16), (2, 1, 2, 140, 16), (140, 16), (3, 1, 150, 140))
    mask[..., 3, :], mask[..., 5:90] = -torch.inf, -torch.inf
    mask[..., 7, :] = torch.finfo(torch.float32).min
    agree(*tensors, mask)


@pytest.mark.slow
def test_a_boolean_mask_on_transposed_tensors():
    *tensors, noise = normal(*[(2, 200, 2, 16)] * 3, (2, 1, 200, 200))
    mask = noise > 0
    mask[:, :, 9] = False
    tensors = [x.transpose(1, 2) for x in tensors]
    agree(*tensors, mask.expand(2, 2, 200, 200))
    assert sdpa(*tensors, mask).transpose(1, 2).is_contiguous()


@pytest.mark.slow
@pytest.mark.parametrize("queries", [140, 1])
def test_all_that_a_language_model_asks_for(queries):
    keys, offset = 200, 200 - queries
    tensors = normal((2, 4, queries, 16), (2, 2, keys, 16), (2, 2, keys, 16), (4,), (1, 4, 1, keys))
    ids = (torch.arange(keys) // torch.tensor([[70], [110]])) << 33
    valid = (torch.arange(keys) >= torch.tensor([[0], [80]])).long()

    def own(q, k, v, sinks, bias):
        rules = {"causal": True, "offset": offset, "window": (50, None), "segments": (ids[:, offset:], ids)}
        return attention(q, k, v, key_valid=valid, mask=bias, softcap=2.0, sinks=sinks, **rules)

    def formula(q, k, v, sinks, bias):
        i, j = torch.arange(offset, keys)[:, None], torch.arange(keys)
        seen = (j <= i) & (i - 50 <= j) & (ids[:, offset:, None] == ids[:, None]) & (valid[:, None] > 0)
        scores = 2 * torch.tanh(q @ k.repeat_interleave(2, 1).mT / 8) + bias
        scores = [scores.masked_fill(~seen[:, None], -torch.inf), sinks[:, None, None].expand(2, 4, queries, 1)]
        return torch.cat(scores, -1).softmax(-1)[..., :-1] @ v.repeat_interleave(2, 1)

    if queries == 1:
        close(own(*tensors), formula(*tensors))
    else:
        close(with_gradients(own, *tensors), with_gradients(formula, *tensors))


@pytest.fixture
def compilations(monkeypatch):
    """Counts traces by JAX, compilations by XLA, and machine code that is loaded."""
    events, load = [], engine.load
    monkeypatch.setattr(engine, "load", lambda *args: events.append("load") or load(*args))

    def listen(event, seconds, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_generating_compiles_once_and_calls_little_python(compilations):
    q, k, v = normal((2, 6, 1, 16), (2, 2, 300, 16), (2, 2, 300, 24))
    for length in range(1, 300):
        cache = [x[:, :, :length].contiguous() for x in (k, v)]
        output = sdpa(q, *cache, enable_gqa=True)
        if length % 32 < 2:
            close(output, theirs(q, *cache, enable_gqa=True))
        assert bool(compilations) == (length == 1)
        compilations.clear()
    assert python_calls(lambda: sdpa(q, k, v, enable_gqa=True)) <= 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_query_sees_nothing_past_the_length_of_a_cache(dtype):
    q, k, v, noise = normal((3, 4, 1, 64), (3, 4, 1100, 64), (1, 4, 1100, 64), (3, 4, 1, 900), dtype=dtype)
    k[:, :, 900:], v[:, :, 900:], noise[1, 2] = torch.nan, torch.inf, -1
    tensors = q, k[:, :, :900], v[:, :, :900], noise > 0 if dtype == torch.float32 else noise
    close(sdpa(*tensors), theirs(*tensors), 2e-5 if dtype == torch.float32 else 1e-2)


def test_one_query_reads_nothing_past_the_end_of_a_tensor():
    memory, size = mmap.mmap(-1, 64 * mmap.PAGESIZE), 63 * mmap.PAGESIZE
    whole = torch.frombuffer(memory, dtype=torch.float32)[: size // 4].normal_()
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    (q,) = normal((2, 6, 1, 16))
    for length in 1, 63, 171, 257, 511:
        k, v = (whole[-4 * length * width :].view(2, 2, length, width) for width in (16, 24))
        close(sdpa(q, k, v, enable_gqa=True), theirs(q, k, v, enable_gqa=True))
    whole[-1] = torch.inf  # a result that is not finite is computed again, over the whole bucket
    close(sdpa(q, k, v, enable_gqa=True)[0], theirs(q, k, v, enable_gqa=True)[0])


SMALL = (1, 2, 5, 4), (1, 2, 7, 4), (1, 2, 7, 4)


@pytest.mark.slow
def test_a_new_length_is_neither_traced_nor_compiled_nor_kept(compilations):
    def step(queries, keys):
        return with_gradients(sdpa, *normal((1, 2, queries, 4), *[(1, 2, keys, 4)] * 2))

    step(5, 7)
    compilations.clear()
    gc.collect()
    before = len(gc.get_objects())
    for queries, keys in itertools.product(range(2, 65, 4), range(0, 65, 4)):
        step(queries, keys)
    gc.collect()
    assert not compilations and len(gc.get_objects()) - before < 100


def test_a_long_sequence_is_read_in_place_and_a_new_one_compiles_nothing(compilations, monkeypatch):
    def step(sequences, queries, keys):
        agree(*normal((sequences, 2, queries, 8), *[(sequences, 2, keys, 8)] * 2), is_causal=True)

    step(3, 129, 200)
    compilations.clear()
    for lengths in (4, 256, 256), (3, 255, 129):
        step(*lengths)
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    step(4, 131, 170)
    tensors = [x.requires_grad_() for x in normal(*[(3, 2, 130, 8)] * 3)]
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.autograd.grad(sdpa(*tensors, is_causal=True), tensors, tensors[0].detach())
    copies = [event for event in profile.events() if event.name == "aten::copy_" and len(event.input_shapes[0]) == 4]
    assert not compilations and not copies


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jvp", "backward of vmap", "batched backward"])
def test_transforms_of_a_long_sequence(name):
    q, k, v = normal((1, 2, 70, 4), *[(1, 2, 99, 4)] * 2)
    close(*(TRANSFORMS[name](lambda q: f(q, k, v), q) for f in (sdpa, theirs)), 1e-4)


def test_a_recorded_graph_refuses_lengths_that_disagree():
    q, k, v = (x.transpose(1, 2) for x in normal(*[(1, 70, 2, 4)] * 3))
    with pytest.raises(IntentError, match=r"'value' has the shape .*, but K is 70"):
        make_fx(lambda q, k, v: sdpa(q, k, v))(q, k, v)(q, k, v[:, :, :69])


@pytest.mark.slow
@pytest.mark.parametrize("queries, keys", [(0, 7), (5, 0), (0, 0), (64, 64), (2, 1)])
def test_lengths_at_the_ends_of_a_bucket(queries, keys):
    agree(*normal((1, 2, queries, 4), *[(1, 2, keys, 4)] * 2))


@pytest.mark.parametrize("shape", [(0, 2, 5, 4), (1, 0, 5, 4), (5, 0)])
def test_other_empty_axes(shape):
    tensors = normal(shape, shape, (*shape[:-1], 4))
    close(sdpa(*tensors), theirs(*tensors, scale=1.0))


@pytest.mark.slow
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-12), (torch.float16, 4e-3)])
def test_other_floats(dtype, tolerance):
    for queries in 130, 1:
        tensors = normal((2, queries, 8), *[(2, 130, 8)] * 2, dtype=dtype)
        close(sdpa(*tensors, scale=0.3), theirs(*tensors, scale=0.3), tolerance)


@pytest.mark.slow
def test_autocast(mode):
    q, k, v, mask = normal(*SMALL, (5, 7))

    def under_autocast(function):
        return torch.autocast("cpu", torch.bfloat16)(lambda q, k, v: function(q, k, v.bfloat16(), mask))

    found = with_gradients(mode(under_autocast(sdpa)), q, k, v)
    assert found[0].dtype == torch.bfloat16
    close(found, with_gradients(under_autocast(theirs), q, k, v), 3e-2)


@pytest.mark.slow
def test_dropout_follows_the_seed_and_its_gradient_drops_the_same_pairs():
    q, k = normal(*[(2, 2, 100, 8)] * 2)
    v, weights = torch.eye(100).requires_grad_(), (q @ k.mT * 8**-0.5).softmax(-1)
    torch.manual_seed(1)
    first, second = sdpa(q, k, v, dropout_p=0.25), sdpa(q, k, v, dropout_p=0.25)
    torch.manual_seed(1)
    assert torch.equal(sdpa(q, k, v, dropout_p=0.25), first) and not torch.equal(first, second)
    kept = first != 0
    assert abs(kept.float().mean() - 0.75) < 0.01 and not torch.equal(kept[0, 0], kept[1, 1])
    close(first, weights * kept / 0.75)
    close(torch.autograd.grad(first.sum(), v)[0][:, 0], first.sum((0, 1, 2)))
    assert not sdpa(q, k, v, dropout_p=1.0).any()


def double_backward(f, q):
    (slope,) = torch.autograd.grad(f(q := q.clone().requires_grad_()).square().sum(), q, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), q)


def forward_mode(f, q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(q, q.cos()))).tangent


def batched_backward(f, q):
    output = f(q := q.clone().requires_grad_())
    return torch.vmap(lambda x: torch.autograd.grad(output, q, x))(torch.stack([output, output.cos()]).detach())


TRANSFORMS = {
    "jvp": lambda f, q: torch.func.jvp(f, (q,), (q.cos(),)),
    "forward mode": forward_mode,
    "vmap of grad": lambda f, q: torch.vmap(torch.func.grad(lambda x: f(x).square().sum()), 1)(torch.stack([q, -q], 1)),
    "backward of vmap": lambda f, q: with_gradients(torch.vmap(f), torch.stack([q, -q])),
    "jacrev": lambda f, q: torch.func.jacrev(f)(q),
    "jacfwd": lambda f, q: torch.func.jacfwd(f)(q),
    "hessian": lambda f, q: torch.func.hessian(lambda x: f(x).square().sum())(q),
    "batched backward": batched_backward,
    "double backward": double_backward,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    q, k, v = normal(*SMALL)
    close(*(TRANSFORMS[name](lambda q: f(q, k, v), q) for f in (sdpa, theirs)))


@pytest.mark.slow
def test_one_graph_for_all_lengths():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *x: sdpa(*x) * 2, dynamic=True, fullgraph=True, backend=counter)
    for queries, keys in (5, 7), (9, 9), (64, 33), (6, 60):
        tensors = normal((1, 2, queries, 4), *[(1, 2, keys, 4)] * 2)
        close(with_gradients(compiled, *tensors), with_gradients(lambda *x: theirs(*x) * 2, *tensors))
    assert counter.frame_count == 1


def test_a_recorded_graph_takes_its_lengths_from_its_tensors():
    graph = make_fx(lambda q, k, v: sdpa(q, k, v))(*normal(*SMALL))
    for queries in 9, 1:
        tensors = normal((1, 2, queries, 4), *[(1, 2, 30, 4)] * 2)
        close(graph(*tensors), theirs(*tensors))


class Attention(torch.nn.Module):
    def forward(self, query, key, value, mask):
        return sdpa(query, key, value, mask)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("record", [
    lambda inputs: make_fx(Attention())(*inputs),
    lambda inputs: torch.jit.trace(Attention(), inputs, check_trace=False),
    lambda inputs: torch.export.export(Attention(), inputs).module(),
    lambda inputs: torch.export.export(Attention(), inputs, strict=True).module(),
    lambda inputs: (graph := torch.compile(Attention(), fullgraph=True, backend="aot_eager"), graph(*inputs))[0],
], ids=["make_fx", "traced", "exported", "strictly exported", "compiled"])  # fmt: skip
def test_a_graph_that_was_recorded_with_an_expanded_mask_reads_all_of_another(record):
    *tensors, scores = normal(*SMALL, (5, 7))
    graph = record((*tensors, torch.ones(7, dtype=torch.bool).expand(5, 7)))
    close(graph(*tensors, scores > -0.5), theirs(*tensors, scores > -0.5))


@pytest.mark.parametrize("strides", [(0, 0, 4, 1), (3, 5, 4, 1), (4, 3000, 4, 1), (1, 1, 1, 1)])
def test_one_query_over_a_cache_that_overlaps_itself(strides):
    query, memory = normal((3, 2, 1, 4), (4000,))
    cache = memory.as_strided((3, 2, 9, 4), strides, 1)
    close(sdpa(query, cache, cache), theirs(query, cache, cache))


def test_one_query_over_zeros_that_have_no_memory():
    query, value = normal((3, 2, 1, 4), (3, 2, 9, 4))
    (key,) = torch.autograd.grad(value.requires_grad_().sgn().sum(), value)
    assert key._is_zerotensor()
    close(sdpa(query, key, value.detach()), value.mean(2, keepdim=True))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"key": torch.ones(1, 2, 7, 4, device="meta")}, "'key' is on meta, but 'query' is on cpu"),
        ({"attn_mask": torch.ones(5, 7, device="meta")}, "'attn_mask' is on meta, but 'query' is on cpu"),
        ({"query": torch.ones(1, 4, 5, 4)}, "pass enable_gqa=True"),
        ({"query": torch.ones(1, 3, 5, 4), "enable_gqa": True}, "3 heads, which is no multiple of the 2 of 'key'"),
        ({"query": torch.ones(4)}, "'query' must have the shape"),
        ({"query": torch.ones(1, 2, 5, 4).long()}, "'query' must hold floats"),
        ({"key": torch.ones(1, 2, 7, 3)}, "'key' has the width 3"),
        ({"value": torch.ones(1, 2, 6, 4)}, "'value' has the length 6"),
        ({"value": torch.ones(1, 2, 7, 4).half()}, "'value' holds torch.float16"),
        ({"value": None}, "'value' is a NoneType"),
        ({"attn_mask": torch.ones(5, 6)}, "'attn_mask' has the shape"),
        ({"attn_mask": torch.ones(5, 7).long()}, "'attn_mask' must hold"),
        ({"attn_mask": causal_lower_right(5, 6)}, "'attn_mask' is for 5 queries and 6 keys, but there are 5 and 7"),
        ({"dropout_p": 1.5}, "'dropout_p' must be"),
        ({"scale": "half"}, "'scale' must be"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(IntentError, match=message):
        sdpa(**dict(zip(["query", "key", "value"], normal(*SMALL))) | change)


def test_meta_tensors():
    assert sdpa(*(x.to("meta") for x in normal(*SMALL))).shape == (1, 2, 5, 4)


def test_one_query_over_a_cache_that_threads_share(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    tensors = normal((2, 8, 1, 64), *[(2, 4, 2000, 64)] * 2)
    close(sdpa(*tensors, enable_gqa=True), theirs(*tensors, enable_gqa=True))


@pytest.mark.slow
def test_an_expanded_float_mask_is_not_copied_unless_it_has_a_gradient(monkeypatch):
    *tensors, row = normal(*SMALL, (7,))
    agree(*tensors, row.expand(1, 2, 5, 7))
    monkeypatch.setattr("intent.torch.sdpa.attention", lambda *_, mask, **__: mask)
    assert sdpa(*tensors, row.expand(1, 2, 5, 7)).shape == (1, 1, 1, 7)


@pytest.mark.parametrize("queries", [5, 1])
def test_a_causal_bias_is_read_as_its_triangle(queries, mode):
    tensors, seen = normal((1, 2, queries, 4), *SMALL[1:]), torch.ones(queries, 7, dtype=torch.bool)
    for bias, diagonal in (causal_upper_left, 0), (causal_lower_right, 7 - queries):
        close(mode(sdpa)(*tensors, bias(queries, 7)), theirs(*tensors, seen.tril(diagonal)))
    close(sdpa(*tensors, causal_lower_right(queries, 7), is_causal=True), theirs(*tensors, seen.tril()))


def test_threads_that_start_at_once_name_one_program(monkeypatch):
    """A name does not keep its program alive."""
    both, register = threading.Barrier(2, timeout=10), families.register
    monkeypatch.setattr(families, "register", lambda program: (both.wait(), register(program))[1])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: _program_name("cpu", ("new",), (False,) * 3, False, False, False), range(2))
    assert first == second
