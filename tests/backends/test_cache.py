"""Machine code is kept on disk. Whatever is wrong with that folder, a call gives the right result."""

import os
import stat
import subprocess
import sys

import pytest

from lowering import cache as disk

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
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return b"made" * 20_000


def as_a_new_process(key, make):
    disk._opened.cache_clear()
    return disk.remembered(key, make)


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


def test_an_entry_is_made_once_and_is_private(cache):
    make = Maker()
    assert as_a_new_process("a", make) == as_a_new_process("a", make)
    assert make.calls == 1
    assert stat.S_IMODE((cache / "kernels").stat().st_mode) == 0o700


@pytest.mark.parametrize("pattern", ["**/*.val", "*.db"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_damage_costs_only_time(cache, pattern, damage):
    make = Maker()
    expected = as_a_new_process("a", make)
    disk._opened(cache / "kernels").close()
    (path,) = (cache / "kernels").glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert as_a_new_process("a", make) == expected
    assert make.calls == 2


def test_a_folder_that_cannot_be_made_costs_only_time(cache):
    cache.write_text("a file is in the way")
    make = Maker()
    assert as_a_new_process("a", make) == as_a_new_process("a", make) == Maker()()


def test_code_is_not_taken_from_a_folder_that_others_can_write(cache):
    make = Maker()
    as_a_new_process("a", make)
    os.chmod(cache / "kernels", 0o777)
    as_a_new_process("a", make)
    assert make.calls == 2


def test_the_oldest_entries_make_room(cache, monkeypatch):
    monkeypatch.setattr(disk, "_MOST_BYTES", 1 << 20)
    for key in range(60):
        disk.remembered(str(key), Maker())
    assert sum(path.stat().st_size for path in (cache / "kernels").glob("**/*.val")) <= 1 << 20
