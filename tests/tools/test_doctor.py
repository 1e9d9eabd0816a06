"""`intent doctor`, on a few small workloads."""

import pytest

from intent.doctor import examination as doctor
from intent.doctor.workloads import Input, Workload, workloads


@pytest.fixture
def only(monkeypatch):
    def choose(*extra):
        chosen = {"nn/causal": workloads(8, 8, 1)["nn/causal"], **{own.name: own for own in extra}}
        monkeypatch.setattr(doctor, "workloads", lambda *_: chosen)
        monkeypatch.setattr(doctor.dispatch, "compiled_backends", lambda platform: ("xla",))
        monkeypatch.setattr(doctor, "_SECONDS", 0)

    return choose


def test_reports_errors_and_timings(only, tmp_path):
    only(Workload("planted", lambda options, x: x * (2 if options.get("backend") == "xla" else 1), [Input((3,))]))
    assert not doctor.doctor(tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert [line.split(" | ")[0] for line in text.splitlines() if "FAILED" in line] == ["| planted"]
    assert "| jax.nn, XLA |" in text and "did not run" not in text
