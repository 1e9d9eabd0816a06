"""Kernels and JAX functions, for PyTorch. `docs/torch.md` describes it."""

import os

# JAX would take three quarters of a GPU's memory when it first uses one, and leave PyTorch the rest.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from intent.torch.sdpa import scaled_dot_product_attention
from intent.torch.transformers_attention import register_transformers
from intent.torch.transformers_loss import causal_lm_loss
from intent.torch.wrapping import wrap

__all__ = ["causal_lm_loss", "register_transformers", "scaled_dot_product_attention", "wrap"]
