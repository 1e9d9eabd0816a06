"""Kernels and JAX functions, for PyTorch. `docs/torch.md` describes it."""

from intent.torch.wrapping import wrap

__all__ = ["wrap"]
