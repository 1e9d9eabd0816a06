"""A few random kernels on every back end. `fuzz/compare.py` runs as many as are wanted."""

import pytest
from fuzz import compare
from fuzz.programs import Program


def quick(program):
    return len(program.lines) <= 20 and max(program.sizes.values()) < 64


SEEDS = [seed for seed in range(40) if quick(Program(seed))]
CASES = [(seed, backend) for seed in SEEDS for backend in ("reference", "native", ("xla", "gpu", "tpu")[seed % 3])]


@pytest.mark.parametrize(("seed", "backend"), CASES)
@pytest.mark.sampled(4)
def test_agrees_with_the_reference(seed, backend):
    program = Program(seed)
    assert not compare.fault(program, backend), compare.reproducer(program, backend)


def test_a_planted_fault_shrinks_to_a_small_program(monkeypatch):
    def check(text, *_):
        assert "I.flip" not in text, "wrong output: planted"

    monkeypatch.setattr(compare, "check", check)
    program = max((own for own in map(Program, range(100)) if "I.flip" in str(own)), key=lambda own: len(own.lines))
    text = compare.reproducer(program, "xla")
    assert "I.flip" in text and text.count("\n") < len(program.lines) / 2
    assert compare.define(text)._signature.parameters
