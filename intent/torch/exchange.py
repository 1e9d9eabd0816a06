"""Tensors as arrays, and arrays as tensors, in the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from lowering.errors import IntentError

_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
_JAX_DTYPES = {getattr(torch, name): jnp.dtype(name) for name in _NAMES}
_TORCH_DTYPES = {own: theirs for theirs, own in _JAX_DTYPES.items()}
_BITS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8, torch.float8_e5m2: torch.int8}
"""NumPy lacks these floats, so they pass as integers of their width."""


class TensorSpec(NamedTuple):
    """What a program knows of one tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def check_dense(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        advice = "use torch.export or make_fx" if isinstance(tensor, torch.fx.Proxy) else "it cannot go beside tensors"
        raise IntentError(f"{name} is a {type(tensor).__name__}, and no tensor: {advice}")
    if tensor.is_nested:
        raise IntentError(f"{name} is a nested tensor: pass its values and offsets, or pad it")
    if tensor.layout != torch.strided:
        raise IntentError(f"{name} is a sparse tensor: pass its indices and values, or call .to_dense()")


def form_of(name: str, tensor: torch.Tensor) -> TensorSpec:
    check_dense(name, tensor)
    return TensorSpec(tuple(map(int, tensor.shape)), tensor.dtype)


def jax_dtype(name: str, dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in _JAX_DTYPES:
        raise IntentError(f"{name} holds {dtype}, which JAX cannot take")
    return _JAX_DTYPES[dtype]


def has_dtype(like: Any) -> bool:
    """Whether a tensor can hold a value of this type of JAX's."""
    return getattr(like, "dtype", None) in _TORCH_DTYPES


def torch_dtype(dtype: Any) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        raise IntentError(f"a result holds {dtype}, which PyTorch cannot take")
    return _TORCH_DTYPES[dtype]


def common_device(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> torch.device:
    for name, tensor in zip(names, tensors):
        if tensor.device != tensors[0].device:
            first = f"{names[0]} is on {tensors[0].device}"
            raise IntentError(f"{name} is on {tensor.device}, but {first}: move them to one device")
    return tensors[0].device if tensors else torch.device("cpu")


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """That of `torch.autocast`, if it is on for the tensor's device."""
    kind = tensor.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def jax_device(name: str, device: torch.device) -> Any:
    try:
        return jax.local_devices(backend=device.type)[device.index or 0]
    except (RuntimeError, IndexError):
        advice = "move it with .cpu()" + ", or install JAX with CUDA" * (device.type == "cuda")
        raise IntentError(f"{name} is on {device}, where JAX does not run here: {advice}") from None


def narrowed(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """PyTorch's 64-bit integers, for a program that takes 32 bits."""
    narrow = tensor.to(dtype)
    if not torch.equal(narrow.to(tensor.dtype), tensor):
        raise IntentError(f"{name} holds an integer of more than 32 bits, but the function takes {dtype}")
    return narrow


def as_array(tensor: torch.Tensor) -> Any:
    """On a CPU both ways lead through NumPy's views, which cost far less than JAX's own DLPack."""
    if not tensor.is_cpu:
        return jax.dlpack.from_dlpack(tensor.detach().contiguous())
    if tensor.dtype in _BITS:
        return tensor.contiguous().view(_BITS[tensor.dtype]).numpy().view(_JAX_DTYPES[tensor.dtype])
    return tensor.contiguous().numpy(force=True)


def as_tensor(array: jax.Array, is_cpu: bool) -> torch.Tensor:
    """The caller may then change the inputs. On a GPU it is PyTorch's stream that waits for the array, not the host."""
    if not is_cpu:
        return torch.from_dlpack(array)
    view = np.asarray(array)
    dtype = _TORCH_DTYPES[view.dtype]
    bits = view.view(_JAX_DTYPES[_BITS[dtype]]) if dtype in _BITS else view
    tensor = torch.from_dlpack(bits.__dlpack__(max_version=(1, 0)))  # the first version that takes a read-only view
    return tensor.view(dtype) if dtype in _BITS else tensor
