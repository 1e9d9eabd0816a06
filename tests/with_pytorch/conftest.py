import pytest
import torch


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return (lambda f: f) if request.param == "eager" else torch.compile(fullgraph=True, backend="aot_eager")
