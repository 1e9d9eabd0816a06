"""Plans and derivatives are kept on disk. An entry serves exactly the calls for which it would be made again."""

import dataclasses
import functools
import gc
import json
import os
import shutil
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import intent
import intent.language as I
from intent.runtime import call, edition, keys, records, reuse
from lowering import cpus, ops
from lowering.backends import dispatch
from lowering.backends.gpu import emitters
from lowering.backends.gpu.triton import compiler
from lowering.backends.native import launcher
from lowering.errors import Unavailable
from lowering.ir import pickling
from lowering.ir.op import Op
from lowering.options import Options

ROOT = Path(intent.__file__).parents[1]
X = np.linspace(-1, 1, 24, dtype=np.float32)

ATTENTION = """
import collections, json, os, sys
import jax, jax.numpy as jnp, numpy as np
import intent

def attention(q, k, v):
    visible = jnp.arange(len(q))[:, None] >= jnp.arange(len(k))
    return jax.nn.softmax(jnp.where(visible, jax.nn.relu(q @ k.T), -jnp.inf)) @ v

WORK = {"lower", "derived", "pull", "generate", "estimates", "_as_written", "_optimized", "index_check"}
counts = collections.Counter()

def count(frame, event, _):
    code = frame.f_code
    if event == "call" and code.co_name in WORK and f"{os.sep}lowering{os.sep}" in code.co_filename:
        counts[code.co_name] += "intervals" not in code.co_filename

x = np.sin(np.arange(1024 * 16, dtype=np.float32)).reshape(1024, 16)
sys.setprofile(count if sys.argv[1:] else None)
found = jax.jit(jax.grad(lambda *args: (intent.fuse(attention)(*args) ** 2).sum(), (0, 1, 2)))(x, x, x)
plans = [str(intent.fuse(attention, options=own).explain(x, x, x).plans[0]) for own in [{}, {"backend": "xla"}]]
print(json.dumps([+counts, plans, np.asarray(found).tobytes().hex()]))
"""

SCALED = """
import intent, intent.language as I

@intent.kernel
def scaled(x: I.In[I.f32, ("N",)], ids: I.In[I.i32, ("N",)], y: I.Out[I.f32, ("N",)]):
    chosen = ids[ids[:]]
    y[:] = x[:] * 2.0 + I.cast(chosen, I.f32)
"""
IDS = np.zeros(24, np.int32)


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """How many plans were made, by their programs' names."""
    monkeypatch.setenv("INTENT_CACHE_PLANS", "1")
    counts, make_plan = Counter(), dispatch.make_plan

    def counting(program, *args, **kwargs):
        counts[program.name] += 1
        return make_plan(program, *args, **kwargs)

    monkeypatch.setattr(dispatch, "make_plan", counting)
    return counts


def scaled(text=SCALED, file="one/kernels.py"):
    """A new kernel, as another process would have it."""
    exec(compile(text, file, "exec", dont_inherit=True), names := {})
    return names["scaled"]


def product():
    @intent.kernel
    def product(a: I.In[I.f32, ("M", "K")], b: I.In[I.f32, ("K", "N")], y: I.Out[I.f32, ("M", "N")]):
        y[...] = I.maximum(a @ b, 0.0)

    return product


@pytest.mark.slow
def test_a_second_process_runs_no_pass(tmp_path):
    (path := tmp_path / "attention.py").write_text(ATTENTION)

    def run(seed, *args):
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)}
        return json.loads(subprocess.check_output([sys.executable, path, *args], env=environment))

    (_, *first), (counts, *second) = run("1"), run("2", "counting")
    assert counts == {} and first == second
    assert "a monoid is derived for the reductions at attention.py:8" in first[0][0]


