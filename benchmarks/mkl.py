"""Lets PyTorch's MKL take its fast kernels on AMD processors too. Import this before PyTorch.

MKL takes them only where one of its functions says that the processor is Intel's. A library that is loaded earlier
answers in its place.
"""

import ctypes
import subprocess
import tempfile

_SOURCE = b"int mkl_serv_intel_cpu_true(void) { return 1; }"

with tempfile.TemporaryDirectory() as _folder:
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{_folder}/vendor.so"], input=_SOURCE, check=True)
    ctypes.CDLL(f"{_folder}/vendor.so", ctypes.RTLD_GLOBAL)
