"""What selects a wrapped function's program, what it takes and gives, and where it can go."""

import collections
import copy
import dataclasses
import functools
import gc
import io
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import intent
import intent.language as I
from intent import IntentError, nn, ops
from intent.torch import programs, wrap

FACTOR = 2.0
attention = wrap(nn.attention)


@wrap
def squared(x):
    return x * x


applied = wrap(lambda x, function: function(x))


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.bound = 2.0, wrap(self.times)

    def times(self, x):
        return x * self.factor

    @wrap
    def decorated(self, x):
        return x * self.factor

    def forward(self, x):
        ways = self.times, lambda x: x * self.factor, functools.partial(Scaled.times, self)
        return torch.stack([self.bound(x), self.decorated(x), *(applied(x, way) for way in ways)])


def test_a_changed_global_cell_or_array(mode, monkeypatch):
    cell, host, device = 1.0, np.ones(2), jnp.ones(2)
    function, x = mode(wrap(lambda x: x * FACTOR * cell * host * device)), torch.ones(2)
    found = [function(x)]
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    found.append(function(x))
    cell = 5.0
    found.append(function(x))
    host[0] = 7
    found.append(function(x))
    device = device * 2
    assert [own[0].item() for own in (*found, function(x))] == [2, 3, 15, 105, 210]


@pytest.mark.parametrize("inside", [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: jax.nn.relu(f(x))])
def test_an_array_that_is_changed_in_place_between_steps(mode, inside):
    table, x = np.ones(2), torch.ones(2, requires_grad=True)
    function, results = mode(wrap(lambda x: inside(lambda x: x * table)(x))), []
    for table[:] in (2, 3, 4):
        results.append(function(x).sum())
        assert torch.autograd.grad(results[-1], x)[0].tolist() == table.tolist()


def test_an_attribute_that_hides_a_default(mode):
    function, box = mode(wrap(lambda box: box.value * box.extra)), Plain(torch.ones(()))
    assert function(box).item() == 1
    object.__setattr__(box, "extra", 4)
    assert function(box).item() == 4


def test_a_changed_attribute(mode):
    function = mode(layer := Scaled())
    for layer.factor in (2.0, 3.0, 2.0):
        assert function(torch.ones(())).tolist() == [layer.factor] * 5


def test_a_changed_rule_for_the_gradient(mode):
    reversal = jax.custom_vjp(lambda x: x)
    reversal.defvjp(lambda x: (x, None), lambda _, cotangent: (-strength * cotangent,))
    function, x = mode(wrap(reversal)), torch.ones((), requires_grad=True)
    for strength in (1, 2):
        assert torch.autograd.grad(function(x), x)[0].item() == -strength


def test_the_backward_pass_keeps_what_the_forward_pass_read():
    table, x = np.ones(2, np.float32), torch.ones(2, requires_grad=True)
    result = wrap(lambda x: x * table)(x)
    table[:] = 5
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1, 1]


def test_an_assignment_just_before_a_compiled_call(monkeypatch):
    monkeypatch.setitem(globals(), "FACTOR", 1.0)
    layer, table, cell, unread = Scaled(), {"factor": 1.0}, 1.0, []

    def attribute(x):
        layer.factor += 1
        return layer.bound(x) / 3 * 2

    def item(x):
        table["factor"] += 1
        return applied(x, lambda x: x * table["factor"])

    def variable(x):
        global FACTOR
        FACTOR += 1
        return applied(x, lambda x: x * FACTOR)

    def closure(x):
        nonlocal cell
        cell += 1
        return reads_cell(x)

    def tensor(x):
        count.add_(1)
        return applied(x, lambda x: x * float(holder.count))

    def array(x):
        holder.table[:] = 2
        return applied(x, lambda x: x * holder.table[0])

    def unrelated(x):
        unread.append(1)
        return applied(x * count / 2, lambda x: x * float(holder.count))

    holder = types.SimpleNamespace(count=(count := torch.ones(())), table=np.ones(1))
    reads_cell = wrap(lambda x: x * cell)
    for function in (attribute, item, variable, closure, tensor, array, unrelated):
        torch.compiler.reset()
        assert torch.compile(function, backend="eager", fullgraph=function is unrelated)(torch.ones(())).item() == 2


@pytest.mark.slow
def test_a_mask_that_reads_a_setting(mode):
    (q, k, v), settings, i = torch.randn(3, 1, 1, 64, 16), types.SimpleNamespace(), torch.arange(64)

    def near(b, h, i, j):
        return (j <= i) & (i - j < settings.window)

    function = mode(lambda *x: attention(*x, mask_fn=near))
    for settings.window in (4, 32):
        assert_close(function(q, k, v), functional.scaled_dot_product_attention(q, k, v, near(0, 0, i[:, None], i)))


