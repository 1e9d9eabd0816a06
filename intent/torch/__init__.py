"""Kernels and JAX functions, for PyTorch. `docs/torch.md` describes it."""

import os

# JAX would take three quarters of a GPU's memory when it first uses one, and leave PyTorch the rest.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from intent.torch.sdpa import scaled_dot_product_attention
from intent.torch.wrapping import wrap

__all__ = ["scaled_dot_product_attention", "wrap"]
