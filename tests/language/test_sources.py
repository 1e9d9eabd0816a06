"""Kernels from files, from IPython, and from places that keep no source."""

import gc
import importlib.util
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import intent
from intent.tracing.functions import traceable

HEADER = "import intent\nimport intent.language as I\n"
BRANCHING = """
@intent.kernel
def kernel(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, ("N",)]):
    for i in I.parallel(x.shape[0]):
        out[i] = x[i] if x[i] > 0 else 7.0  # négatif
"""
STRAIGHT = BRANCHING.replace("x[i] if x[i] > 0 else 7.0", "I.select(x[i] > 0, x[i], 7.0)")
X = np.array([1, -1], np.float32)


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def executed(text):
    names = {}
    exec(HEADER + text, names)
    return names["kernel"]


def test_without_source(reference):
    assert reference(executed(STRAIGHT), X).tolist() == [1, 7]
    with pytest.raises(intent.IntentError, match="whose source Intent can read"):
        reference(executed(BRANCHING), X)


def test_a_file_with_a_bom_and_crlf_that_changes_after_import(tmp_path, reference):
    path = tmp_path / "windows.py"
    path.write_text(HEADER + BRANCHING, encoding="utf-8-sig", newline="\r\n")
    module = imported(path)
    path.write_text(HEADER + BRANCHING.replace("7.0", "8.25"), encoding="utf-8")
    reloaded = imported(path)
    assert reference(module.kernel, X).tolist() == [1, 7]
    assert reference(reloaded.kernel, X).tolist() == [1, 8.25]


def test_postponed_annotations_see_a_factorys_locals(tmp_path, reference):
    path = tmp_path / "factory.py"
    body = BRANCHING.replace("I.f32", "dtype").replace("\n", "\n    ")
    path.write_text(f"from __future__ import annotations\n{HEADER}def make(dtype):{body}return kernel", "utf-8")
    assert reference(imported(path).make(np.float16), X.astype(np.float16)).tolist() == [1, 7]


def test_ipython(tmp_path, monkeypatch, reference):
    shells = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = shells.InteractiveShell()
    for cell in (HEADER, "%pwd\n" + BRANCHING):
        shell.run_cell(cell).raise_error()
    assert reference(shell.user_ns["kernel"], X).tolist() == [1, 7]


def test_methods_and_callable_objects(reference):
    class Leaky:
        def __call__(self, value):
            return value if value > 0 else self.negative(value)

        def negative(self, value):
            return value / 2 if value > -5 else value

    def kernel(x: intent.language.In[np.float32, (2,)], out: intent.language.Out[np.float32, (2,)]):
        out[0], out[1] = Leaky()(x[0]), Leaky()(x[1])

    assert reference(kernel, X).tolist() == [1, -0.5]


@pytest.mark.slow
def test_a_type_checker_accepts_the_annotations(tmp_path):
    pytest.importorskip("mypy")
    path = tmp_path / "typed.py"
    path.write_text(
        HEADER
        + "def f(x: I.In[I.f16, ('B', 3)], y: I.Out[I.f32, ('B',)], s: I.f32, N: I.Constexpr[int] = 2) -> None:\n"
        "    y[...] = I.cast(x, I.f32).sum(axis=1) * s\n"
        "    N.no_such_method()\n"
    )
    command = [sys.executable, "-m", "mypy", "--config-file=", "--no-site-packages", "--follow-imports=silent", path]
    root = intent.__path__[0] + "/.."
    report = subprocess.run([*command, f"--cache-dir={tmp_path}"], cwd=root, capture_output=True, text=True).stdout
    assert '"int" has no attribute "no_such_method"' in report and "Found 1 error" in report


def test_threads_may_read_sources_at_once(tmp_path, reference):
    """A collection lets another thread run, even while Python builds a syntax tree."""

    def prepared(depth, function):
        return prepared(depth - 1, function) if depth else traceable(function)

    def pause(*_):
        time.sleep(1e-3)

    for n in range(4):
        (tmp_path / f"m{n}.py").write_text(f"def f(x):\n    return x if x else {n}\n" + "y = [[1], [2]]\n" * 500)
    functions, filters = [imported(tmp_path / f"m{n}.py").f for n in range(4)], list(warnings.filters)
    thresholds = gc.get_threshold()
    gc.set_threshold(700, 10**6)
    gc.callbacks.append(pause)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(prepared, range(4), functions))
    finally:
        gc.callbacks.remove(pause)
        gc.set_threshold(*thresholds)
    assert warnings.filters == filters

    def kernel(out: intent.language.Out[np.float32, (4,)]):
        for n, f in enumerate(found):
            out[n] = f(0)

    assert reference(kernel).tolist() == [0, 1, 2, 3]