def test_a_ready_mask(mode):
    ready, v = nn.masks.causal(), torch.arange(1.0, 5.0).reshape(1, 1, 4, 1)
    for function in (
        lambda q: attention(q, q, v, mask_fn=ready),
        lambda q: attention(q, q, v, mask_fn=nn.masks.causal()),
    ):
        assert mode(function)(torch.zeros(1, 1, 4, 2)).flatten().tolist() == [1, 1.5, 2, 2.5]


@intent.kernel
def shifted(x: I.In[I.f32, (3,)], out: I.Out[I.f32, (3,)], by: I.i32):
    out[:] = x[:] + by


def test_equal_functions_that_are_made_anew_neither_compile_nor_stay():
    def step(number):
        @intent.kernel
        def doubled(x: I.In[I.f32, (3,)], out: I.Out[I.f32, (3,)]):
            out[:] = x[:] * 2

        def function(x, by):
            inner = jax.checkpoint(lambda x: jax.lax.scan(lambda total, own: (total + own, total), x[0], x)[1])
            return jax.nn.relu(jax.jit(lambda x: doubled(inner(x)))(shifted(x, by))) * table

        table, x = jnp.full(3, float(number)), torch.ones(3, requires_grad=True)
        wrap(function)(x, torch.tensor(1)).sum().backward()
        assert x.grad.tolist() == [10 * number, 2 * number, 0]
        return weakref.ref(function), weakref.ref(table)

    step(1)
    before = programs._compiled.cache_info().misses
    references = [*step(2), *step(3)]
    gc.collect()
    assert programs._compiled.cache_info().misses == before and [own() for own in references] == [None] * 4


def test_constants_that_are_equal_but_differ():
    found = [wrap(lambda x: 1 / (x * zero))(torch.ones(())).item() for zero in (0.0, -0.0)]
    assert found == [np.inf, -np.inf]


@dataclasses.dataclass(frozen=True)
class Plain:
    value: object
    scale: float = 2.0
    extra = 1


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object
    scale: float = 2.0


class Box:
    def __init__(self, value, scale=2.0):
        self.value, self.scale = value, scale


class OfJax(Box):
    pass


class OfPyTorch(Box):
    pass


jax.tree_util.register_pytree_node(OfJax, lambda x: ([x.value], x.scale), lambda scale, values: OfJax(*values, scale))
torch.utils._pytree.register_pytree_node(
    OfPyTorch, lambda x: ([x.value], x.scale), lambda values, scale: OfPyTorch(*values, scale)
)


@pytest.mark.parametrize("kind", [Plain, Slotted, OfJax, OfPyTorch])
def test_pytrees(mode, kind):
    function = wrap(lambda box: kind(value=box.value["x"] * box.value["table"] * box.scale, scale=box.scale + 1))
    x, table = torch.ones(2, requires_grad=True), jnp.arange(2.0)
    for scale in (2.0, 3.0):
        box = mode(function)(kind(value=collections.OrderedDict(x=x, table=table), scale=scale))
        assert (type(box), box.value.tolist(), box.scale) == (kind, [0, scale], scale + 1)
    inside = mode(lambda x: function(kind(value={"x": x, "table": table}, scale=5.0)).value)(x)
    assert torch.autograd.grad(inside.sum(), x)[0].tolist() == [0, 5]


@pytest.mark.slow
def test_quantised_weights_of_arrays_or_tensors(mode):
    linear, x = mode(wrap(ops.quantized_linear)), torch.ones(2, 32)
    for weights in (ops.quantize_weights(jnp.ones((4, 32))), wrap(ops.quantize_weights)(torch.ones(4, 32))):
        assert_close(linear(x, weights), torch.full((2, 4), 32.0))


def test_a_namespace(mode):
    function = mode(wrap(lambda box: box.value * box.scale))
    assert function(types.SimpleNamespace(value=torch.ones(()), scale=3)).item() == 3


def test_a_result_that_is_no_pytree():
    with pytest.raises(IntentError, match="a result is a Box that holds arrays"):
        wrap(lambda x: [Box(x)])(torch.ones(()))


class Batch(dict):
    def __init__(self, x, scale):
        super().__init__(x=x)
        self.scale = scale

    def scaled(self):
        return self["x"] * self.scale


class Ordered(collections.OrderedDict):
    pass


class Defaults(collections.defaultdict):
    pass


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def test_a_subclass_of_dict_keeps_its_type_and_its_attributes(mode):
    x, scale = torch.arange(3.0), torch.tensor(2.0)
    found = mode(wrap(lambda batch: Batch(batch.scaled(), 5)))(Batch(x, scale))
    assert type(found) is Batch
    assert_close(found.scaled(), 10 * x)


