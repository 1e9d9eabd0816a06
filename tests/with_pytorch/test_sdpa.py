"""`scaled_dot_product_attention` against PyTorch's own, and the attention under it against a formula."""

import ctypes
import mmap
import sys

import jax
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from intent.torch import scaled_dot_product_attention as sdpa
from intent.torch.attention import attention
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
        close(sdpa(q, *cache, enable_gqa=True), theirs(q, *cache, enable_gqa=True))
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