@pytest.mark.parametrize(
    "options",
    [
        {}, {"backend": "xla"}, {"backend": "reference"}, {"target": "v5e"},
        pytest.param({"target": "h100", "interpret": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)  # fmt: skip
def test_a_kept_plan_is_the_one_that_would_be_made(options, made, monkeypatch):
    def texts():
        plan = product().options(**options).lower(*[jax.ShapeDtypeStruct((256, 256), np.float32)] * 2)
        return str(plan), str(plan.backward()), plan.scratch_bytes

    first, second = texts(), texts()
    assert made == {"product": 1, "product_backward": 1}
    monkeypatch.setenv("INTENT_CACHE_PLANS", "0")
    assert first == second == texts() and made["product"] == 2


def test_a_kept_loop_of_stages_finds_its_counter(made):
    def run():
        @intent.kernel
        def steps(x: I.In[I.f32, ("T", "N")], y: I.Out[I.f32, ("T", "N")]):
            for t in I.domain(1, x.shape[0]):
                for n in I.parallel(x.shape[1]):
                    y[t, n] = y[t - 1, (n + 1) % x.shape[1]] + x[t, n]

        return steps(np.ones((4, 1 << 16), np.float32))[:, 0].tolist()

    assert run() == run() == [0, 1, 2, 3] and made["steps"] == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2.0", "3.0"), ("* 2.0", "/ 2.0"), ("2.0", "2.0000002"), ("x[:] *", "x[::-1] *"), ("ids", "places"),
        ("y:", "y:"), ("\n@intent", "\n\n@intent"), ("x[:] * 2.0", "I.cast(I.cast(x[:], I.bf16), I.f32) * 2.0"),
    ],
)  # fmt: skip
def test_any_change_in_the_program_changes_the_key(old, new, made):
    scaled().lower(X, IDS), scaled(SCALED.replace(old, new)).lower(X, IDS)
    assert made["scaled"] == 1 + (old != new)


def test_each_field_of_the_options_changes_the_key():
    others = {bool: True, int: 1, frozenset: frozenset({"project"}), tuple: (("site", 1),), type(None): "other"}
    changed = [dataclasses.replace(Options(), **{name: others[type(x)]}) for name, x in vars(Options()).items()]
    assert len({reuse.Key(options).text for options in (Options(), *changed)}) == len(changed) + 1


def test_values_that_only_look_alike_have_different_keys():
    values = 0, 0.0, -0.0, False, "0", None, (), (0,), ((0,),), ((), 0), (0, ())
    assert len({reuse.Key(value).text for value in values}) == len(values)


def test_shapes_settings_and_tuning_change_the_key(made):
    scaled().lower(X, IDS), scaled().lower(X[:8], IDS[:8])
    for setting in (jax.enable_x64(True), jax.default_matmul_precision("highest")):
        with setting:
            scaled().lower(X, IDS)
    for tile in (8, 4):
        records.save(scaled()._trace([X, IDS]), Options(), tile, None, 1.0)
        assert f"tuned: tile {tile}," in scaled().lower(X, IDS).notes[-1]
    assert made["scaled"] == 6


@pytest.mark.parametrize("change", [{"cores": 61}, {"second_cache": 1 << 17}, {"model": "other"}, {"features": ()}])
def test_the_processor_changes_the_key(change, made, monkeypatch):
    scaled().lower(X, IDS)
    other = dataclasses.replace(cpus.host(), **change)
    monkeypatch.setattr(cpus, "host", lambda: other)
    scaled().lower(X, IDS)
    assert made["scaled"] == 2


@pytest.mark.parametrize(
    ("module", "name", "answer"),
    [(emitters, "has_passed_here", True), (compiler, "why_missing", "no Triton"), (compiler, "version", "99.0")],
)
def test_what_works_on_a_gpu_changes_the_key(module, name, answer, made, monkeypatch):
    monkeypatch.setattr(emitters, "why_no_mosaic", lambda _: None)
    monkeypatch.setattr(compiler, "why_missing", lambda: None)
    monkeypatch.setattr(compiler, "version", lambda: "3.6")
    scaled().options(target="h100", interpret=True).lower(X, IDS)
    monkeypatch.setattr(module, name, lambda: answer)
    scaled().options(target="h100", interpret=True).lower(X, IDS)
    assert made["scaled"] == 2


def test_a_plan_is_not_taken_where_native_code_cannot_be_loaded(made, monkeypatch):
    scaled().lower(X, IDS)
    monkeypatch.setattr(launcher, "obstacle", lambda: "not here")
    scaled().lower(X, IDS)
    assert made["scaled"] == 2


def test_a_fault_of_the_moment_is_not_kept(monkeypatch):
    def refuse(_):
        raise Unavailable("not just now")

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="not just now"):
        patch.setattr(dispatch.backend("native"), "check", refuse)
        assert scaled().lower(X, IDS).backend == "xla"
    assert scaled().lower(X, IDS).backend == "native"


