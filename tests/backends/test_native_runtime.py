"""Compiling LLVM text, and launching it inside JAX."""

import dataclasses
import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.instructions import assembly

from lowering.backends.native import engine, launcher, peak
from lowering.backends.native.launcher import launch
from lowering.cpus import CPUS, host
from lowering.errors import Unsupported
from lowering.ir.types import BF16, I8

FOREIGN = CPUS["neon"] if host().triple.startswith("x86") else CPUS["avx2"]
two_cores = pytest.mark.skipif(host().cores < 2, reason="XLA's pool has a thread for each core")


def stage(buffers, body):
    """In `body`, %NAME is a buffer, and %NAME.item the address of the item's 32-bit element in it."""
    lines = [
        f"%{name}.slot = getelementptr ptr, ptr %buffers, i64 {position}\n"
        f"%{name} = load ptr, ptr %{name}.slot\n"
        f"%{name}.item = getelementptr i32, ptr %{name}, i64 %item"
        for position, name in enumerate(buffers.split())
    ]
    header = "define void @stage(ptr noalias %buffers, ptr noalias %scratch, i64 %item) {\nentry:"
    return "\n".join([header, *lines, body, "ret void\n}\n"])


ADD = stage(
    "x total",
    """%a = load i32, ptr %x.item
    %b = atomicrmw add ptr %total.item, i32 %a monotonic""",
)
REVERSE = stage(
    "x out",
    """%mirror = sub i64 63, %item
    %from = getelementptr i32, ptr %x, i64 %mirror
    %a = load i32, ptr %from
    store i32 %a, ptr %out.item""",
)
# Each of two items waits until the other has begun, and gives up after some seconds' worth of naps. It records
# how many it saw, where its scratch is, and the bits of a product that lies below the normal range.
MEET = "declare i32 @usleep(i32)\n" + stage(
    "least arrived seen places product",
    """atomicrmw add ptr %arrived, i32 1 seq_cst
    br label %wait
    wait:
    %naps = phi i32 [0, %entry], [%more, %wait]
    call i32 @usleep(i32 1000)
    %more = add i32 %naps, 1
    %count = load atomic i32, ptr %arrived seq_cst, align 4
    %alone = icmp slt i32 %count, 2
    %patient = icmp slt i32 %more, 10000
    %again = and i1 %alone, %patient
    br i1 %again, label %wait, label %met
    met:
    store i32 %count, ptr %seen.item
    %place = ptrtoint ptr %scratch to i32
    store i32 %place, ptr %places.item
    %small = load float, ptr %least
    %smaller = fmul float %small, 0.5
    store float %smaller, ptr %product.item""",
)
# Later items take longer, so the handler often runs out of items while a helper still has one.
SLOW_COPY = "declare i32 @usleep(i32)\n" + stage(
    "x out",
    """%a = load i32, ptr %x.item
    store volatile i32 %a, ptr %scratch
    %short = trunc i64 %item to i32
    %nap = mul i32 %short, 300
    call i32 @usleep(i32 %nap)
    %b = load volatile i32, ptr %scratch
    store i32 %b, ptr %out.item""",
)


def add(x, total, workers=None):
    return launch(ADD, host(), "add", x.size, 0, [x], [total], workers)[0]


def slow_copy(x):
    return launch(SLOW_COPY, host(), "slow_copy", x.size, 4, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)])[0]


def meet(least):
    pair = jax.ShapeDtypeStruct((2,), np.uint32)
    return launch(MEET, host(), "meet", 2, 100, [least], [jnp.zeros((), np.int32), pair, pair, pair])[1:]


def in_fresh_process(code, *args):
    paths = os.pathsep.join(map(str, Path(__file__).parents[:3]))
    command = [sys.executable, "-c", f"from test_native_runtime import *\n{code}", *args]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("workers", [None, 1, 64])
@pytest.mark.parametrize("items", [0, 1, 3, 100_003])
def test_each_item_runs_once(items, workers):
    x = jnp.arange(items, dtype=np.int32)
    np.testing.assert_array_equal(add(x, jnp.ones_like(x), workers), x + 1)


