"""These tests run kernels on a real GPU, and fail without one: `pytest tests/on_a_gpu -n 8`."""

import os

import pytest

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the device


@pytest.fixture(autouse=True)
def gpu():
    import jax

    return jax.devices("gpu")[0]
