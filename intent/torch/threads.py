"""Native code on PyTorch's own threads.

Those spin for a while after each of its operators. So they start at once, and would take the cores from any others.
"""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
from typing import Any

import torch

from lowering.backends.native.direct import Job

_others = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="intent")
_function = functools.cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p))


@functools.cache
def _openmp() -> Any:
    """What starts a parallel region, in the library that PyTorch is linked to. None if there is no such."""
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    try:
        return start(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    except (AttributeError, OSError):
        return None


def run(job: Job[int], threads: int, owners: object) -> None:
    """`threads` is 1 or all of PyTorch's, since OpenMP would end those that a region leaves out.

    Each thread holds the `owners` of the memory: an interrupt may end this call before they are done.
    """
    if threads == 1:
        _function(job[0])(job.buffer_info()[0])
    elif (start := _openmp()) is not None:
        start(job[0], job.buffer_info()[0], threads, 0)
    else:
        others = [_others.submit(run, job, 1, owners) for _ in range(1, threads)]
        run(job, 1, owners)
        for other in others:
            other.result()
