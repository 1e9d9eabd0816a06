"""Machine code is kept on disk. Whatever is wrong with that folder, a call gives the right result."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import joblib
import pytest

from lowering import cache as disk
from lowering.backends.gpu.hopper import trust

KERNEL = """
import sys
import numpy as np
import intent
import intent.language as I
from lowering.backends.native import engine

@intent.kernel
def scaled(x: I.In[I.f32, ("N",)], y: I.Out[I.f32, ("N",)]):
    y[:] = x[:] * float(sys.argv[1])

compiled, optimized = [], engine._optimized
engine._optimized = lambda *args: compiled.append(1) or optimized(*args)
print(scaled.options(backend="native")(np.ones(100, np.float32)).sum(), len(compiled) > 0)
"""


class Maker:
    def __init__(self, content=b"made" * 20_000):
        self.calls, self.content = 0, content

    def __call__(self):
        self.calls += 1
        return self.content


def entries(cache):
    return list((cache / "kernels").glob("*/*/*"))


@pytest.mark.slow
def test_a_later_process_compiles_only_what_changed(tmp_path):
    path = tmp_path / "scaled.py"
    path.write_text(KERNEL)

    def start(factor):
        return subprocess.Popen([sys.executable, path, factor], stdout=subprocess.PIPE, text=True)

    racing = [start("2"), start("2")]
    assert [process.communicate()[0].split()[0] for process in racing] == ["200.0", "200.0"]
    later = [start("2"), start("3")]
    assert [process.communicate()[0] for process in later] == ["200.0 False\n", "300.0 True\n"]


@pytest.mark.slow
def test_from_a_zipped_package(cache, tmp_path):
    root, bundle = Path(disk.__file__).parents[1], tmp_path / "bundle.zip"
    with zipfile.ZipFile(bundle, "w") as archive:
        for path in (*root.glob("intent/**/*.py"), *root.glob("lowering/**/*.py")):
            archive.write(path, path.relative_to(root))
    program = """
import numpy as np
from intent import ops
from lowering.backends.gpu.hopper import trust
from lowering.backends.gpu.triton import compiler
assert "bundle.zip" in ops.__file__ and compiler._WORKER.read_text()
print(trust._name(), ops.softmax(np.zeros(2, "f4"), options={"backend": "native"}).tolist())
"""
    environment = os.environ | {"PYTHONPATH": str(bundle)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=tmp_path, text=True)
    assert printed == f"{trust._name()} [0.5, 0.5]\n" and entries(cache)


def test_an_entry_is_made_once_and_is_private(cache):
    make = Maker()
    assert disk.remembered("a", make) == disk.remembered("a", make) == make.content
    assert make.calls == 1
    assert stat.S_IMODE((cache / "kernels").stat().st_mode) == 0o700


def test_a_damaged_entry_is_never_given_and_comes_back(cache):
    make = Maker(b"code")
    disk.remembered("a", make)
    (path,) = entries(cache)
    whole = path.read_bytes()
    flipped = [whole[:k] + bytes([byte ^ 1 << k % 8]) + whole[k + 1 :] for k, byte in enumerate(whole)]
    for damaged in (*flipped, *(whole[:length] for length in range(len(whole)))):
        path.write_bytes(damaged)
        assert disk.remembered("a", make) == b"code"
        calls = make.calls
        assert disk.remembered("a", make) == b"code" and make.calls == calls
    assert make.calls > len(whole)


def test_an_entry_is_not_taken_for_another(cache):
    disk.remembered("a", Maker(b"one"))
    (first,) = entries(cache)
    disk.remembered("b", Maker(b"two"))
    (second,) = set(entries(cache)) - {first}
    shutil.copy(first, second)
    assert disk.remembered("b", Maker(b"two")) == b"two"


def test_a_folder_that_is_deleted_while_a_kernel_compiles_comes_back(cache):
    make = Maker()
    assert disk.remembered("a", lambda: shutil.rmtree(cache) or make()) == disk.remembered("a", make)
    assert make.calls == 1


def test_a_folder_that_cannot_be_made_costs_only_time(cache):
    cache.write_text("a file is in the way")
    make = Maker()
    assert disk.remembered("a", make) == disk.remembered("a", make) == make.content
    assert not trust.has_passed_here()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_still_gives_what_it_has(code, monkeypatch, recwarn):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    kept, new = Maker(), Maker()
    disk.remembered("kept", kept)
    with monkeypatch.context() as patch:
        patch.setattr(joblib.numpy_pickle, "dump", refuse)
        assert disk.remembered("kept", kept) == disk.remembered("new", new) == new.content
    assert disk.remembered("new", new) == disk.remembered("new", new)
    assert (kept.calls, new.calls) == (1, 2) and not recwarn


def test_code_is_not_taken_from_a_folder_that_others_can_write(cache):
    make = Maker()
    disk.remembered("a", make)
    os.chmod(cache / "kernels", 0o777)
    disk.remembered("a", make)
    assert make.calls == 2


@pytest.mark.parametrize(("limit", "most"), [("_MOST_BYTES", 1 << 20), ("_MOST_ENTRIES", 12)])
def test_the_oldest_entries_make_room(cache, monkeypatch, limit, most):
    monkeypatch.setattr(disk, limit, most)
    monkeypatch.setattr(disk, "_SHARDS", 4)
    make = Maker()
    for key in range(40):
        for path in entries(cache):
            os.utime(path, (path.stat().st_atime - 10,) * 2)
        assert disk.remembered(str(key), make) == disk.remembered(str(key), make)
    assert make.calls == 40 and len(entries(cache)) == 12
    assert sum(path.stat().st_size for path in entries(cache)) <= 1 << 20


def test_the_folder_is_where_released_versions_keep_tuning_records(monkeypatch, tmp_path):
    monkeypatch.delenv("INTENT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "chosen"))
    assert disk.cache_folder() == tmp_path / "chosen" / "intent"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert disk.cache_folder() == tmp_path / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "intent"


def test_a_user_with_no_home(monkeypatch, tmp_path):
    for name in ("INTENT_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert not disk.cache_folder().is_dir()
    assert disk.remembered("a", Maker(b"code")) == b"code"
