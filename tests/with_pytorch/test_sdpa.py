"""`scaled_dot_product_attention` against PyTorch's own, and the attention under it against a formula."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from intent.torch import scaled_dot_product_attention as sdpa
from intent.torch.attention import attention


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
def test_all_that_a_language_model_asks_for():
    queries, keys, offset = 140, 200, 60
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

    close(with_gradients(own, *tensors), with_gradients(formula, *tensors))
