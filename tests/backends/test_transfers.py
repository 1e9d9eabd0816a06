"""A native plan states its copies, packing and prefetching, and an edited one is obeyed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I
from examples.attention import attention
from lowering.backends.native import backend

COPY, PREFETCH = r", lanes=\([0-9, ]*\)", ", prefetch=true"


def emitted(text):
    return "".join(code.text for _, code in backend.code(intent.parse_plan(text).program))


def test_copies_and_prefetches_change_the_code_and_not_the_results():
    arrays = *np.random.default_rng(0).standard_normal((3, 1, 1, 512, 32), np.float32), 0.25
    plan = attention.options(backend="native", tile=64, chunk=64).lower(*arrays, CAUSAL=False)
    text = str(plan)
    assert re.search(COPY, text) and PREFETCH in text
    assert "llvm.prefetch" in emitted(text) and "llvm.prefetch" not in emitted(text.replace(PREFETCH, ""))
    without_copies = re.sub(COPY, "", text)
    assert emitted(without_copies).count("shufflevector") != emitted(text).count("shufflevector")
    unstated = re.sub(COPY, "", text).replace(PREFETCH, "").replace(', transfers="stated"', "")
    assert "llvm.prefetch" in emitted(unstated)
    for edited in (text, without_copies, unstated):
        np.testing.assert_allclose(intent.parse_plan(edited)(*arrays), plan(*arrays), atol=1e-6)


@intent.kernel
def product(a: I.In["T", ("M", "K")], b: I.In["T", ("K", "N")], y: I.Out[I.f32, ("M", "N")]):
    y[...] = I.cast(I.matmul(a, b), I.f32)


@pytest.mark.parametrize(
    ("dtype", "target", "packing"),
    [(np.int8, "avx2", "i16"), (np.int8, "avx512-bf16", "u8"), (jnp.bfloat16, "avx512-bf16", "bf16")],
)
def test_packed_products_mean_the_same_to_the_reference(dtype, target, packing):
    a, b = (np.random.default_rng(0).integers(-128, 128, shape).astype(dtype) for shape in ((32, 64), (64, 48)))
    plan = product.options(target=target).lower(a, b)
    assert f'packing="{packing}"' in str(plan) and "pack(" in str(plan) and plan.flops == 2 * 32 * 64 * 48
    interpreted = intent.parse_plan(str(plan).replace('"native"', '"reference"'))
    np.testing.assert_array_equal(interpreted(a, b), a.astype(float) @ b.astype(float))
    with pytest.raises(intent.IntentError, match="only a plan for native code has pack"):
        intent.parse_plan(str(plan).replace('"native"', '"xla"'))


@intent.kernel
def gathered(table: I.In[I.f32, ("V", "D")], rows: I.In[I.i32, ("N",)], count: I.i32, y: I.Out[I.f32, ("D",)]):
    y[:] = table[rows[I.domain(0, count)]].sum(0)


@intent.kernel
def scattered(x: I.In[I.f32, ("N", "D")], rows: I.In[I.i32, ("N",)], table: I.Out[I.f32, (1 << 16, "D")]):
    I.scatter_reduce(table, (rows[:], slice(None)), x[:, :], "add")


@pytest.mark.parametrize("count", [1, 4000, 5000])
def test_a_gather_looks_ahead_and_ignores_what_it_finds_past_its_end(count):
    generator = np.random.default_rng(0)
    table = generator.integers(-9, 9, (1 << 16, 128)).astype(np.float32)
    rows = generator.integers(0, len(table), 5000, np.int32)
    rows[count:] = np.iinfo(np.int32).max
    plan = gathered.options(backend="native").lower(table, rows, count)
    assert re.search(rf"table\[.*{PREFETCH}", str(plan))
    np.testing.assert_array_equal(plan(table, rows, count), table[rows[:count]].sum(0))


def test_a_scatter_looks_ahead():
    generator = np.random.default_rng(0)
    x = generator.integers(-9, 9, (5001, 128)).astype(np.float32)
    rows = generator.integers(0, 1 << 16, len(x), np.int32)
    expected = np.zeros((1 << 16, 128), np.float32)
    np.add.at(expected, rows, x)
    plan = scattered.options(backend="native").lower(x, rows)
    assert re.search(rf"table\[.*{PREFETCH}\] \+=", str(plan))
    np.testing.assert_array_equal(plan(x, rows), expected)


def test_a_streamed_vector_of_two_lines_fetches_both():
    @intent.kernel
    def doubled(x: I.In["T", ("N",)], y: I.Out["T", ("N",)]):
        y[:] = x[:] * 2

    def prefetches(dtype):
        with jax.enable_x64(True):
            plan = doubled.options(backend="native", target="avx512").lower(jax.ShapeDtypeStruct((1 << 20,), dtype))
        text = emitted(str(plan))
        return text.count("call void @llvm.prefetch") / text.count("load <16 x")

    assert [prefetches(np.float32), prefetches(np.float64)] == [1, 2]
