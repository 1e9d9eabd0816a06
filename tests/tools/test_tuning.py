import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tools import monoids

import intent
from intent.doctor.workloads import example, workloads
from intent.runtime import records
from intent.tuning.search import UNTUNED, _Trials, tune
from lowering.options import Options

ARGS = (*np.random.default_rng(0).standard_normal((3, 1, 24, 4), np.float32), np.float32(0.5))


def fresh(kernel=monoids.attend):
    """As in a new process: a kernel looks for a record once for each shape."""
    return intent.kernel(kernel._function)


def traced(kernel, *args, **kwargs):
    return kernel._trace(kernel._signature.arrange(args, kwargs))


def is_tuned(plan):
    return any("tuning record" in note for note in plan.notes)


@pytest.mark.slow
def test_the_search_finds_the_best_and_later_calls_use_it():
    def invented_time(trial):
        tile, chunk = trial.choice
        return (
            10 if trial.choice == UNTUNED or trial.schedule else 1 + abs(math.log(tile / 16)) + abs(math.log(chunk / 8))
        )

    outcome = tune(traced(monoids.attend, *ARGS), Options(), ARGS, math.inf, measure=invented_time)
    assert outcome.best.choice == (16, 8) and not any(trial.rejected for trial in outcome.trials)
    plan = fresh().lower(*ARGS)
    assert (plan.settings["tile"], plan.settings["chunk"]) == (16, 8) and is_tuned(plan)
    assert is_tuned(fresh().options(backend=plan.backend).lower(*ARGS))
    np.testing.assert_allclose(fresh()(*ARGS), fresh().options(backend="reference")(*ARGS), atol=1e-5)


@pytest.mark.slow
def test_the_search_reaches_single_decisions_and_records_them():
    program = traced(monoids.attend, *ARGS)
    wanted = next(own for own in fresh().lower(*ARGS).program.schedule if own.kind == "axis")
    forced = fresh().lower(*ARGS).program.schedule.changed(wanted, wanted.others[0])
    outcome = tune(program, Options(), ARGS, math.inf, measure=lambda trial: 1 if trial.schedule == forced else 2)
    assert outcome.best.schedule == forced
    assert f"schedule {wanted.name} = {wanted.others[0]}" in str(fresh().lower(*ARGS))
    np.testing.assert_allclose(fresh()(*ARGS), fresh().options(backend="reference")(*ARGS), atol=1e-5)


@pytest.mark.slow
def test_the_search_tries_the_long_chunks_of_a_gpus_gradient():
    workload = workloads(256, 64, 1)["examples/linear_attention"]
    kernel = example("linear_attention").linear_attention.options(backend="gpu", interpret=True)
    call = kernel.lower(*workload.shapes())._origin.gradient()[1]
    arrays = [np.zeros(buffer.shape, buffer.dtype.numpy) for buffer in call.program.inputs]
    space = _Trials(call.program, call.options, arrays, call.with_long_chunks)
    (move,) = (own for own in space.changes(space.untuned) if own[1][-1][0] == "gradient")
    trial = space.attempt(*move)
    assert not trial.rejected and trial.decisions.choices[0] == move[1][-1] != space.untuned.decisions.choices[0]


def test_a_candidate_that_changes_the_result_is_rejected():
    x = np.arange(16, dtype=np.float32).reshape(1, 16) ** 2
    program = traced(monoids.moments, x, MISTAKE="no cross term")
    outcome = tune(program, Options(backend="xla"), [x], math.inf, measure=lambda trial: 1.0)
    assert outcome.best is outcome.untuned
    assert any("changes 'variance'" in trial.rejected for trial in outcome.trials)


def test_a_record_is_only_for_its_program_shapes_and_device(monkeypatch):
    records.save(traced(monoids.attend, *ARGS), Options(), 8, 8, 1.0)
    assert is_tuned(fresh().lower(*ARGS))
    assert not is_tuned(fresh().lower(*ARGS, WINDOW=3))
    assert not is_tuned(fresh().lower(ARGS[0][:, :16], *ARGS[1:]))
    assert not is_tuned(fresh().options(chunk=16).lower(*ARGS))
    monkeypatch.setattr(records, "device", lambda: "another")
    assert not is_tuned(fresh().lower(*ARGS))


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\xfe{",
        b"[]",
        b"[" * 100_000,
        {"version": 3},
        {"tile": -4},
        {"chunk": "8"},
        {"key": {}},
        {"schedule": [1]},
    ],
    ids=lambda damage: str(damage)[:20],
)
@pytest.mark.slow
def test_a_damaged_record_costs_a_warning(damage):
    path = records.save(traced(monoids.attend, *ARGS), Options(), 8, 8, 1.0)
    path.write_bytes(
        damage if isinstance(damage, bytes) else json.dumps(json.loads(path.read_text()) | damage).encode()
    )
    with pytest.warns(UserWarning, match="ignoring the tuning record"):
        assert not is_tuned(fresh().lower(*ARGS))


def test_with_no_records_nothing_is_hashed_or_created(cache, monkeypatch):
    monkeypatch.setattr(records, "_key", lambda *_: pytest.fail("looked further than the folder"))
    assert not is_tuned(fresh().lower(*ARGS)) and not (cache / "tuning").exists()


CACHED_CALL = """
import jax, numpy as np
from tools.monoids import attend

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
x = np.linspace(0, 1, 64, dtype=np.float32).reshape(1, 16, 4)
out = np.asarray(jax.jit(lambda x: attend.options(backend="native")(x, x, x, 0.5))(x))
print(sum(hits), out.tobytes().hex())
"""


@pytest.mark.slow
def test_jaxs_persistent_cache_serves_a_native_kernel_to_another_process(tmp_path):
    tests = Path(__file__).parents[1]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)]),
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
    }
    first, second = (
        subprocess.check_output([sys.executable, "-c", CACHED_CALL], env=environment | {"PYTHONHASHSEED": seed}).split()
        for seed in "12"
    )
    assert (first[0], second[0]) == (b"0", b"1") and first[1] == second[1]
