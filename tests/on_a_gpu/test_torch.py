"""`intent.torch` on tensors of a GPU."""

import os
import subprocess
import sys

import torch

import intent.torch
from intent import nn

attend = intent.torch.wrap(lambda q, k, v: nn.dot_product_attention(q, k, v, is_causal=True))


def tensors():
    return torch.randn(3, 1, 1024, 4, 64, device="cuda", dtype=torch.bfloat16).unbind()


def expected(q, k, v):
    swapped = (x.transpose(1, 2).float() for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*swapped, is_causal=True).transpose(1, 2)


def test_a_call_is_ordered_on_the_stream_and_the_host_does_not_wait():
    q, k, v = tensors()
    attend(q, k, v)
    wanted, late, slept = expected(q, k, v), torch.zeros_like(v), torch.cuda.Event()
    torch.cuda._sleep(10**10)  # clocks
    slept.record()
    late.copy_(v)
    found = attend(q, k, late)
    assert not slept.query()
    late.zero_()
    torch.testing.assert_close(found.float(), wanted, atol=3e-2, rtol=0)


def test_jax_leaves_the_memory_to_pytorch():
    script = (
        "import torch, intent.torch, jax; intent.torch.wrap(jax.numpy.sin)(torch.ones(9, device='cuda'));"
        "print(jax.devices()[0].memory_stats()['pool_bytes'])"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert int(done.stdout) < 1 << 28