@pytest.mark.parametrize(
    "make, use",
    [
        (lambda x: Ordered(b=x, a=-x), lambda own: own.popitem(last=False)[1]),
        (lambda x: Defaults(float, x=x), lambda own: own["x"] + own["absent"]),
        (lambda x: Attributes(x=x), lambda own: own.x),
    ],
)
def test_other_subclasses_of_dict(make, use, mode):
    x = torch.arange(3.0)
    assert_close((mode(wrap(use))(make(x)), use(wrap(make)(x))), (x, x))


def test_one_wrapped_function_calls_another():
    assert wrap(lambda x: squared(x) + 1)(torch.tensor(3.0)).item() == 10


def test_64_bits_are_kept(mode):
    counts, large = torch.tensor([10**9] * 3), torch.tensor([(1 << 62) + 1])
    assert_close(mode(wrap(jnp.sum))(counts), counts.sum())
    assert_close(mode(wrap(lambda x: x + 2))(large), large + 2)
    assert mode(wrap(lambda x: x + 2.0**-40))(torch.ones((), dtype=torch.float64)).item() == 1 + 2.0**-40


def test_64_bit_integers_make_no_doubles():
    x, labels = torch.ones(2, 3, requires_grad=True), torch.tensor([2, 0])
    found = wrap(lambda x, labels: x * jax.nn.one_hot(labels, 3))(x, labels)
    assert_close((found, *torch.autograd.grad(found.sum(), x)), (functional.one_hot(labels).float(),) * 2)


def test_a_kernel_that_declares_32_bits():
    @wrap
    @intent.kernel
    def copied(x: I.In[I.i32, (1,)], out: I.Out[I.i32, (1,)]):
        out[:] = x[:]

    assert copied(torch.tensor([7])).item() == 7
    with pytest.raises(IntentError, match="'x' holds an integer of more than 32 bits"):
        copied(torch.tensor([1 << 40]))


def test_an_unused_result_has_no_cotangent(mode):
    both, x = wrap(lambda x: (x * x, jnp.sqrt(x * x))), torch.tensor([0.0, 2.0], requires_grad=True)
    assert torch.autograd.grad(mode(lambda x: both(x)[0])(x).sum(), x)[0].tolist() == [0, 4]
    assert torch.autograd.grad(both(x)[0].sum(), x, create_graph=True)[0].tolist() == [0, 4]


def test_an_input_without_a_tangent_is_not_differentiated():
    function, zero = wrap(lambda x, y: x + jnp.sqrt(y)), torch.zeros(())
    assert torch.func.jvp(lambda x: function(x, zero), (zero,), (zero + 1,))[1].item() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_result_may_be_changed_in_place(dtype):
    x = torch.ones(2, dtype=dtype, requires_grad=True)
    assert torch.autograd.grad(squared(x).mul_(3).sum(), x)[0].tolist() == [6, 6]


def test_numbers_and_lengths_in_a_dynamic_graph_have_their_values():
    torch.compiler.reset()
    function = torch.compile(
        lambda x: applied(x, lambda y: y * len(y)), dynamic=True, fullgraph=True, backend="aot_eager"
    )
    scaled = torch.compile(wrap(jnp.multiply), dynamic=True, fullgraph=True, backend="aot_eager")
    assert [scaled(torch.ones(2), factor).sum().item() for factor in (1.5, 2.5, 3)] == [3, 5, 6]
    assert [function(torch.ones(length)).sum().item() for length in (3, 4, 3)] == [9, 16, 9]


def test_what_cannot_be_guarded_runs_eagerly():
    torch.compiler.reset()
    numbers = iter(range(100))
    function = torch.compile(wrap(lambda x: x + next(numbers)), backend="eager")
    assert function(torch.zeros(())) < function(torch.zeros(()))
    with pytest.raises(IntentError, match="'x' is a sparse"):
        torch.compile(squared, backend="eager")(torch.ones(2).to_sparse())
    with pytest.raises(TypeError, match="incompatible shapes"):
        torch.compile(wrap(lambda x: x + x[1:]), backend="eager")(torch.ones(4))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [saved_and_loaded, copy.deepcopy])
def test_copies(copied):
    layer, x = Scaled(), torch.tensor([3.0])
    layer.others = squared, wrap(jnp.square), wrap(functools.partial(jax.lax.integer_pow, y=2)), attention
    layer(x)
    other = copied(layer)
    other.factor = 5.0
    assert (layer(x).unique().item(), other(x).unique().item()) == (6, 15)
    assert [function(x).item() for function in other.others[:3]] == [9] * 3


def test_a_forked_worker_is_refused():
    squared(x := torch.ones(1, 2))
    loader = torch.utils.data.DataLoader(
        x, num_workers=1, collate_fn=lambda rows: squared(rows[0]), multiprocessing_context="fork", timeout=60
    )
    with pytest.raises(IntentError, match='multiprocessing_context="spawn"'):
        next(iter(loader))
