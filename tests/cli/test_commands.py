import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tools import monoids

from intent.cli import main
from intent.runtime import records
from lowering.backends.native import peak
from lowering.backends.native.target import target_of
from lowering.cpus import host

Q, K, V = np.random.default_rng(0).standard_normal((3, 1, 12, 4), np.float32)
SHAPES = "H=1 Q=256 K=256 D=8"
ARRAYS = "q=q.npy k=kv.npz v=kv.npz scale=0.5"
SCALED = """\
import intent
import intent.language as I

print("café")


def double(x):
    return 2 * x


@intent.kernel
def scaled(
    x: I.In["T", ("N",)],
    y: I.Out["T", ("P",)],
    FLIP: I.Constexpr[bool],
    CHANGE: I.Constexpr = double,
):
    values = x[I.domain(0, y.shape[0])]
    y[:] = CHANGE(I.flip(values, 0) if FLIP else values)


def triple(x):
    return 3 * x


def broken(x):
    return x * undefined
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("kernels.py").write_bytes(Path(monoids.__file__).read_bytes())
    Path("scaled.py").write_bytes(SCALED.encode())
    np.save("q.npy", Q)
    np.save("x.npy", np.arange(3, dtype=np.float32))
    np.savez("kv.npz", k=K, v=V)


@pytest.fixture
def intent(capsys):
    def command(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return out if out or not status else err

    return command


def test_help_does_not_import_jax():
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-X", "importtime", "-m", "intent", "--help"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("plan", "run", "check", "bench", "tune", "doctor"))
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"jax", "numpy", "lark", "rich"}


def test_plan(intent):
    facts = json.loads(intent(f"plan kernels.py:attend {SHAPES} --tile 64 --chunk 64 --json --backend xla"))
    assert (facts["backend"], facts["blocks"]) == ("xla", {"skipped": 6, "full": 6, "mixed": 4})
    shown = intent(f"plan kernels.py:attend {SHAPES} T=bf16 --tile 64 --chunk 64")
    assert "in q: bf16[1, 256, 8]" in shown and "6 skipped, 6 full, 4 mixed" in shown and "\n# # + .\n" in shown
    assert "scratch" in shown and "kernels.py:" in shown


def test_plan_of_a_mask_that_depends_on_data(intent):
    np.save("document.npy", np.arange(16, dtype=np.int32) // 8)
    line = "plan kernels.py:by_document D=2 length=16 --tile 4 --chunk 4"
    assert "depends on the values of 'document'" in intent(f"{line} N=16")
    assert json.loads(intent(f"{line} document=document.npy --json"))["blocks"]["skipped"] == 8


@pytest.mark.slow
def test_stages(intent):
    texts = [
        intent(f"plan kernels.py:attend {SHAPES} --stage {stage}")
        for stage in ("traced", *target_of(host(), "cpu").pipeline.passes)
    ]
    assert all(text.startswith("intent plan 2") for text in texts)
    assert "= fold(" in texts[0] and "= fold(" not in texts[-1]


def test_the_backward_plan(intent):
    line = f"plan kernels.py:attend {SHAPES} --tile 64 --chunk 64 --json"
    forward, backward = json.loads(intent(line)), json.loads(intent(f"{line} --grad"))
    assert backward["text"].count("contract(") > forward["text"].count("contract(")
    assert backward["blocks"]["skipped"] >= 6 and set(backward["notes"]) - set(forward["notes"])


def test_the_source_of_a_plan_for_a_gpu(intent):
    module = compile(intent(f"plan kernels.py:attend {SHAPES} --target a100 --source"), "source", "exec")
    assert {"triton", "intent_attend_0"} <= set(module.co_names)


def test_kernels_for_a_gpu_are_interpreted_on_request(intent):
    assert "interpret" in intent(f"run kernels.py:attend {ARRAYS} --backend gpu", status=1)
    intent(f"run kernels.py:attend {ARRAYS} WINDOW=5 --backend gpu --interpret -o out.npy")
    expected = monoids.attend.options(backend="reference")(Q, K, V, 0.5, 5)
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=5e-3)
    report = intent("check kernels.py:attend H=1 Q=40 K=40 D=16 --backend gpu --interpret")
    assert "the gpu back end against the reference" in report and "gradients against" in report


def test_a_kernel_and_its_saved_plan_run_alike(intent):
    intent(f"plan kernels.py:attend {ARRAYS} WINDOW=5 -o 'mon plan é.plan'")
    intent(f"run kernels.py:attend {ARRAYS} WINDOW=5 -o kernel.npz")
    saved = Path("mon plan é.plan")
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    intent(f"run 'mon plan é.plan' {ARRAYS} -o plan.npy")
    intent("plan 'mon plan é.plan' -o map.svg")
    expected = monoids.attend.options(backend="reference")(Q, K, V, 0.5, 5)
    np.testing.assert_allclose(np.load("kernel.npz")["out"], expected, atol=1e-5)
    assert (np.load("plan.npy") == np.load("kernel.npz")["out"]).all()
    assert Path("map.svg").read_text().startswith("<svg")


@pytest.mark.parametrize(
    ("word", "expected"), [("true", "[2. 0.]"), ("True", "[2. 0.]"), ("1", "[2. 0.]"), ("0", "[0. 2.]")]
)
def test_truth_values_and_a_size_that_only_an_out_has(intent, word, expected):
    assert intent(f"run scaled.py x=x.npy P=2 FLIP={word} --backend reference") == f"y: f32[2]\n{expected}\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_kernel_saved_on_windows(intent, encoding):
    Path("mes noyaux é.py").write_bytes(Path("kernels.py").read_text().replace("\n", "\r\n").encode(encoding))
    assert "(a.mean + b.mean) / 2" in intent("check 'mes noyaux é.py:moments' 'MISTAKE=mean of means'", 1)


def test_bf16_f64_and_a_function_as_a_constexpr(intent):
    save_file({"model.x": np.array([1, 2], ml_dtypes.bfloat16)}, "x.safetensors")
    intent("run scaled.py:scaled x=x.safetensors P=2 FLIP=no CHANGE=triple -o y.safetensors")
    y = load_file("y.safetensors")["y"]
    assert y.dtype == ml_dtypes.bfloat16 and y.tolist() == [3, 6]
    np.save("wide.npy", np.array([1 + 1e-12]))
    intent("run scaled.py x=wide.npy P=1 FLIP=no -o y.npy")
    assert np.load("y.npy").tolist() == [2 + 2e-12]
    assert intent("run scaled.py x=wide.npy T=f16 --cast P=1 FLIP=no") == "y: f16[1]\n[2.]\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan kernels.py:atend", "did you mean 'attend'"),
        ("plan kernels.py", "name a kernel"),
        ("plan kernel.py:attend", "did you mean 'kernels.py'"),
        ("plan scaled.py:double", "is not marked @intent.kernel"),
        ("plan tools.monoids:attend H=1 D=2", "missing Q=... K=..."),
        (f"plan kernels.py:attend {SHAPES} WINDOWS=3", "did you mean 'WINDOW'"),
        (f"plan kernels.py:attend {SHAPES} WINDOW=wide", "WINDOW must be an integer"),
        (f"plan kernels.py:attend {SHAPES} WINDOW = 3", "expected NAME=VALUE"),
        (f"plan kernels.py:attend {SHAPES} H=2", "H is given twice"),
        (f"plan kernels.py:attend {SHAPES} T=f61", "T must be a dtype"),
        (f"plan kernels.py:attend {SHAPES} --tile 0", "tile must be a positive integer"),
        (f"plan kernels.py:attend {SHAPES} --stage nowhere", "there is no stage 'nowhere'"),
        (f"plan kernels.py:attend {SHAPES} --target pdp11", "pdp11"),
        (f"plan kernels.py:attend {SHAPES} -o kernels.py", "cannot write 'kernels.py'"),
        ("plan kernels.py:moments M=-1 N=2", "M is a length"),
        ("plan scaled.py N=2 P=2 FLIP=maybe", "FLIP must be true or false"),
        ("plan scaled.py N=2 P=2 FLIP=0 CHANGE=broken", "scaled.py:27: NameError"),
        ("plan x.npy", "x.npy:1: this is not UTF-8 text"),
        ("run kernels.py:attend q=q.npy -o old.npz", "missing k=... v=... scale=..."),
        (f"run kernels.py:attend {ARRAYS} Q=5 -o old.npz", "'q' has Q = 12, but"),
        (f"run kernels.py:attend {ARRAYS} T=f16 -o old.npz", "--cast converts it"),
        (f"run kernels.py:attend {ARRAYS} out=q.npy -o old.npz", "'out' is an Out"),
        (f"run kernels.py:attend {ARRAYS} -o out.csv", "must end in .npz"),
        (f"run kernels.py:attend {ARRAYS} -o nowhere/out.npz", "there is no folder"),
        ("run kernels.py:moments x=q.npy -o old.npz", "'x' must be T[M, N]"),
        ("run scaled.py x=x.npy P=9 FLIP=0 -o old.npz", "out of bounds"),
    ],
)
def test_an_error_is_one_message_and_spoils_no_file(intent, line, message):
    Path("old.npz").write_text("old")
    error = intent(line, 1).removeprefix("café\n")
    assert error.startswith("error: ") and message in error and len(error.splitlines()) <= 2
    assert Path("old.npz").read_text() == "old"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = (\n", "bad.py:1: SyntaxError"),
        ("\nimport no_such_module\n", "bad.py:2: ModuleNotFoundError"),
        ("raise SystemExit(0)\n", "exits when it is imported"),
    ],
)
def test_a_file_that_cannot_be_imported(intent, text, message):
    Path("bad.py").write_text(text)
    assert message in intent("plan bad.py:kernel", 1)


def test_check(intent):
    assert intent("check kernels.py:moments M=2 --backend xla").startswith("assuming N=7\nmoments: ok")
    found = json.loads(intent("check kernels.py:attend 'MISTAKE=no rescale' --json", 1))
    assert not found["ok"] and [(x["law"], x["field"]) for x in found["failures"]] == [("summarize", "mix")]


def test_bench(intent, monkeypatch):
    monkeypatch.setattr(peak, "fma_gflops", lambda: 100.0)
    monkeypatch.setattr(peak, "bandwidth_gbs", lambda: 10.0)
    line = f"bench kernels.py:attend {SHAPES} --tile 64 --chunk 64 --seconds 0"
    found = json.loads(intent(f"{line} --json"))
    assert found["flops"] == 10 * 2 * (2 * 64 * 64 * 8) and found["output_bytes"] == 256 * 8 * 4
    assert found["share_of_limit"] == pytest.approx(found["flops"] / found["seconds"] / 100e9)
    assert "of this machine's FMA limit (100)" in intent(line)


def test_the_backward_pass_has_a_record_of_its_own(intent, monkeypatch):
    found = json.loads(intent(f"tune kernels.py:attend {SHAPES} --grad --wrt q --budget 0 --json"))
    assert found["kernel"] == "attend_backward" and "tuning record" not in intent(f"plan kernels.py:attend {SHAPES}")
    opened, read = [], records._read
    monkeypatch.setattr(records, "_read", lambda path, key: opened.append(str(path)) or read(path, key))
    q = np.ones((1, 256, 8), np.float32)
    jax.make_jaxpr(jax.grad(lambda x: monoids.attend.options()(x, q, q, 0.5).sum()))(q)
    assert opened == [found["record"]]
    assert "no float argument 'w'" in intent(f"tune kernels.py:attend {SHAPES} --grad --wrt w", status=1)
    assert "give --grad too" in intent(f"tune kernels.py:attend {SHAPES} --wrt q", status=1)


def test_tune_leaves_a_record_that_plan_reports(intent, cache):
    assert "1 plan tried" in intent(f"tune kernels.py:attend {SHAPES} --budget 0")
    assert list(cache.rglob("*.json")) and "tuning record" in intent(f"plan kernels.py:attend {SHAPES}")
