"""A wrapped function under PyTorch's tracers, modes and transforms, against the same formula in PyTorch."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from intent import IntentError, nn
from intent.torch import programs, wrap

TABLE = jnp.arange(3.0)
ours = wrap(lambda x, y: jnp.sin(x * y) * jnp.exp(x) + TABLE * x)
X, Y = torch.tensor([[0.3, -0.7, 1.1], [0.9, 0.4, -0.2]])


def theirs(x, y):
    return torch.sin(x * y) * torch.exp(x) + torch.arange(3.0) * x


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.y = function, torch.nn.Parameter(Y.clone())

    def forward(self, x):
        return self.function(x, self.y) + x


def total(f):
    return lambda x, y=Y: f(x, y).square().sum()


def leaf(x):
    return x.clone().requires_grad_()


def dual(f):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(X, Y), Y)))


def dual_without_grad(f):
    with torch.no_grad():
        return dual(f)


def forward_over_reverse(f):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(leaf(X), Y)
        return tuple(forward_ad.unpack_dual(torch.autograd.grad(total(f)(x), x)[0]))


def reverse_over_forward(f):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x := leaf(X), t := leaf(Y)), Y)).tangent
    return torch.autograd.grad(tangent.sum(), (x, t))


def third_derivative(f):
    value = f(x := leaf(X), Y)
    for _ in range(3):
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    return value


def stopped_inside_grad(f):
    def partly(x):
        with torch.no_grad():
            fixed = f(x, Y)
        return (fixed * f(x, Y)).sum()

    return func.grad(lambda x: func.grad(partly)(x).sum())(X)


def checkpointed(f, is_reentrant):
    checkpoint(total(f), x := leaf(X), use_reentrant=is_reentrant).backward()
    return x.grad


def changed_in_place(f):
    return torch.autograd.grad(f((x := leaf(X)), Y).mul_(2).sum(), x)


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager")


BATCH = torch.stack([X, Y, X * Y, X + Y])
TRANSFORMS = {
    "dual": dual,
    "dual without grad": dual_without_grad,
    "forward over reverse": forward_over_reverse,
    "reverse over forward": reverse_over_forward,
    "third derivative": third_derivative,
    "stopped inside grad": stopped_inside_grad,
    "changed in place": changed_in_place,
    "checkpoint": lambda f: checkpointed(f, False),
    "reentrant checkpoint": lambda f: checkpointed(f, True),
    "inference mode": lambda f: torch.inference_mode()(f)(leaf(X), Y),
    "autocast": lambda f: torch.autocast("cpu")(f)(X, Y),
    "grad": lambda f: func.grad(total(f), (0, 1))(X, Y),
    "vjp without grad": lambda f: torch.no_grad()(func.vjp(f, X, Y)[1])(Y),
    "jvp": lambda f: func.jvp(f, (X, Y), (Y, X)),
    "vmap": lambda f: func.vmap(f, (1, None))(BATCH.T, Y),
    "nested vmap": lambda f: func.vmap(func.vmap(f, (0, None)), (None, 0))(BATCH, BATCH),
    "backward of vmap": lambda f: torch.autograd.grad(func.vmap(f, (0, None))(BATCH, y := leaf(Y)).sum(), y),
    "vmap of grad": lambda f: func.vmap(func.grad(total(f)))(BATCH),
    "backward of grad": lambda f: torch.autograd.grad(func.grad(total(f))(X, y := leaf(Y)).sum(), y),
    "hessian": lambda f: func.hessian(total(f))(X),
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(total(f)))(X),
    "jacrev twice": lambda f: func.jacrev(func.jacrev(total(f)))(X),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(total(f)))(X),
    "linearize": lambda f: func.linearize(f, X, Y)[1](Y, X),
    "functionalize": lambda f: func.functionalize(f)(X, Y),
    "make_fx of grad": lambda f: make_fx(lambda x, y: func.grad(total(f))(x, y))(X, Y)(Y, X),
    "compile of grad": lambda f: compiled(func.grad(total(f)))(X),
    "compile of vmap": lambda f: compiled(func.vmap(lambda x, y: f(x, y)))(BATCH, BATCH),
    "compile of jvp": lambda f: compiled(lambda x: func.jvp(f, (x, Y), (Y, x)))(X),
    "compile of checkpoint": lambda f: torch.autograd.grad(
        compiled(lambda x: checkpoint(total(f), x, use_reentrant=False))(x := leaf(X)), x
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name):
    assert_close(TRANSFORMS[name](ours), TRANSFORMS[name](theirs))


TRACERS = {
    "make_fx": lambda layer: make_fx(layer)(X),
    "make_fx before dispatch": lambda layer: make_fx(layer, pre_dispatch=True)(X),
    "symbolic make_fx": lambda layer: make_fx(layer, tracing_mode="symbolic", _allow_non_fake_inputs=True)(X),
    "jit.trace": lambda layer: torch.jit.trace(layer, X, check_trace=False),
    "export": lambda layer: torch.export.export(layer, (X,)).module(),
    "strict export": lambda layer: torch.export.export(layer, (X,), strict=True).module(),
    "decomposed export": lambda layer: torch.export.export(layer, (X,)).run_decompositions().module(),
}


@pytest.mark.parametrize("name", TRACERS)
def test_a_recorded_graph_follows_its_input_and_has_derivatives(name):
    graph, expected = TRACERS[name](Layer(ours)), Layer(theirs)
    programs._kept.cache_clear()
    assert_close(graph(Y), expected(Y))
    assert_close(*(torch.autograd.grad(own(x := leaf(Y)).sum(), x) for own in (graph, expected)))
    assert_close(*(dual(lambda x, _: own(x)) for own in (graph, expected)))


def test_a_recorded_graph_refuses_another_shape():
    with pytest.raises(IntentError, match=r"'x' is torch.float32\[4, 3\], but the graph was traced for .*\[3\]"):
        make_fx(Layer(ours))(X)(BATCH)


@pytest.mark.slow
def test_an_exported_graph_refuses_another_process(tmp_path):
    torch.export.save(torch.export.export(Layer(ours), (X,)), path := tmp_path / "layer.pt2")
    script = f"import torch, intent.torch; torch.export.load({str(path)!r}).module()(torch.ones(3))"
    assert (
        "cannot leave its process"
        in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.decode()
    )


def test_modes_see_one_operator():
    seen = []

    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Functions(TorchFunctionMode):
        __torch_function__ = Dispatches.__torch_dispatch__

    with Dispatches():
        found = ours(X, Y)
    assert seen == [torch.ops.intent.call.default]
    with Functions():
        again = ours(X, Y)
    assert seen.count(torch.ops.intent.call.default) == 2
    assert_close((found, again), (theirs(X, Y),) * 2)


@pytest.mark.parametrize(("device", "mode"), [("meta", torch.enable_grad), ("cpu", FakeTensorMode)])
def test_tensors_without_data(device, mode):
    with mode():
        x = torch.ones(4, 3, device=device, requires_grad=True)
        value, place = wrap(lambda x: (x.max(1), x.argmax(0)))(x)
        value.sum().backward()
    assert (value.shape, place.shape, place.dtype, x.grad.shape) == ((4,), (3,), torch.int32, (4, 3))
    assert {own.device.type for own in (value, place, x.grad)} == {device}


def test_a_captured_tensor_is_a_constant_or_refused():
    def captured(x, y):
        return wrap(lambda x: x * jnp.asarray(y))(x)

    assert_close(captured(X, Y), X * Y)
    for use in (
        lambda: captured(X, leaf(Y)),
        lambda: make_fx(captured)(X, Y),
        lambda: dual(lambda x, y: captured(y, x)),
    ):
        with pytest.raises(IntentError, match="pass the tensor as an argument"):
            use()


def test_a_rule_for_reverse_mode_alone_refuses_a_tangent():
    reversal = jax.custom_vjp(lambda x: x)
    reversal.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    assert_close(func.grad(lambda x: wrap(reversal)(x).sum())(X), -torch.ones(3))
    with pytest.raises(TypeError, match="forward-mode"):
        func.jvp(wrap(reversal), (X,), (Y,))


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform", [lambda f, x: func.vmap(func.grad(f))(x), lambda f, x: func.jvp(f, (x[0],), (x[1],))]
)
def test_attention_under_torch_func(transform):
    attention, x = wrap(nn.attention), torch.randn(2, 1, 2, 150, 16, generator=torch.Generator().manual_seed(0))
    found = transform(lambda x: attention(x, x, x, mask_fn=nn.masks.causal()).sin().mean(), x)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = transform(lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True).sin().mean(), x)
    assert_close(found, expected, rtol=1e-4, atol=1e-7)