def test_any_file_of_the_compiler_changes_the_key(tmp_path, monkeypatch):
    assert {*ROOT.glob("intent/**/*.py"), *ROOT.glob("lowering/**/*.py")} == set(edition._FILES)
    (path := tmp_path / "rules.py").write_text("LIMIT = 1")
    monkeypatch.setattr(edition, "_FILES", [path])
    before, key = edition._name(), reuse.Key().text
    path.write_text("LIMIT = 2")
    monkeypatch.setattr(edition, "NAME", edition._name())
    assert before != edition.NAME and reuse.Key().text != key
    for library in (jax, edition.jaxlib, edition.llvmlite):
        before = edition._name()
        monkeypatch.setattr(library, "__version__", "99")
        assert edition._name() != before


def test_a_process_whose_compiler_was_edited_keeps_nothing(tmp_path, monkeypatch, made):
    (path := tmp_path / "rules.py").write_text("LIMIT = 1")
    monkeypatch.setattr(edition, "_FILES", [path])
    monkeypatch.setattr(edition, "_STAMPS", edition._stamps())
    path.write_text("LIMIT = 20")
    scaled().lower(X, IDS), scaled().lower(X, IDS)
    assert made["scaled"] == 2


def test_an_error_has_the_file_of_this_process(made):
    for file in ("one/kernels.py", "two/kernels.py", "two/others.py"):
        with pytest.raises(intent.IntentError, match="index 30 is out of bounds") as caught:
            scaled(file=file)(X, IDS + 30)
        assert (caught.value.source.file, caught.value.source.line) == (file, 6)
    assert list(made.values()) == [2]


def test_a_damaged_or_deleted_entry_comes_back(cache, made):
    def damage():
        for path in cache.glob("kernels/*/*/*"):
            path.write_bytes(path.read_bytes()[:-9] + b"different")

    for count, harm in enumerate((lambda: None, damage, lambda: shutil.rmtree(cache)), 1):
        harm()
        for _ in range(2):
            assert_allclose(scaled()(X, IDS), 2 * X)
        assert made["scaled"] == count


def test_a_users_rule_is_in_the_key_and_belongs_to_the_process(made):
    def derivatives(factor):
        @jax.custom_jvp
        def grown(x):
            return jnp.exp(x)

        grown.defjvp(lambda xs, changes: (grown(*xs), factor * grown(*xs) * changes[0]))

        @intent.kernel
        def ruled(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ("N",)]):
            y[:] = I.from_jax(grown)(x[:])

        first = jax.grad(lambda x: ruled(x).sum())
        return first(X), jax.grad(lambda x: first(x).sum())(X)

    for factor in (2.0, 3.0):
        assert_allclose(derivatives(factor), [factor * np.exp(X), factor**2 * np.exp(X)], rtol=1e-5)


def test_a_kept_derivative_serves_what_was_not_asked_of_it_before(made):
    a = X.reshape(4, 6)
    plain = jax.jit(lambda a, b: jnp.maximum(a @ b, 0))
    jax.vjp(product(), a, a.T)
    for order in (lambda f: jax.grad(lambda a: f(a, a.T).sum()), lambda f: jax.jacfwd(lambda a: f(a, a.T))):
        assert_allclose(order(product())(a), order(plain)(a), atol=1e-5)


def test_an_op_that_is_compared_by_identity_is_itself_again():
    unique = [op for op in vars(ops).values() if isinstance(op, Op)]
    assert ops.SELECT in unique and ops.EXP in unique
    assert all(a is b for a, b in zip(unique, pickling.loads(pickling.dumps(unique, lambda _: None), str)))


def test_a_long_chain_is_kept(made):
    text = SCALED.replace("    y[:] =", "    for _ in range(1500):\n        chosen = chosen * chosen + 1\n    y[:] =")
    plans = [scaled(text).options(backend="reference").lower(X, IDS) for _ in range(2)]
    assert made["scaled"] == 1 and plans[0].program is not plans[1].program


def test_old_programs_die_and_those_of_a_live_function_go_on_working(monkeypatch):
    monkeypatch.setattr(keys, "_MOST_TRACES", 2)
    monkeypatch.setattr(call, "_jitted", functools.lru_cache(2)(call._jitted.__wrapped__))
    kernel, a, plans = product(), X.reshape(4, 6), []
    compiled = jax.jit(kernel).lower(a, a.T).compile()
    for rows in range(1, 6):
        b = np.ones((rows, 2), np.float32)
        assert kernel(b, b.T).sum() == 2 * rows**2
        plans.append(weakref.ref(kernel.lower(b, b.T).program.body))
    gc.collect(), gc.collect()
    assert [own() is None for own in plans] == [True, True, True, False, False]
    assert_allclose(compiled(a, a.T), np.maximum(a @ a.T, 0), atol=1e-5)
