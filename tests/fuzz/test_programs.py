"""A few random kernels through each tier. `python -m fuzz` runs as many as are wanted, and `.ci/run` a few hundred."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from fuzz import campaign
from fuzz.programs import Program


def assert_agrees(seed, check):
    program = Program(seed)
    assert campaign.verdict(program.case, check)[0] == campaign.AGREED, campaign.reproducer(program, check)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_every_pass_keeps_the_results(seed):
    assert_agrees(seed, "passes")


@pytest.mark.parametrize("backend", campaign.BACKENDS)
@pytest.mark.parametrize("seed", [2, 3])
@pytest.mark.slow
def test_a_back_end_agrees_with_the_oracle(seed, backend):
    assert_agrees(seed, backend)


def test_a_planted_fault_shrinks_to_a_small_program(monkeypatch):
    def check(case):
        assert "I.flip" not in case.text, "wrong output: planted"

    monkeypatch.setitem(campaign.CHECKS, "xla", check)
    program = max(
        (own for own in map(Program, range(300)) if "I.flip" in own.case.text), key=lambda own: len(own.lines)
    )
    text = campaign.reproducer(program, "xla")
    assert "I.flip" in text and text.count("\n") < program.case.text.count("\n")


def test_a_program_that_hangs_is_named():
    code = "from fuzz.limit import limited\nwith limited('seed 7', 0.1):\n    while True: pass"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, timeout=60)
    assert done.returncode and b"seed 7 takes more than" in done.stdout


def test_refusals_are_no_pass():
    def complaints(refused):
        return list(campaign.complaints({"native": Counter(agreed=100 - refused, refused=refused)}))

    assert not complaints(5)
    assert complaints(6) == ["native: refused: 6 of 100 programs, and at most 5% may be"]


def test_the_programs_cover_the_language():
    cases = [Program(seed).case for seed in range(600)]
    text = "".join(case.text.partition("@intent.kernel")[2] for case in cases)
    wanted = (
        "I.InOut", "::-1", "while ", "break", "I.parallel", "ragged", "I.gather", "scatter_unique", "scatter_reduce",
        "arg_reduce", "I.cumprod", "region_fold", "floored(", "running(", "I.scan", "(1100,", "I.bool", "I.f16",
        "I.bf16", "I.f8e4m3fn", "I.f8e5m2", "I.sort", "I.argsort", "I.top_k", "I.solve_triangular", "I.buffer",
        "I.ragged", *(f"I.{kind}{bits}" for kind in "iu" for bits in (8, 16, 32, 64)),
    )  # fmt: skip
    assert [word for word in wanted if word not in text] == []
    assert {(case.order, case.tied) for case in cases} == {
        (order, tied) for order in ("values", "forward", "reverse", "second") for tied in (False, True)
    }
    assert any("F = I.f64" in case.text for case in cases)
