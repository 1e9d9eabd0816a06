"""Whole plans of the main example, for named machines, so that any change in them is seen and is meant."""

import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from lowering import cpus
from lowering.backends.dispatch import make_plan
from lowering.backends.native import backend as native
from lowering.text.printer import show

HERE = Path(__file__).parent


@pytest.mark.parametrize(("target", "way"), [("avx2", "forward"), ("avx2", "backward"), ("h100", "forward")])
@pytest.mark.slow
def test_causal_attention(target, way, assert_golden, monkeypatch):
    monkeypatch.setattr(native, "_processor", cpus.CPUS.get)  # with two cores, whatever the host has
    attention = runpy.run_path(str(HERE.parents[1] / "examples" / "attention.py"))["attention"]
    q = jax.ShapeDtypeStruct((1, 8, 1024, 64), jnp.bfloat16 if target == "h100" else jnp.float32)
    call, _ = attention.options(target=target)._prepare((q, q, q, 0.125), {"CAUSAL": True})
    plan = make_plan(call.gradient()[1].program if way == "backward" else call.program, call.options)
    assert_golden(HERE / "golden" / f"attention.{target}.{way}.plan", re.sub(r"\.py:\d+", ".py", show(plan)))
