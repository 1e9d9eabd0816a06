"""Functions in Triton that kernels call. A kernel's source holds those that it needs."""

from __future__ import annotations

import re

_SOURCE = '''
def _maximum(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)

def _minimum(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)

def _sum(a, b):
    return a + b

def _exact_sum(a, b):
    """Triton takes a plain sum of an outer product for a product of matrices in TF32, on any axis."""
    return tl.fma(a, 1.0, b)

def _product(a, b):
    return a * b

def _anew(x):
    """Triton carries a variable round a loop only if it sees it change, and two that start equal look like one."""
    return x

def _irregular(x):
    """`x`, with nothing known of its elements. Triton would take what divides a range's start to divide them all."""
    return x | x & 1

def _modulo(a, b):
    """Python's %, of floats."""
    rest = libdevice.fmod(a, b)
    return tl.where((rest < 0) & (b > 0) | (rest > 0) & (b < 0), rest + b, rest)

def _divmod(a, b):
    """Python's, of signed integers. A divisor of 0 gives zeros, and none traps."""
    safe = tl.where((b == 0) | (b == -1), 1, b)
    size = tl.abs(a)  # Triton takes it that a range which is divided holds no negative number
    quotient = size // safe
    quotient = tl.where(size == a, quotient, -quotient)
    rest = a - quotient * safe
    is_past = (rest != 0) & ((rest ^ safe) < 0)
    quotient = tl.where(b == 0, 0, tl.where(b == -1, -a, tl.where(is_past, quotient - 1, quotient)))
    return quotient, tl.where(is_past, rest + safe, rest)

def _quotient(a, b):
    quotient, rest = _divmod(a, b)
    return quotient

def _remainder(a, b):
    quotient, rest = _divmod(a, b)
    return rest

def _exp2(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def _reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def _tf32(x):
    """Rounded to the nearest. The tensor cores would cut the last bits off, and so shrink every sum."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)

def _fetch16(pointers):
    return tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [pointers], tl.int16, True, 1)

def _fetch32(pointers):
    return tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1)

def _exp(x):
    return _exp2(x * 1.442695)

def _sigmoid(x):
    return _reciprocal(1.0 + _exp2(x * -1.442695))

def _tanh(x):
    """To 1e-5 of its value. The hardware's own has only 11 bits, too few for an exponent."""
    square = x * x
    far = tl.fma(_reciprocal(_exp2(x * 2.88539) + 1.0), -2.0, 1.0)
    return tl.where(square < 0.0025, x * tl.fma(square, -0.33333334, 1.0), far)
'''
_FUNCTIONS = {text[4 : text.index("(")]: text for text in _SOURCE.strip().split("\n\n")}


def needed_by(source: str) -> list[str]:
    """The definitions, each before those that call it."""
    found: list[str] = []
    for name, text in reversed(_FUNCTIONS.items()):
        if any(re.search(rf"(?<![\w.]){name}\b", user) for user in (source, *found)):
            found.append(text + "\n")
    return found[::-1]
