"""`intent.torch.wrap`, against PyTorch's own functions."""

import collections
import copy
import pathlib
import re
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import intent
import intent.language as I
from intent import IntentError, nn
from intent.torch import wrap
from intent.torch.exchange import as_array

attention = wrap(nn.attention)


def causal(b, h, i, j):
    return i >= j


def with_gradients(function, *tensors):
    inputs = [x.detach().requires_grad_() for x in tensors]
    result = function(*inputs)
    return result, torch.autograd.grad(result.float().sin().sum(), inputs)


@intent.kernel
def scaled_norms(x: I.In["T", ("M", "N")], norms: I.Out["T", ("M",)], best: I.Out[I.i32, ("M",)], scale: I.f32):
    norms[:] = I.cast(I.sqrt((x * x).sum(1)) * scale, x.dtype)
    best[:] = x.argmax(1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
def test_attention_on_strided_tensors(mode, dtype, tolerance):
    q, k, v = torch.randn(3, 2, 300, 4, 32).to(dtype).transpose(2, 3)
    found = with_gradients(mode(lambda *x: attention(*x, mask_fn=causal)), q, k, v)
    expected = with_gradients(
        lambda *x: functional.scaled_dot_product_attention(*(own.float() for own in x), is_causal=True).to(dtype),
        q,
        k,
        v,
    )
    assert_close(found, expected, rtol=tolerance, atol=tolerance * 2)


def test_a_kernel_with_an_integer_result_and_changing_static_values_and_shapes(mode):
    function = mode(wrap(scaled_norms))
    for rows, scale in [(5, 2.0), (5, 3.0), (7, 3.0), (9, 4)]:
        x = torch.randn(rows, 40, requires_grad=True)
        norms, best = function(x, scale=scale)
        assert_close(norms, x.norm(dim=1) * scale)
        assert_close(torch.autograd.grad(norms.sum(), x)[0], functional.normalize(x) * scale)
        assert best.tolist() == x.argmax(1).tolist() and not best.requires_grad


def test_inductor_and_one_tensor_given_three_times():
    found = with_gradients(
        torch.compile(lambda x: attention(x, x, x * 2).relu(), fullgraph=True), x := torch.randn(1, 2, 70, 16)
    )
    expected = with_gradients(lambda x: functional.scaled_dot_product_attention(x, x, x * 2).relu(), x)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_static_functions_and_wrapped_functions_are_told_apart(mode):
    def times(factor):
        return lambda x: x * factor

    applied, x = mode(wrap(lambda x, function: function(x))), torch.ones(2)
    assert [applied(x, times(factor))[0].item() for factor in (2, 3, 2.5)] == [2, 3, 2.5]
    assert [mode(wrap(times(factor)))(x)[0].item() for factor in range(12)] == list(range(12))
    through = mode(lambda function, x: function(x))
    assert [through(wrap(times(factor)), x)[0].item() for factor in (2, 3)] == [2, 3]


def test_nested_arguments_and_results(mode):
    Pair = collections.namedtuple("Pair", ["total", "unused"])
    function = wrap(lambda weights, labels, name: {name: Pair(weights["b"][0][labels].sum(), weights["a"] * 2), "n": 3})
    a, b = torch.ones(2, requires_grad=True), torch.arange(4.0, requires_grad=True)
    result = mode(function)({"b": [b], "a": a}, torch.tensor([3, 3, 1]), "loss")
    result["loss"].total.backward()
    assert (result["loss"].total.item(), result["n"]) == (7, 3)
    assert (a.grad.tolist(), b.grad.tolist()) == ([0, 0], [0, 1, 0, 2])


def test_captured_arrays_and_random_keys_in_the_backward_pass(mode):
    table = jnp.arange(6.0)

    @jax.checkpoint
    def dropped(x, key):
        return jnp.sin(x) * jax.random.bernoulli(key, shape=x.shape) * table

    x = torch.randn(6)
    found, (gradient,) = with_gradients(mode(wrap(lambda x: dropped(x, jax.random.key(1)))), x)
    assert_close(gradient, found.cos() * found / x.tan())


def test_doubles_and_second_derivatives():
    function, x = wrap(lambda x, y: jnp.tanh(x @ y)), torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, tuple(x)) and torch.autograd.gradgradcheck(function, tuple(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_contiguous_tensor_is_not_copied(dtype):
    x, seen = torch.ones(1 << 16, dtype=dtype, requires_grad=True), []
    assert jax.device_put(as_array(x)).unsafe_buffer_pointer() == x.data_ptr()
    with torch.autograd.graph.saved_tensors_hooks(lambda own: seen.append(own) or own, lambda own: own):
        wrap(lambda x: x * x)(x)
    assert {own.data_ptr() for own in seen} == {x.data_ptr()}


def test_results_share_no_memory_with_inputs_constants_or_residuals():
    table, x = jnp.ones(3), torch.zeros(3, requires_grad=True)
    function = wrap(lambda x: (x, table, jnp.exp(x), y := x + 1, y))
    same, constant, exponential, first, second = function(x)
    for result in (same, constant, exponential, first):
        result.detach().add_(5)
    exponential.sum().backward()
    assert [own.tolist() for own in (x, function(x)[1], x.grad, second)] == [[0] * 3, [1] * 3, [1] * 3, [1] * 3]


def test_changing_an_input_before_the_backward_pass_is_caught():
    y = torch.ones(3, requires_grad=True) * 2
    result = wrap(jnp.square)(y)
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_views_scalars_and_empty_tensors():
    double, x = wrap(lambda x: x * 2), torch.arange(9.0)
    for view in (x[1:], x[::2], x[3], x[:0], x[:1].expand(4, 3), x.bfloat16()[3], x.to(torch.float8_e5m2)):
        assert_close(double(view).float(), view.float() * 2)
    assert_close(copy.deepcopy(double)(x), x * 2)


def test_bad_arguments_are_named():
    q = torch.ones(1, 1, 4, 8)
    with pytest.raises(IntentError, match="'k' is on meta, but 'q' is on cpu"):
        attention(q, q.to("meta"), q)
    with pytest.raises(IntentError, match=r"'operands\[0\]' is a nested tensor"):
        attention(q, q, q, operands=[torch.nested.as_nested_tensor([q[0, 0]], layout=torch.jagged)])
    with pytest.raises(IntentError, match="'x' is complex"):
        wrap(lambda x: x + 1)(torch.ones(3, dtype=torch.complex64, requires_grad=True))
    with pytest.raises(IntentError, match=r"'x' is a Proxy.*use torch\.export"):
        torch.fx.symbolic_trace(lambda x: wrap(lambda x: x + 1)(x))
    with pytest.raises(IntentError, match="'x' is a sparse"):
        wrap(lambda x: x + 1)(torch.ones(3).to_sparse())


def test_a_tensor_at_the_wrong_door_points_to_wrap():
    x = torch.ones(1, 1, 4, 8, requires_grad=True)
    calls = [
        lambda: scaled_norms(x[0, 0], 1.0),
        lambda: scaled_norms(np.ones((2, 2), np.float32), x.sum()),
        lambda: nn.attention(x, x, x),
        lambda: intent.ops.softmax(x),
    ]
    for call in calls:
        with pytest.raises(IntentError, match=r"a PyTorch tensor: call through intent\.torch\.wrap"):
            call()


@pytest.mark.parametrize(
    "use", [torch.exp, functional.relu, torch.nn.Linear(3, 3), lambda x: torch.ones(3) * x, lambda x: x * torch.ones(3)]
)
def test_pytorch_inside_a_kernel(use):
    @intent.kernel
    def kernel(x: I.In[I.f32, (3,)], out: I.Out[I.f32, (3,)]):
        out[:] = use(x[:])

    with pytest.raises(IntentError, match=r"PyTorch.*intent\.torch\.wrap") as caught:
        kernel(np.ones(3, np.float32))
    assert caught.value.source.file == __file__


def test_only_intent_torch_imports_pytorch():
    program = "from intent import *; import intent, sys; assert 'torch' not in sys.modules; intent.torch.wrap"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_two_calls_in_one_graph(mode):
    split, join = wrap(lambda x: {"low": x[:2], "high": x[2:]}), wrap(lambda low, high: low * high)
    assert mode(lambda x: join(**split(x)))(torch.arange(4.0)).tolist() == [0, 3]


@pytest.mark.parametrize("page", ["README.md", "docs/torch.md"])
def test_the_manual(page, tmp_path):
    """The README marks as `py` the block that needs PyTorch."""
    text = (pathlib.Path(__file__).parents[2] / page).read_text()
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"^```py\w*\n(.*?)^```", text, re.DOTALL | re.MULTILINE)))
    assert isinstance(runpy.run_path(str(tmp_path / "page.py"))["q"], torch.Tensor)
