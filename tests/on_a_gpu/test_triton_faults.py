"""Kernels that Triton's compiler, or the assembler, is known to get wrong unless Intent keeps clear."""

import pytest
from backends.triton_faults import FAULTS, agree


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name):
    kernel, arguments = FAULTS[name]
    expected = kernel.options(backend="reference")(*arguments)
    compiled = kernel.options(backend="gpu", emitter="triton")
    for _ in range(5):  # some faults are races
        found = compiled(*arguments)
        assert agree(found, expected), (found, expected)
