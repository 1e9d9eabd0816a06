"""By default the suite is kept to a few minutes on two slow cores.

| variable | effect |
|---|---|
| `INTENT_TEST_OPTIMIZED=1` | XLA compiles at its normal optimisation level, as it does for users |
| `INTENT_TEST_TURN=N` | which share of each sampled family runs; by default the number of commits, so that it rotates |
| `INTENT_TEST_ALL=1` | every case runs, optimised |
"""

import collections
import importlib
import itertools
import os
import subprocess
import zlib
from importlib import metadata

import pytest

EVERYTHING = "INTENT_TEST_ALL" in os.environ

if not EVERYTHING and "INTENT_TEST_OPTIMIZED" not in os.environ:
    # XLA's older emitters compile three times as fast. An unknown flag is fatal, hence the version.
    older_emitters = " --xla_cpu_use_fusion_emitters=false" * metadata.version("jaxlib").startswith("0.10.")
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + older_emitters)


class RegisteredTypes:
    def __contains__(self, kind):
        return jax_trees.is_tree_node(kind)


# Flax 0.12.12 imports this private table for nnx, and JAX 0.12.2 no longer has it. Flax only asks what is in it.
jax_trees = importlib.import_module("jax._src.tree_util")
vars(jax_trees).setdefault("_registry", RegisteredTypes())


def turn(config):
    commits = subprocess.run("git rev-list --count HEAD", shell=True, cwd=config.rootpath, capture_output=True).stdout
    return int(os.environ.get("INTENT_TEST_TURN") or commits or 0)


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files that tests compare texts with")


def pytest_report_header(config):
    return "every case runs" if EVERYTHING else f"sampled families: turn {turn(config)}"


def pytest_collection_modifyitems(config, items):
    first = turn(config)
    places, left_out = collections.defaultdict(lambda: itertools.count(first)), []
    for item in () if EVERYTHING or any("[" in name for name in config.args) else items:
        mark = item.get_closest_marker("sampled")
        # Each family starts at a place of its own, so that the small ones do not all run on the same turn.
        if mark and (next(places[item.function]) + zlib.crc32(item.originalname.encode())) % mark.args[0]:
            left_out.append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def assert_golden(request):
    from lowering.ir import builder

    for node in list(builder._interned.values()):
        node.name = ""  # equal nodes are one object, which an earlier test's kernel may have named

    def compare(path, text):
        if request.config.getoption("update_golden"):
            path.write_text(text)
        assert text == path.read_text(), "if the change is meant, run pytest --update-golden and read the diff"

    return compare


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTENT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
