"""Wrapped functions under `torch.compile` with dynamic shapes, and under autocast."""

import types

import jax.numpy as jnp
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from intent import nn
from intent.torch import wrap
from lowering.errors import IntentError


def compiled(function, dynamic=True):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, dynamic=dynamic, fullgraph=True, backend=counter), counter


def test_one_graph_for_sums_and_products_of_lengths():
    def parts(library, x, y):
        return x[1:] * len(x), library.concatenate([x, y]), (x[:, None] * y).reshape(-1), x.sum(0)

    wrapped = wrap(lambda x, y: parts(jnp, x, y))
    function, counter = compiled(lambda x, y: [own + 1 for own in wrapped(x, y)])
    for n, m in (5, 7), (9, 4), (6, 6):
        x, y = torch.randn(n, 3, requires_grad=True), torch.randn(m, 3)
        found, expected = function(x, y), [own + 1 for own in parts(torch, x, y)]
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(own[0].sum() + own[2].sum(), x) for own in (found, expected)))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_a_layer_whose_lengths_become_dynamic_one_by_one():
    function, counter = compiled(wrap(nn.attention), dynamic=None)
    for length in 5, 6, 7:
        tensors = [torch.randn(1, 2, length, 4) for _ in range(3)]
        torch.testing.assert_close(function(*tensors), torch.nn.functional.scaled_dot_product_attention(*tensors))
    assert counter.frame_count == 2


def test_a_shape_that_was_guessed_wrong_compiles_again():
    function, counter = compiled(wrap(lambda x: x[:12]))
    assert [len(function(torch.ones(length))) for length in (4, 9, 30, 40)] == [4, 9, 12, 12]
    assert counter.frame_count == 2


def test_a_backward_pass_keeps_the_setting_of_its_forward_pass():
    settings = types.SimpleNamespace(factor=2.0)
    function, _ = compiled(wrap(lambda x: x * settings.factor))
    x = torch.ones(4, requires_grad=True)
    first = function(x)
    settings.factor = 3.0
    assert function(x)[0] == function(torch.ones(5, requires_grad=True))[0] == 3
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [2] * 4


def test_a_length_that_the_function_refuses_raises_its_own_error():
    torch.compiler.reset()
    function = torch.compile(wrap(lambda x: x.reshape(-1, 2).sum(1)), dynamic=True, backend="aot_eager")
    assert function(torch.ones(6)).tolist() == [2] * 3
    with pytest.raises(TypeError, match="reshape"):
        function(torch.ones(7))


def test_autocast_widens_only_for_a_function_that_refuses_the_mix(mode):
    attention, doubled = wrap(nn.attention), wrap(lambda x: x * 2)
    q, weight = torch.randn(1, 2, 5, 4), torch.eye(4, requires_grad=True)

    def layer(q):
        with torch.autocast("cpu", torch.bfloat16):
            return attention(q, q, q @ weight), doubled(q @ weight)

    output, narrow = mode(layer)(q)
    assert narrow.dtype == torch.bfloat16
    torch.testing.assert_close(output, torch.nn.functional.scaled_dot_product_attention(q, q, q.bfloat16().float()))
    with pytest.raises(IntentError, match="bf16"):
        attention(q, q, q.bfloat16())
