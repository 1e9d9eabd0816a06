"""The code generator, on every vector width that this machine can run, and cross-compiled for the rest."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.instructions import assembly

import intent
import intent.language as I
from examples.attention import attention
from lowering.backends.native import backend, dots, engine
from lowering.cpus import CPUS, host

RUNNABLE = ["cpu", *(name for name, cpu in CPUS.items() if engine.runs_here(cpu))]


def normal(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


@intent.kernel
def product(
    a: I.In["T", ("M", "K")], b: I.In["T", ("K", "N")], c: I.In["T", ("N", "K")], out: I.Out[I.f32, (2, "M", "N")]
):
    out[0] = I.cast(I.matmul(a, b), I.f32)
    out[1] = I.cast(I.matmul(a, c, transpose_rhs=True), I.f32)


def product_operands(dtype, M=37, K=72, N=50):
    generator = np.random.default_rng(1)
    return [generator.integers(-128, 128, shape).astype(dtype) for shape in ((M, K), (K, N), (N, K))]


def check_product(kernel, arrays):
    a, b, c = (x.astype(np.float64) for x in arrays)
    np.testing.assert_array_equal(kernel(*arrays), np.stack([a @ b, a @ c.T]))


def instructions(plan, target):
    return "".join(assembly(code.text, CPUS[target]) for _, code in backend.code(plan.program))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 3e-3), (jnp.bfloat16, 2e-2)])
@pytest.mark.slow
def test_a_masked_fold_is_right_at_every_width(target, dtype, tolerance):
    arrays = normal((1, 2, 83, 20), (1, 2, 150, 20), (1, 2, 150, 35), dtype=dtype)
    found = attention.options(backend="native", target=target)(*arrays, 0.3, True)
    expected = attention.options(backend="reference")(*arrays, 0.3, True)
    np.testing.assert_allclose(np.float32(found), np.float32(expected), atol=tolerance)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16, np.float32])
@pytest.mark.slow
def test_products_of_small_integers_are_exact(target, dtype):
    check_product(product.options(backend="native", target=target), product_operands(dtype))


@pytest.mark.parametrize(
    ("dtype", "kind"), [(np.int8, "u8"), (np.int8, "i8"), (np.int8, "i16"), (jnp.bfloat16, "bf16")]
)
@pytest.mark.slow
def test_packed_operands_are_right_without_the_instruction(dtype, kind, monkeypatch):
    monkeypatch.setattr(dots, "_kind", lambda cpu, dtype: kind)
    monkeypatch.setattr(dots, "_instruction", lambda cpu, kind, lanes: None)
    kernel, arrays = product.options(backend="native"), product_operands(dtype, 21, 40, 19)
    assert "i32" in backend.code(kernel.lower(*arrays).program)[0][1].text
    check_product(kernel, arrays)


@pytest.mark.parametrize(
    ("dtype", "target", "instruction"),
    [
        (np.int8, "avx512-bf16", "vpdpbusd"),
        (np.int8, "avx512", "vpmaddwd"),
        (np.int8, "avx2", "vpmaddwd"),
        (np.int8, "neon", "sdot"),
        (jnp.bfloat16, "avx512-bf16", "vdpbf16ps"),
    ],
)
@pytest.mark.slow
def test_narrow_products_use_the_dot_instructions(dtype, target, instruction):
    plan = product.options(target=target).lower(*product_operands(dtype))
    assert instruction in instructions(plan, target)


@pytest.mark.parametrize(
    ("target", "pattern"),
    [("neon", r"fmla\s+v\d+\.4s"), ("avx2", r"vfmadd\w+ps.*ymm"), ("avx512", r"vfmadd\w+ps.*zmm")],
)
@pytest.mark.slow
def test_cross_compiled_code_is_vector_code(target, pattern):
    plan = attention.options(target=target).lower(*normal(*[(1, 1, 200, 64)] * 3, dtype=np.float16), 0.1, True)
    assert len(re.findall(pattern, instructions(plan, target))) > 48


def test_accesses_out_of_bounds_touch_nothing():
    @intent.kernel
    def shifted(x: I.In[I.f32, ("N",)], by: I.i32, read: I.Out[I.f32, ("N",)], written: I.Out[I.f32, ("N",)]):
        places = I.indices(I.domain(0, x.shape[0])) + by
        read[:] = x[places]
        written[places] = x[:]

    (x,) = normal((50,))
    for by in (-(2**31), -49, -3, 7, 50, 2**31 - 1):
        read, written = shifted.options(backend="native")(x, by)
        places = np.arange(50) + by
        inside, expected = (places >= 0) & (places < 50), np.zeros(50, np.float32)
        expected[places[inside]] = x[inside]
        np.testing.assert_array_equal(read, np.where(inside, x[places % 50], np.nan))
        np.testing.assert_array_equal(written, expected)


@pytest.mark.slow
def test_calls_from_several_threads_agree():
    arrays, results = normal(*[(1, 3, 130, 16)] * 3), {}

    def work(thread):
        results[thread] = [np.asarray(attention(*arrays, 0.1 * (1 + thread % 2), True)) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for thread in range(6):
        for found in results[thread]:
            np.testing.assert_array_equal(found, results[thread % 2][0])


def test_scratch_does_not_grow_with_the_lengths():
    def scratch(N):
        return (
            attention.options(tile=64)
            .lower(*[jax.ShapeDtypeStruct((1, 8, N, 64), np.float32)] * 3, 0.1, True)
            .scratch_bytes
        )

    assert scratch(2048) == scratch(16384)
    assert scratch(65536) == scratch(1 << 20) < 1 << 20  # such long folds keep one more summary


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.slow
def test_small_integers_fill_whole_registers(target, dtype):
    @intent.kernel
    def ridges(x: I.In["T", ("H", "W")], y: I.Out["T", (36, 201)]):
        y[...] = I.select(x[1:, 2:] > x[:-1, :-2], x[1:, 1:-1] * 3, x[:-1, 2:] >> 1)

    x, kernel = np.random.default_rng(0).integers(0, 256, (37, 203)).astype(dtype), ridges.options(target=target)
    np.testing.assert_array_equal(kernel(x), np.where(x[1:, 2:] > x[:-1, :-2], x[1:, 1:-1] * 3, x[:-1, 2:] >> 1))
    lanes = CPUS.get(target, host()).vector_bytes // x.itemsize
    assert f"mul <{lanes} x i{8 * x.itemsize}>" in backend.code(kernel.lower(x).program)[0][1].text


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("length", [21, 64, 301])
@pytest.mark.slow
def test_running_values_along_one_line(target, length):
    @intent.kernel
    def running(x: I.In[I.f32, (2, "N")], y: I.Out[I.f32, (3, 2, "N")]):
        y[0], y[1] = I.cumsum(x[...], 1), I.cummax(x[...], 1)
        y[2] = I.scan(x[...], 1, 0.0, lambda a, b: a + b, reverse=True)

    x = normal((2, length))[0].round()
    x[1, length * 5 // 8] = np.nan
    expected = x.cumsum(1), np.maximum.accumulate(x, 1), x[:, ::-1].cumsum(1)[:, ::-1]
    np.testing.assert_array_equal(running.options(target=target)(x), expected)


def test_running_values_of_many_rows_need_no_transposition():
    @intent.kernel
    def running(x: I.In[I.f32, ("M", "N")], y: I.Out[I.f32, (2, "M", "N")]):
        y[0], y[1] = I.cumsum(x[...], 1, reverse=True), I.cummin(x[...], 1)

    x, kernel = (normal((70, 301))[0] * 9).round(), running.options(backend="native")
    x[3, 100] = np.nan
    np.testing.assert_array_equal(kernel(x), (x[:, ::-1].cumsum(1)[:, ::-1], np.minimum.accumulate(x, 1)))
    assert "lanes=" not in str(kernel.lower(x))


def test_a_short_chunk_that_is_not_there_costs_no_product():
    @intent.kernel
    def gram(x: I.In[I.f32, ("N", 64)], y: I.Out[I.f32, (64, 64)]):
        state = I.zeros((64, 64), I.f32)
        for start in range(0, x.shape[0], 64):
            rows = I.domain(start, min(start + 64, x.shape[0]))
            state = state + x[rows].T @ x[rows]
        y[...] = state

    x, kernel = normal((1000, 64))[0].round(), gram.options(backend="native")
    np.testing.assert_array_equal(kernel(x), x.T @ x)
    depths = {len(line) - len(line.lstrip()) for line in str(kernel.lower(x)).splitlines() if "contract(" in line}
    assert len(depths) == 1  # each is in its own loop over chunks


def test_a_product_can_give_the_indices_of_a_load():
    @intent.kernel
    def hashed(a: I.In[I.i32, ("N", "K")], b: I.In[I.i32, ("K",)], table: I.In[I.f32, (7,)], y: I.Out[I.f32, ("N",)]):
        y[:] = 2 * table[I.einsum("nk,k->n", a[:, :], b[:]) % 7]

    a, (table,) = np.arange(700, dtype=np.int32).reshape(100, 7) // 3, normal((7,))
    np.testing.assert_array_equal(hashed.options(backend="native")(a, a[1], table), 2 * table[a @ a[1] % 7])
