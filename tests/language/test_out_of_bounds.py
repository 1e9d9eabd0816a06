"""A read of an integer or a boolean out of bounds raises on a CPU, just where the reference does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import intent
import intent.language as I
from intent import nn
from lowering.ir.nodes import buffers
from lowering.transforms.index_checks import index_check

N = 37
Table, Places, Out = I.In[I.i32, (N,)], I.In[I.i32, (N,)], I.Out[I.i32, (N,)]
TABLE, GOOD = np.arange(N, dtype=np.int32) % 5, np.arange(N, dtype=np.int32)[::-1] % 30


def with_place(value, at=N - 2):
    return np.where(np.arange(N) == at, value, GOOD).astype(np.int32)


def gathered(table: Table, places: Places, out: Out):
    out[:] = table[places[:]]


def from_a_value(table: Table, places: Places, out: Out):
    out[:] = I.select((table[:] > 2)[places[:]], 1, 0)


def in_a_branch(table: Table, places: Places, out: Out):
    for i in I.parallel(N):
        if i != 3:
            out[i] = table[places[i]]


def behind_a_mask(table: Table, places: Places, out: Out):
    out[:] = I.gather(table, places[:], valid=I.arange(N) != 3)


def in_a_loop_that_may_not_run(table: Table, places: Places, out: Out):
    for i in I.parallel(N):
        total = 0
        for _ in I.domain(0, I.abs(i - 3)):
            total += table[places[i]]
        out[i] = total


def in_a_fold(table: Table, places: Places, out: Out):
    out[0] = I.region_fold(places[:], 0, lambda part: table[part].sum(), I.add, I.cast(0, I.i32))


def in_the_test_of_a_loop(table: Table, places: Places, out: Out):
    i = 0
    while i < N and table[places[i]] >= 0:
        i += 1
    out[0] = i


def through_memory(table: Table, places: Places, out: Out):
    for i in I.domain(0, N):
        out[i] = places[i]
        out[i] = table[out[i]]


def counted(table: Table, places: Places, out: Out):
    for i in I.domain(0, N):
        out[places[i]] += 1


def as_a_length(table: Table, places: Places, out: Out):
    out[0] = table[table[I.minimum(places[N - 2], 0) : places[N - 2] + 1]].sum()


GUARDED = [in_a_branch, behind_a_mask, in_a_loop_that_may_not_run]
KERNELS = [gathered, from_a_value, *GUARDED, in_a_fold, in_the_test_of_a_loop, through_memory, counted, as_a_length]


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("function", KERNELS)
def test_a_read_raises_where_the_reference_does(function, backend, reference):
    kernel = intent.kernel(function).options(backend=backend)
    fine = with_place(-99, at=3) if function in GUARDED else GOOD
    assert_array_equal(kernel(TABLE, fine), reference(function, TABLE, fine))
    with pytest.raises(intent.IntentError, match=f"index {N} is out of bounds") as expected:
        reference(function, TABLE, with_place(N))
    with pytest.raises(intent.IntentError) as found:
        kernel(TABLE, with_place(N))
    assert str(found.value) == str(expected.value)


@intent.kernel
def weighted(x: I.In[I.f32, (N,)], table: Table, places: Places, out: I.Out[I.f32, (N,)]):
    out[:] = x[:] * table[places[:]]


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.grad(lambda x, places: f(x, places).sum()),
        lambda f: lambda x, places: jax.vmap(f, (None, 0))(x, jnp.stack([GOOD, places]))[1],
        lambda f: lambda x, places: jax.vmap(jax.grad(lambda *own: f(*own).sum()))(x[None], places[None])[0],
    ],
    ids=["jit", "grad", "vmap", "vmap of grad"],
)
def test_a_read_raises_under_transforms(transform, backend):
    function = jax.jit(transform(lambda x, places: weighted.options(backend=backend)(x, TABLE, places)))
    x = np.ones(N, np.float32)
    assert_array_equal(function(x, GOOD), TABLE[GOOD])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"index -1 is out of bounds for .* 'table'"):
        jax.block_until_ready(function(x, with_place(-1)))


@pytest.mark.parametrize("function", KERNELS)
def test_a_plan_that_is_parsed_raises_too(function, reference):
    text = str(intent.kernel(function).options(tile=16, chunk=16).lower(TABLE, GOOD))
    plan, fine = intent.parse_plan(text), with_place(-99, at=3) if function in GUARDED else GOOD
    assert str(plan) == text
    assert_array_equal(plan(TABLE, fine), reference(function, TABLE, fine))
    with pytest.raises(intent.IntentError, match=f"index {N} is out of bounds for axis 0 of .* length is {N}"):
        plan(TABLE, with_place(N))


def test_a_plan_raises_under_jit():
    plan = jax.jit(intent.kernel(gathered).lower(TABLE, GOOD))
    assert_array_equal(plan(TABLE, GOOD), TABLE[GOOD])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="index 99 is out of bounds"):
        jax.block_until_ready(plan(TABLE, with_place(99)))


def test_a_plan_checks_indices_that_come_from_8_bit_floats():
    @intent.kernel
    def kernel(table: Table, places: I.In[I.f8e4m3fn, (N,)], out: Out):
        out[:] = table[I.cast(places[:], I.i32)]

    places = np.full(N, 3, jnp.float8_e4m3fn)
    plan = intent.parse_plan(str(kernel.lower(TABLE, places)))
    assert_array_equal(plan(TABLE, places), np.full(N, 3))
    with pytest.raises(intent.IntentError, match="index -3 is out of bounds"):
        plan(TABLE, -places)


def test_a_plan_whose_arguments_were_edited_refuses_its_old_test():
    text = str(intent.kernel(counted).lower(TABLE, GOOD)).replace(f"in places: i32[{N}]", "in places: i32[40]", 1)
    with pytest.raises(intent.IntentError, match="the setting indices does not fit"):
        intent.parse_plan(text)(TABLE, np.zeros(40, np.int32))


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda"]])
def test_an_export_marks_its_results(platforms):
    def f(places):
        kernels = (own.options(backend="xla") for own in (weighted, intent.kernel(gathered)))
        return next(kernels)(np.ones(N, np.float32), TABLE, places), next(kernels)(TABLE, places)

    exported = jax.export.export(jax.jit(f), platforms=platforms)(GOOD)
    assert_array_equal(exported.call(GOOD), [TABLE[GOOD]] * 2)
    assert_array_equal(exported.call(with_place(N)), [[np.nan] * N, [-(1 << 31)] * N])


def in_cond(is_taken, x, places):
    return jax.lax.cond(is_taken, lambda: weighted(x, TABLE, places), lambda: x)


def in_while(is_taken, x, places):
    return jax.lax.while_loop(lambda own: own[0], lambda own: (False, weighted(own[1], TABLE, places)), (is_taken, x))[
        1
    ]


@pytest.mark.parametrize(
    "mapped",
    [
        jax.vmap(in_cond),
        jax.vmap(in_while),
        jax.vmap(jax.grad(lambda *own: in_cond(*own).sum(), 1)),
        jax.grad(lambda *own: jax.vmap(jax.jit(in_cond))(*own).sum(), 1),
    ],
    ids=["cond", "while", "vmap of grad", "grad of vmap"],
)
def test_vmap_marks_only_the_examples_that_take_a_branch(mapped):
    places, x = np.stack([GOOD, with_place(99), with_place(99)]), np.ones((3, N), np.float32)
    assert_array_equal(jax.jit(mapped)(np.array([True, False, True]), x, places), [TABLE[GOOD], x[1], x[2] * np.nan])


def test_a_branch_that_is_not_mapped_raises_only_if_it_is_taken():
    x, f = np.ones(N, np.float32), jax.jit(in_cond)
    assert_array_equal(f(False, x, with_place(99)), x)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="index 99 is out of bounds"):
        jax.block_until_ready(f(True, x, with_place(99)))


def test_reads_that_are_proved_in_bounds_are_not_checked():
    @intent.kernel
    def guarded(table: Table, places: Places, n: I.i32, out: Out):
        i = I.indices(N)
        total = I.gather(table, i - 1, valid=i > 0) + table[I.clamp(places[:], 0, N - 1)] + table[places[:] % N]
        total += I.sort(table[:]) + table[I.argmax(places[:], 0)] + table[I.top_k(places[:], 3)[1]].sum()
        out[:] = total + table[0 : I.minimum(n, N)].sum()
        for k in I.domain(0, n):
            if k + 1 < N:
                out[k] += table[k + 1]

    assert index_check(guarded._trace([TABLE, GOOD, np.int32(3)])) is None


def test_a_check_computes_only_the_indices():
    check = index_check(weighted._trace([np.ones(N, np.float32), TABLE, GOOD]))
    assert {buffer.name for buffer in buffers(check.program.body.roots)} == {"places", "out_of_bounds"}


@pytest.mark.slow
def test_a_mask_raises_and_one_in_jax_clamps():
    q, allowed = np.ones((1, 1, N, 4), np.float32), np.ones(N, bool)
    with pytest.raises(intent.IntentError, match=f"out of bounds .* whose length is {N}"):
        nn.attention(q, q, q, mask_fn=lambda b, h, i, j, table: table[i + j], operands=(allowed,))

    captured = jnp.asarray(allowed)
    np.testing.assert_allclose(nn.attention(q, q, q, mask_fn=lambda b, h, i, j: captured[i + j]), q, rtol=1e-6)


def test_the_gradient_of_an_argument_that_all_examples_share_is_marked_whole():
    @intent.kernel
    def looked_up(w: I.In[I.f32, (3,)], table: I.In[I.i32, (4,)], at: I.In[I.i32, (2,)], y: I.Out[I.f32, (2,)]):
        y[...] = w[table[at[:]]] * 2

    def total(w, places):
        return jax.vmap(looked_up.options(backend="xla"), (None, None, 0))(w, np.int32([2, 1, 0, 1]), places).sum()

    arrays = np.ones(3, np.float32), np.int32([[0, 1], [2, 99], [3, 0]])
    assert np.isnan(jax.export.export(jax.jit(jax.grad(total)))(*arrays).call(*arrays)).all()
