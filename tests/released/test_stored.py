"""What a released version stored still opens, and still means what it did."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released.programs import (
    BACKENDS,
    CALLS,
    CHUNK,
    DEVICE,
    LONG,
    NORMED,
    TILE,
    backward_of_normed,
    causal_mean,
    normed,
    smoothed,
)

import intent
import intent.language as I
from intent.runtime import records
from lowering.options import Options

STORED = Path(__file__).parent
RELEASES = ("6e3069d", "c8922ec")


@pytest.fixture(params=RELEASES)
def stored_records(request, cache, monkeypatch):
    shutil.copytree(STORED / request.param / "tuning", cache / "tuning")
    monkeypatch.setattr(records, "device", lambda: DEVICE)


def recorded_choice(kernel, args, **options):
    chosen = records.tuned(kernel._trace(args), Options(**options))
    return chosen.tile, chosen.chunk


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("release", RELEASES)
def test_a_plan_runs(release, name, backend):
    _, args, formula = CALLS[name]
    text = (STORED / release / f"{name}.{backend}.plan").read_text()
    plan = intent.parse_plan(text)
    assert str(plan) == text.replace("intent plan 1", "intent plan 2")
    if "tf32" in text:  # which the interpreter shows
        np.testing.assert_allclose(plan(*args), formula(*args), atol=2e-3)
        plan = intent.parse_plan(text.replace('precision="default"', 'precision="highest"'))
    np.testing.assert_allclose(plan(*args), formula(*args), atol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_a_tuning_record_applies(name, stored_records):
    kernel, args, _ = CALLS[name]
    assert recorded_choice(kernel, args) == (TILE, CHUNK)


@pytest.mark.parametrize("stored_records", RELEASES[1:], indirect=True)
def test_a_numbered_schedule_is_migrated_once_and_still_applies(stored_records, cache, monkeypatch):
    plans = [intent.kernel(causal_mean._function).lower(x) for x in (*CALLS["causal_mean"][1], LONG)]
    assert plans[0].schedule["axis:out[40,3]"] == "whole"
    assert (plans[1].schedule["tile:out[400]"], plans[1].schedule["chunk:x[400]"]) == (16, 32)
    assert all(plan.notes[-1].startswith("tuned: ") for plan in plans)
    stored = [json.loads(path.read_text()) for path in (cache / "tuning").rglob("*.json")]
    assert [own["schedule"] for own in stored if own["version"] == 2 and own["tile"] is None] == [plans[1].schedule]
    monkeypatch.setattr(records, "_by_site", lambda *_: pytest.fail("migrated twice"))
    assert str(intent.kernel(causal_mean._function).lower(LONG)) == str(plans[1])


@pytest.mark.parametrize("stored_records", RELEASES[1:], indirect=True)
def test_a_schedule_for_sites_that_the_plan_lacks_is_reported_as_stale(stored_records):
    with pytest.warns(UserWarning, match="stale: .*'axis.1'"):
        plan = intent.kernel(smoothed._function).lower(*CALLS["smoothed"][1])
    assert plan.notes[-1].startswith("stale: ") and "tuned" not in str(plan)


def test_a_scans_record_is_only_for_its_shapes_and_options(stored_records):
    (x,) = CALLS["smoothed"][1]
    assert recorded_choice(smoothed, [x[:-1]]) == (None, None)
    assert recorded_choice(smoothed, [x], backend="xla") == (None, None)


def test_tuning_again_takes_the_place_of_a_stored_record(stored_records):
    args = CALLS["smoothed"][1]
    records.save(smoothed._trace(args), Options(), 32, 64, 1.0)
    assert recorded_choice(smoothed, args) == (32, 64)


def test_a_record_applies_to_a_kernel_that_now_traces_to_another_program(stored_records):
    kernel, args = CALLS["histogram"][:2]
    other = dataclasses.replace(kernel._trace(args), body=CALLS["smoothed"][0]._trace(CALLS["smoothed"][1]).body)
    assert records.tuned(other, Options()).tile == TILE


def test_a_gradients_record_is_found_though_other_residuals_are_kept_now(cache):
    @intent.kernel
    def scaled(x: I.In[I.f32, ("N", "D")], y: I.Out[I.f32, ("N", "D")]):
        y[:, :] = x[:, :] / x[:, :].sum(0)[None]

    x = np.ones((3000, 20), np.float32)
    backward = scaled.lower(x)._origin.gradient()[1].program
    path = records.save(backward, Options(), 32, 64, 1.0)
    record = json.loads(path.read_text())
    record["shapes"]["saved_mean"] = "f32[20]"
    record["tracer"], record["key"]["program"] = 2, "0" * 64
    records._path(backward, record["key"]).write_text(json.dumps(record))
    path.unlink()
    assert intent.kernel(scaled._function).lower(x).backward().notes[-1].startswith("tuned: tile 32")


@pytest.mark.parametrize("shape", NORMED)
@pytest.mark.parametrize("stored_records", RELEASES[1:], indirect=True)
def test_a_gradients_schedule_applies_whether_or_not_its_residuals_changed(stored_records, shape):
    plan = backward_of_normed(shape).plan()
    chosen = dict(plan.schedule.choices)
    assert plan.notes[-1].startswith("tuned: ")
    assert (chosen[f"tile:d_x[{shape[0]}]"], chosen[f"chunk:d_y+saved_sum+x[{shape[0]}]"]) == (256, 32)


def test_a_record_applies_though_two_of_its_sites_are_now_one(cache):
    x = np.ones((3000, 200), np.float32)
    streams = ("stream.1", "yes"), ("stream.2", "no"), ("stream.3", "yes")
    path = records.save(normed._trace([x]), Options(), None, None, 1.0, (*streams, ("step.4", 16)))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 1}))
    plan = intent.kernel(normed._function).lower(x)
    assert plan.notes[-1].startswith("tuned") and plan.schedule["chunk:x[3000]#2"] == 16
