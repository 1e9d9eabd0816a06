"""The counts to which the architecture keeps."""

import ast
import inspect

from lowering import thresholds
from lowering.passes.pipeline import SHARED


def test_at_most_fifteen_thresholds_are_not_derived_from_others_or_from_the_hardware():
    assignments = (own for own in ast.parse(inspect.getsource(thresholds)).body if isinstance(own, ast.Assign))
    literal = (own for own in assignments if not any(isinstance(x, ast.Name) for x in ast.walk(own.value)))
    names = [x.id for own in literal for x in ast.walk(own) if isinstance(x, ast.Name)]
    assert 0 < len(names) <= 15, names


def test_at_most_24_passes_are_shared():
    assert len({*SHARED, "ties"}) <= 24