def test_an_update_in_place_leaves_its_argument_alone():
    x, total = jnp.arange(8), jnp.full(8, 5)
    after, before = jax.jit(lambda x, total: (add(x, total * 2), total * 2))(x, total)
    np.testing.assert_array_equal(after, x + 10)
    np.testing.assert_array_equal(before, np.full(8, 10))
    add(x, total).block_until_ready()
    np.testing.assert_array_equal(total, np.full(8, 5))


def test_one_array_may_be_both_read_and_updated():
    def reverse(x):
        return launch(REVERSE, host(), "reverse", 64, 0, [x], [x], workers=1)[0]

    x = jnp.arange(64)
    np.testing.assert_array_equal(jax.jit(lambda x: reverse(x + 1))(x), x[::-1] + 1)
    np.testing.assert_array_equal(jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: reverse(y), x))(x), x[::-1])


def test_results_are_complete_before_they_are_used():
    x = jnp.arange(4)
    looped = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: slow_copy(y) + 1, x))
    np.testing.assert_array_equal(looped(x), x + 20)


@two_cores
@pytest.mark.parametrize("caller", ["the dispatching thread", "a thread of the pool"])
def test_two_items_run_at_once_with_their_own_scratch_and_one_float_mode(caller):
    def after_a_future(least):
        zero = slow_copy(slow_copy(jnp.zeros(8, np.int32))).sum() + (jnp.ones((300, 300)) * least).argmax()
        return meet(jnp.where(zero == 0, least, 1))

    run = jax.jit(meet if caller == "the dispatching thread" else after_a_future)
    for _ in range(5):
        seen, places, product = (np.asarray(x).tolist() for x in run(np.float32(2.0**-126)))
        assert seen == [2, 2]
        assert [place % 64 for place in places] == [0, 0] and abs(places[0] - places[1]) >= 100
        assert product == [0, 0]


def test_scratch_is_in_xla_s_memory_analysis():
    x = jnp.arange(4)
    run = jax.jit(lambda x: launch(SLOW_COPY, host(), "roomy", 4, 1 << 20, [x], [x + 1], workers=2))
    assert 2 << 20 <= run.lower(x).compile().memory_analysis().temp_size_in_bytes < 3 << 20


def call_from_many_threads():
    def calls(thread):
        x = jax.device_put(np.arange(4, dtype=np.int32) + thread, jax.devices()[thread % jax.device_count()])
        many = jax.jit(lambda x: jax.lax.fori_loop(0, 500, lambda _, total: add(x, total), slow_copy(x)))
        return all((many(x) == 501 * x).all() for _ in range(10))

    with ThreadPoolExecutor(8) as pool:
        return all(pool.map(calls, range(8)))


def test_many_threads_may_compile_and_call_at_once():
    assert call_from_many_threads()


@pytest.mark.slow
def test_four_host_devices_share_the_pool():
    code = """
jax.config.update("jax_num_cpu_devices", 4)
mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d")
step = lambda _, x: slow_copy(jax.lax.psum(slow_copy(x), "d")) // 4
steps = lambda x: jax.lax.fori_loop(0, 20, step, x)
run = jax.shard_map(steps, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
print(jax.jit(run)(jnp.arange(16))[:4].tolist(), call_from_many_threads())
"""
    assert in_fresh_process(code).strip() == "[6, 7, 8, 9] True"


@pytest.mark.slow
def test_the_persistent_cache_serves_another_process(tmp_path):
    code = """
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
x = np.arange(3, dtype=np.int32)
print(jax.jit(add)(x, x).tolist(), any("cache_hits" in event for event in events))
"""
    assert [in_fresh_process(code, str(tmp_path)).strip() for _ in range(2)] == ["[0, 2, 4] False", "[0, 2, 4] True"]


def target_of(function, *args):
    return jax.make_jaxpr(function)(*args).eqns[-1].params["target_name"]


def test_a_target_is_named_after_its_kernel_and_differs_with_its_items():
    short, long = (target_of(add, jnp.arange(n), jnp.arange(n)) for n in (3, 4))
    assert short.startswith("add_") and long.startswith("add_") and short != long


def test_a_call_with_the_wrong_buffers_is_refused():
    x = jnp.arange(3)
    call = jax.ffi.ffi_call(target_of(add, x, x), jax.ShapeDtypeStruct(x.shape, x.dtype))
    with pytest.raises(Exception, match="wrong number of buffers"):
        call(x).block_until_ready()


