"""`intent doctor`: its processes, and what it concludes from their results."""

import functools
import os
import time

import jax
import numpy as np
import pytest

from intent.doctor import examination, jobs, racing
from intent.doctor.processes import OUT_OF_TIME, JobFailure, Runner
from intent.doctor.workloads import difference, everything, workloads
from lowering.backends.gpu.hopper import trust
from lowering.errors import IntentError


@pytest.mark.slow
def test_a_job_that_hangs_or_aborts_costs_only_its_own_result():
    working, aborting, raising, hanging = (
        functools.partial(functools.partial, *call)
        for call in ((abs, -3), (os._exit, 7), (int, "x"), (time.sleep, 600))
    )
    results = list(Runner(2, 5, time.monotonic() + 60).together([hanging, aborting, raising, working]))
    assert [getattr(own, "reason", own) for own in results] == [
        "no answer in 5 s",
        "the process ended with the code 7",
        "ValueError: invalid literal for int() with base 10: 'x'",
        3,
    ]
    assert list(Runner(2, 5, time.monotonic()).undisturbed([working])) == [OUT_OF_TIME]


class Here(Runner):
    """Runs jobs in this process."""

    def together(self, jobs):
        return (job()() for job in jobs)

    undisturbed = together


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.setattr(examination, "Runner", Here)
    monkeypatch.setattr(examination, "everything", lambda *size: {"nn/causal": workloads(*size)["nn/causal"]})
    monkeypatch.setattr(examination, "has_torch", lambda: False)
    monkeypatch.setattr(examination, "in_torch", lambda *_: {})
    return tmp_path / "report.md"


def test_checks_and_times_a_workload_beside_its_peer(report, monkeypatch):
    for sizes in (examination._CHECKED, examination._TIMED):
        monkeypatch.setitem(sizes, "cpu", (8, 8, 1, "float32"))
    monkeypatch.setattr(jobs.dispatch, "compiled_backends", lambda platform: ("xla",))
    monkeypatch.setattr(racing, "ROUNDS", 1)
    assert examination.doctor(report)
    assert "| nn/causal | plain XLA |" in report.read_text() and " MiB |" in report.read_text()
    assert "| workload | default | xla |" in report.read_text()


def test_a_time_that_is_partly_xlas_says_so_and_chosen_workloads_give_no_verdict(report, monkeypatch):
    timings = {"mosaic": jobs.Timing([1, 2], [np.ones(3)], fallback="fallback: why"), "xla": jobs.Timing([1, 2], [1])}
    machine = jobs.Platform("gpu", "1 x H100", {"mosaic": {"emitter": "mosaic"}, "xla": {}}, [])
    monkeypatch.setattr(jobs, "survey", lambda: lambda: machine)
    monkeypatch.setattr(jobs, "check", lambda name, size, ways: lambda: dict.fromkeys(ways, jobs.Checked(0)))
    monkeypatch.setattr(jobs, "time_workload", lambda *_: lambda: timings)
    assert examination.doctor(report, ["nn/causal"]) and not trust.has_passed_here()
    assert "| Intent, mosaic (fallback: why) |" in report.read_text()
    with pytest.raises(IntentError, match="no workload 'nn/casual'; there are 'nn/causal'"):
        examination.doctor(report, ["nn/casual"])


def test_a_nan_must_stand_in_just_the_right_places():
    workload = everything(40, 8, 2)["nn/causal, with a NaN"]
    found, expected = (
        workload.function({"backend": own}, gradients=True)(*workload.arrays()) for own in ("native", "reference")
    )
    assert difference(found, expected) < 1e-5 and (expected[0] == -1).sum() == 20
    plain = jax.nn.dot_product_attention(*workload.arrays(), is_causal=True)  # whose zeros are not strong
    assert difference([np.nan_to_num(plain, nan=-1)], expected[:1]) > 0.1


@pytest.mark.parametrize(
    ("error", "factor", "passes"),
    [
        (1e-3, 1, True),
        (1.0, 1, False),
        (np.nan, 1, False),
        (JobFailure("hung"), 1, False),
        (OUT_OF_TIME, 1, False),
        (0, 2, False),
    ],
)
def test_mosaic_becomes_the_default_only_if_it_passes_at_both_sizes(report, monkeypatch, error, factor, passes):
    outcome = error if isinstance(error, JobFailure) else jobs.Checked(error)

    def check(name, size, ways):
        assert "## Largest error" in report.read_text()  # written as it goes
        return lambda: {way: outcome if way == "mosaic" else jobs.Checked(0) for way in ways}

    def timing(name, size, ways):
        return lambda: {way: jobs.Timing([1, 2], [np.ones(3) * (factor if ways[way] else 1)]) for way in ways}

    machine = jobs.Platform("gpu", "1 x H100", {"mosaic": {"emitter": "mosaic"}, "xla": {}}, [])
    monkeypatch.setattr(jobs, "survey", lambda: lambda: machine)
    monkeypatch.setattr(jobs, "check", check)
    monkeypatch.setattr(jobs, "time_workload", timing)
    trust.record(not passes)
    assert examination.doctor(report) == trust.has_passed_here() == passes
