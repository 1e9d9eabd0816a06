"""`intent doctor`: its processes, and what it concludes from their results."""

import functools
import os
import time

import numpy as np
import pytest

from intent.doctor import examination, jobs
from intent.doctor.processes import OUT_OF_TIME, Failure, Runner
from intent.doctor.workloads import workloads
from lowering.backends.gpu.hopper import trust


@pytest.mark.sampled(2)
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
    monkeypatch.setattr(examination, "workloads", lambda *size: {"nn/causal": workloads(*size)["nn/causal"]})
    return tmp_path / "report.md"


def test_checks_and_times_a_workload_beside_its_peer(report, monkeypatch):
    for sizes in (examination._CHECKED, examination._TIMED):
        monkeypatch.setitem(sizes, "cpu", (8, 8, 1, "float32"))
    monkeypatch.setattr(jobs.dispatch, "compiled_backends", lambda platform: ("xla",))
    monkeypatch.setattr(jobs, "SECONDS", 0)
    assert examination.doctor(report)
    assert "| nn/causal | plain XLA |" in report.read_text()


@pytest.mark.parametrize(
    ("error", "factor", "passes"),
    [
        (1e-3, 1, True),
        (1.0, 1, False),
        (np.nan, 1, False),
        (Failure("hung"), 1, False),
        (OUT_OF_TIME, 1, False),
        (0, 2, False),
    ],
)
def test_mosaic_becomes_the_default_only_if_it_passes_at_both_sizes(report, monkeypatch, error, factor, passes):
    def check(name, size, options):
        assert "## Largest error" in report.read_text()  # written as it goes
        return lambda: error if options else 0

    def timing(name, size, options):
        return lambda: jobs.Timing([1, 2], [np.ones(3) * (factor if options else 1)])

    machine = jobs.Machine("gpu", "1 x H100", {"mosaic": {"emitter": "mosaic"}, "xla": {}}, [])
    monkeypatch.setattr(jobs, "survey", lambda: lambda: machine)
    monkeypatch.setattr(jobs, "check", check)
    monkeypatch.setattr(jobs, "time_workload", timing)
    monkeypatch.setattr(examination, "peers", lambda *_: {})
    trust.record(not passes)
    assert examination.doctor(report) == trust.has_passed_here() == passes
