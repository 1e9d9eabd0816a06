"""By default the suite is kept to a few minutes on two slow cores. `INTENT_TEST_ALL=1` lifts every economy."""

import collections
import itertools
import os
from importlib import metadata

import pytest

EVERYTHING = "INTENT_TEST_ALL" in os.environ

# XLA's older emitters compile three times as fast. An unknown flag is fatal, hence the version.
if not EVERYTHING and metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0")


def pytest_collection_modifyitems(config, items):
    places, left_out = collections.defaultdict(itertools.count), []
    for item in () if EVERYTHING or any("[" in name for name in config.args) else items:
        if (mark := item.get_closest_marker("sampled")) and next(places[item.function]) % mark.args[0]:
            left_out.append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTENT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
