"""Executables with kernels, in JAX's persistent cache and in a pickle."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import deserialize_and_load, serialize

import intent
from intent import ops

ON_A_MESH = """
import hashlib, json, sys, warnings
import jax, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
import intent, intent.language as I

@intent.kernel
def scaled(x: I.In[I.f32, ("M", "N")], y: I.Out[I.f32, ("M", "N")]):
    y[...] = x[...] * x[...] * float(sys.argv[1])

events, found, x = [], {}, np.arange(32, dtype=np.float32).reshape(4, 8)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.endswith("/cache_hits")))
for kind, backend in [("Auto", None), ("Explicit", None), ("Auto", "xla")][: int(sys.argv[2])]:
    mesh = jax.make_mesh((2,), ("d",), (getattr(jax.sharding.AxisType, kind),))
    rows = jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))
    lowered = jax.jit(lambda x: jax.vjp(scaled.options(backend=backend), x)[1](x)[0]).lower(rows)
    events.clear()
    with warnings.catch_warnings(record=True) as caught:
        compiled = lowered.compile()
    try:
        pickled, can_leave = serialize(compiled), True
        if not any(events):  # XLA cannot serialise again what it has read from a cache
            compiled = deserialize_and_load(*pickled)
    except intent.IntentError:
        can_leave = False
    assert np.array_equal(compiled(rows), 2 * float(sys.argv[1]) * x * x) and can_leave == bool(backend)
    found[f"{kind} {backend}"] = hashlib.sha256(lowered.as_text().encode()).hexdigest(), sum(events), len(caught)
print(json.dumps(found))
"""


@pytest.mark.slow
def test_jaxs_persistent_cache_serves_a_mesh(tmp_path, cache):
    (path := tmp_path / "mesh.py").write_text(ON_A_MESH)
    environment = os.environ | {
        "PYTHONPATH": str(Path(intent.__file__).parents[1]),
        "INTENT_CACHE_PLANS": "1",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }

    def run(factor, count):
        printed = subprocess.check_output([sys.executable, path, factor, count], env=environment)
        return [list(column) for column in zip(*json.loads(printed).values())]

    texts, hits, _ = run("2", "3")
    assert hits == [0, 0, 0] and run("2", "3") == [texts, [1, 1, 1], [0, 0, 0]]
    assert run("3", "1")[1] == [0]
    shutil.rmtree(cache)
    assert run("2", "1")[0] == texts[:1]


def test_an_executable_with_native_code_says_that_it_cannot_leave():
    x = np.zeros(2, np.float32)

    def compiled(backend):
        return jax.jit(lambda x: ops.softmax(x, options={"backend": backend})).lower(x).compile()

    with pytest.raises(intent.IntentError, match=r"softmax: .* cannot leave its process.*backend='xla'"):
        serialize(compiled("native"))
    again = deserialize_and_load(*serialize(compiled("xla")), execution_devices=jax.devices()[:1])
    assert again(x).tolist() == [0.5, 0.5]
