import pytest

from lowering.backends.native import engine
from lowering.cpus import CPUS

TARGETS = ["cpu", *["avx2"] * engine.runs_here(CPUS["avx2"])]


@pytest.fixture(params=TARGETS)
def native(request):
    return lambda kernel, **options: kernel.options(backend="native", target=request.param, **options)