def test_code_is_compiled_once():
    assert engine.load(ADD, host(), "stage") == engine.load(ADD[:-1] + "\n", host(), "stage")
    assert engine.load(ADD, host(), "stage") != engine.load(REVERSE, host(), "stage")


def test_the_kernels_of_one_function_compile_side_by_side(monkeypatch):
    meeting, optimized = threading.Barrier(6, timeout=60), engine._optimized

    def after_meeting(text, machine):
        if "; side by side" in text:
            meeting.wait()
        return optimized(text, machine)

    def six(x):
        return [launch(f"; side by side {k}\n{ADD}", host(), "add", 3, 0, [x], [x])[0] for k in range(6)]

    monkeypatch.setattr(engine, "_optimized", after_meeting)
    assert np.array_equal(jax.jit(six)(jnp.arange(3)), [[0, 2, 4]] * 6) and not engine._STARTED


def test_llvm_works_outside_llvmlites_lock_and_gives_the_same_code(monkeypatch):
    text, unlocked = launcher.runtime_text(host()), engine._unlocked
    alone = engine._object_code(text, host())
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(engine._object_code, [text] * 8, [host()] * 8)) == {alone}

        def while_another_holds_the_lock(name):
            def call(*args):
                with engine.ffi.lib._lock:
                    return pool.submit(unlocked(name), *args).result(60)

            return call

        monkeypatch.setattr(engine, "_unlocked", while_another_holds_the_lock)
        assert engine._object_code(text, host()) == alone


def test_a_call_waits_for_code_that_is_not_ready(monkeypatch):
    may_go_on, optimized, x = threading.Event(), engine._optimized, jnp.arange(3)
    launcher._runtime(), launcher._stand_in_code()
    monkeypatch.setattr(engine, "finish", lambda: None)
    monkeypatch.setattr(engine, "_optimized", lambda *args: may_go_on.wait(60) and optimized(*args))
    run = jax.jit(lambda x: launch(f"; late\n{ADD}", host(), "add", 3, 0, [x], [x])[0]).lower(x).compile()
    threading.Timer(0.1, may_go_on.set).start()
    assert run(x).tolist() == [0, 2, 4]


def test_text_that_llvm_refuses_is_an_error_and_no_hang():
    x = jnp.arange(3)
    with pytest.raises(Exception, match="LLVM"):
        jax.block_until_ready(launch(stage("x y", "nonsense"), host(), "wrong", 3, 0, [x], [x]))


def test_an_unknown_symbol_is_an_error_and_no_crash():
    text = "declare void @no_such_function()\n" + stage("", "call void @no_such_function()")
    with pytest.raises(RuntimeError, match="stage"):
        engine.load(text, host(), "stage")


@pytest.mark.parametrize("cpu", [FOREIGN, dataclasses.replace(host(), features=("imaginary",))], ids=["isa", "feature"])
def test_code_for_another_processor_is_not_run(cpu):
    assert engine.runs_here(host()) and not engine.runs_here(cpu)
    with pytest.raises(Unsupported, match="lacks"):
        launch(ADD, cpu, "add", 1, 0, [jnp.arange(1)], [jnp.arange(1)])


@pytest.mark.parametrize(("name", "register"), [("sse4", "xmm"), ("avx2", "ymm"), ("avx512", "zmm"), ("neon", ".4s")])
def test_the_widest_registers_are_used(name, register):
    body = "%a = load <16 x float>, ptr %x\n%b = fmul <16 x float> %a, %a\nstore <16 x float> %b, ptr %x"
    lines = assembly(stage("x", body), CPUS[name]).splitlines()
    products = [line for line in lines if "mul" in line]
    assert len(products) == 64 // CPUS[name].vector_bytes and all(register in line for line in products)


def test_the_launcher_compiles_for_the_other_architecture():
    assert "intent_launch:" in assembly(launcher.runtime_text(FOREIGN), FOREIGN)


def test_the_peaks_are_measured():
    assert 0 < peak.fma_gflops() < math.inf
    assert 0 < peak.bandwidth_gbs() < math.inf
    assert 0 < peak.dot_gflops(BF16) < math.inf
    assert 0 < peak.dot_gflops(I8) < math.inf
