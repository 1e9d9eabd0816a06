"""XLA compiles without optimising, which is quicker, unless `INTENT_TEST_OPTIMIZED` is set."""

import gc
import importlib
import os
from importlib import metadata

import pytest

JAXLIB = tuple(map(int, metadata.version("jaxlib").split(".")[:2]))
# An unknown flag is fatal, hence the versions. Splitting a module among threads adds a quarter to its compiling.
flags = ["--xla_cpu_parallel_codegen_split_count=1"] * (JAXLIB <= (0, 12))
if "INTENT_TEST_OPTIMIZED" not in os.environ:
    flags += ["--xla_backend_optimization_level=0"]
    flags += ["--xla_cpu_use_fusion_emitters=false"] * (JAXLIB == (0, 10))  # the older ones are three times as fast
os.environ.setdefault("XLA_FLAGS", " ".join(flags))

# Many tests change the compiler, or watch it work, and no key sees that.
os.environ.setdefault("INTENT_CACHE_PLANS", "0")


class RegisteredTypes:
    def __contains__(self, kind):
        return jax_trees.is_tree_node(kind)


# Flax 0.12.12 imports this private table for nnx, and JAX 0.12.2 no longer has it. Flax only asks what is in it.
jax_trees = importlib.import_module("jax._src.tree_util")
vars(jax_trees).setdefault("_registry", RegisteredTypes())


def pytest_collection_finish():
    """The passes make many objects, and each of the collections that they set off would walk all of JAX."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    """JAX recurses as deeply as the passes do."""
    from lowering.limits import with_room_for_frames

    item.runtest = with_room_for_frames(item.runtest)


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files that tests compare texts with")


@pytest.fixture
def assert_golden(request):
    from lowering.ir import builder

    for entry in builder._interned.copy().values():
        if (node := entry()) is not None:
            node.name = ""  # equal nodes are one object, which an earlier test's kernel may have named

    def compare(path, text):
        if request.config.getoption("update_golden"):
            path.write_text(text)
        assert text == path.read_text(), "if the change is meant, run pytest --update-golden and read the diff"

    return compare


@pytest.fixture(autouse=True)
def cache(request, tmp_path, monkeypatch):
    """It starts empty. The examples and the manual keep their plans in it, as they do for users."""
    if request.path.name == "test_docs.py" or request.path.parent.name == "examples":
        monkeypatch.setenv("INTENT_CACHE_PLANS", "1")
    monkeypatch.setenv("INTENT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
