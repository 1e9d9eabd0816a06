"""Attention of one query on a CPU, with no derivative, as in generating tokens.

A call through XLA would take longer than this little work, and padding would copy the whole cache. So the kernel is
planned for one head of keys, and its machine code runs on the tensors where they lie.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch

from intent.runtime.keys import matmul_precision
from intent.torch import threads
from intent.torch.exchange import jax_dtype
from intent.torch.forks import refuse_if_forked
from intent.torch.padded import LENGTHS, Variant, prepared
from intent.torch.programs import MOST_KEPT
from lowering.backends.native.direct import Job
from lowering.backends.native.strided import job_header
from lowering.buckets import bucket
from lowering.errors import Unsupported
from lowering.jax_internals import register_backend_cache
from lowering.machine import Machine

_FEWEST_KEYS = 512
"""Blocks past the true length are skipped and nothing is padded, so a long bucket costs little."""
_THREAD_BYTES = int(Machine.waking * Machine.near_bandwidth)
"""Of keys and values. Wherever they lie, so many take longer to read than a thread takes to wake."""


@functools.lru_cache(MOST_KEPT)
def _loop(
    variant: Variant, _precision: object, dtype: torch.dtype, group: int, most: int, D: int, DV: int, *others: Any
) -> tuple[int, ...] | None:
    """`others` are the shapes and types of the further inputs."""
    forms = [((1, group, 1, D), dtype), ((1, 1, most, D), dtype), ((1, 1, most, DV), dtype), ((2,), torch.int32)]
    forms += ((3,), torch.promote_types(dtype, torch.float32)), *others
    types = [jax.ShapeDtypeStruct(shape, jax_dtype(name, dtype)) for name, (shape, dtype) in zip(variant.inputs, forms)]
    with jax.enable_x64(any(dtype.itemsize == 8 for _, dtype in forms)):
        kernel, arguments = prepared(variant, LENGTHS, *types)
        plan = kernel.options(target="cpu").lower(*arguments)
    try:
        return job_header(plan.program)
    except Unsupported:
        return None


register_backend_cache(_loop, "decoding programs of intent.torch")


def _one_head(name: str, shape: torch.Size, group: int, keys: int, most: int) -> tuple[tuple[int, ...], list[int]]:
    """Of a further input: its shape in the plan, its strides along sequences and heads, and its true size."""
    if name == "sinks":
        return (group,), [0, group, group]
    heads, length = shape[1] if name == "mask" else 1, shape[-1]
    planned = *[1] * (len(shape) - 1), most if length == keys and name != "query_ids" else 1
    return planned, [(shape[0] > 1) * heads * length, (heads > 1) * length, length]


def decoded(
    variant: Variant,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: Sequence[int],
    factors: Sequence[float],
    others: Mapping[str, torch.Tensor],
) -> torch.Tensor | None:
    """Of tensors [B, H, N, D] whose shapes have been checked. None for a call that needs the general way."""
    (B, H, Q, D), (keys, HK, K, _), (values, HV, _, DV) = query.shape, key.shape, value.shape
    if Q != 1 or HK != HV or not B * H * K * D * DV or "seed" in others:
        return None
    if H != HK and "mask" in others and others["mask"].shape[1] > 1:  # a group's rows would lie too close together
        return None
    refuse_if_forked()
    group, most, dtype = H // HK, bucket(K) if K > _FEWEST_KEYS else _FEWEST_KEYS, query.dtype
    query, key_strides, value_strides, size = query.contiguous(), key.stride(), value.stride(), dtype.itemsize
    if key_strides[2:] != (D, 1):
        key_strides = (key := key.contiguous()).stride()
    if value_strides[2:] != (DV, 1):
        value_strides = (value := value.contiguous()).stride()
    integers, reals = array.array("i", (1, 1, K, *bounds)), array.array("d" if size == 8 else "f", factors)
    places = [
        (address := integers.buffer_info()[0]), 0, 0, 3 * 4,
        query.data_ptr(), H * D * size, group * D * size, group * D * size,
        key.data_ptr(), (keys > 1) * key_strides[0] * size, key_strides[1] * size, K * D * size,
        value.data_ptr(), (values > 1) * value_strides[0] * size, value_strides[1] * size, K * DV * size,
        address + 3 * 4, 0, 0, 2 * 4,
        reals.buffer_info()[0], 0, 0, 3 * reals.itemsize,
    ]  # fmt: skip
    held, forms = [query, key, value, integers, reals], []
    for name, tensor in others.items():
        held.append(tensor := tensor.contiguous())
        form, strides = _one_head(name, tensor.shape, group, K, most)
        forms.append((form, tensor.dtype))
        places += tensor.data_ptr(), *[stride * tensor.itemsize for stride in strides]
    if (loop := _loop(variant, matmul_precision(), dtype, group, most, D, DV, *forms)) is None:
        return None
    output = torch.empty_like(query) if D == DV else query.new_empty(B, H, 1, DV)
    places += output.data_ptr(), H * DV * size, group * DV * size, group * DV * size
    job = Job("q", (*loop, B, HK, *places))
    is_worth_threads = B * HK > 1 and B * HK * K * (D + DV) * size >= _THREAD_BYTES
    threads.run(job, torch.get_num_threads() if is_worth_threads else 1, (held, output))
    if not job[1]:
        raise MemoryError("Intent's native code is out of memory")
    return output
