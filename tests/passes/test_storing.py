"""Storing a value or computing it again follows from the machine's rates, and each such choice can be forced."""

import dataclasses
from pathlib import Path

import pytest
from passes.machines import SMALL_UNIT

from lowering.backends.gpu.passes.operands import hoist_operands
from lowering.machine import Machine, MatrixUnit
from lowering.options import Options
from lowering.schedule.space.storing import is_worth_storing
from lowering.text.parser import parse

PLAIN = Machine("plain", 1, lanes=8, instructions=1, shared_bytes=0, shared_bandwidth=16, memory_bandwidth=4)
"""A store and a load of 4 bytes take 2 cycles, each later load a quarter, and 8 operations one."""


@pytest.mark.parametrize(
    ("counts", "pays"),
    [
        ({"repeats": 1, "operations": 1e9}, False),
        ({"repeats": 2, "operations": 17}, False),
        ({"repeats": 2, "operations": 19}, True),
        ({"repeats": 2, "operations": 19, "launches": 1}, False),
        ({"repeats": 1000, "operations": 1}, False),
        ({"repeats": 1000, "operations": 1, "read": 4}, True),
        ({"repeats": 1000, "operations": 1, "is_prefetched": True}, True),
    ],
)
def test_work_is_weighed_against_bytes(counts, pays):
    assert is_worth_storing(PLAIN, 4, **counts) is pays


def test_a_matrix_unit_makes_a_product_cheap_to_repeat():
    fast = dataclasses.replace(PLAIN, matrix=MatrixUnit(16, rounds=True))
    assert [is_worth_storing(machine, 4, 2, terms=64) for machine in (PLAIN, fast)] == [True, False]


def test_hoisting_follows_the_rates_unless_its_site_is_forced():
    plan = parse((Path(__file__).parent / "golden/hoisting.before").read_text())

    def stored(schedule=(), **rates):
        target = dataclasses.replace(SMALL_UNIT, machine=dataclasses.replace(SMALL_UNIT.machine, **rates))
        return bool(hoist_operands(plan, target.scheduler(Options(schedule=schedule))).temporaries)

    slow_memory = {"shared_bytes": 0, "memory_bandwidth": 1e-3}
    assert stored() and not stored((("hoist:scales", "no"),))
    assert not stored(**slow_memory) and stored((("hoist:scales", "yes"),), **slow_memory)
