"""Exponentials, logarithms and the like: vector code for f32. For f64, all but `exp`, `log`, `sin` and `cos` call libm.

On one processor a function takes the same steps at every lane count, so a value has the same bits wherever it is
computed. Numbers below the normal range count as zero, as they do on all of XLA's threads.

The coefficients are minimax fits, lowest power first, each rounded to f32 before the next was fitted. The errors
beside them are relative errors of the whole function, before the rounding of its evaluation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lowering.backends.accelerator.functions import ATAN
from lowering.backends.native.llvm import LlvmFunction, Register, constant, like
from lowering.cpus import Cpu
from lowering.ir.types import DType

# 2^x on [0, 1]: 8.2e-8
_EXP2 = (1.0, 0.6931513, 0.2401646, 0.055799514, 0.0090174815, 0.0018669516)
# e^x for |x| <= ln(2) / 2: 9.2e-8
_EXP = (1.0, 0.9999997, 0.49999148, 0.16667654, 0.041898187, 0.008289182)
# (e^x - 1 - x) / x^2 for |x| <= ln(2) / 2: 1.4e-8
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366262, 0.0013870657)
# (log(1 + x) - x) / x^2 for 1 + x in [sqrt(1/2), sqrt(2)]: 3.0e-8
_LOG1P = (-0.4999999, 0.33333945, -0.25001776, 0.19962241, -0.16570318, 0.14916341, -0.14307666, 0.087387525)
# (sin(x) - x) / x^3 in powers of x^2, for |x| <= pi / 2 + 0.1: 1.2e-8. For f64, Taylor's series
_SIN = {
    "float": (-0.16666655, 0.008332951, -0.0001980103, 2.5868105e-06),
    "double": tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)),
}
# erf(x) / x in powers of x^2, for |x| <= 1: 5.4e-8
_ERF_NEAR = (1.1283791, -0.37612304, 0.11280084, -0.026709476, 0.0049159597, -0.00056262553)
# log2(1 - erf(1 + x)) on [0, 3]: 4.7e-8
_ERF_FAR = (-2.668417, -3.8071966, -1.2167037, -0.05854473, 0.012205559, -0.0013300248)

_LN2, _LOG2E = math.log(2), 1 / math.log(2)
_LN2_HEAD = round(_LN2 * 2**15) / 2**15
"""So short that its product with any exponent is exact."""
_WIDE_LN2_HEAD, _WIDE_LN2_TAIL = float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10
"""The same for the exponents of f64, and what it lacks of ln(2)."""
_PI_PARTS = {
    "float": (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15),
    "double": (math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33),
}
_LARGEST_ANGLE = 2.0**20
"""Up to here, the half turns of an f32 angle are counted so nearly that its polynomial covers the rest."""
_MAGIC = {"float": 1.5 * 2**23, "double": 1.5 * 2**52}
"""Adding this rounds a number to an integer, and leaves that integer in the low bits of the sum."""
_SQRT_HALF_BITS = {"float": 0x3F3504F3, "double": 0x3FE6A09E667F3BCD}
_FRACTION_BITS = {"float": 23, "double": 52}
_LEAST_NORMAL = {"float": 2.0**-126, "double": 2.0**-1022}


def by_registers(f: LlvmFunction, widest: int, instruction: Callable[..., Register], *args: Register) -> Register:
    """Applies an instruction that exists only for 4 to `widest` lanes to any number of them."""
    lanes = args[0].lanes
    if lanes < 4:
        wide = [f.splat(x, 4) if lanes == 1 else f.shuffle(x, None, [k % lanes for k in range(4)]) for x in args]
        return f.shuffle(instruction(*wide), None, range(lanes))
    if lanes <= widest:
        return instruction(*args)
    low, high = (
        by_registers(f, widest, instruction, *(f.shuffle(x, None, half) for x in args))
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    )
    return f.shuffle(low, high, range(lanes))


def libm(f: LlvmFunction, name: str, *args: Register) -> Register:
    """Calls the C library's function on each lane."""
    element, lanes = args[0].element, args[0].lanes
    symbol = name + "f" * (element == "float")
    if lanes == 1:
        return f.call(symbol, args, element)

    def one(lane: Register, carried: list[Register]) -> list[Register]:
        result = f.call(symbol, [f.op(f"extractelement {x}, {lane}", element) for x in args], element)
        return [f.op(f"insertelement {carried[0]}, {result}, {lane}", element, lanes)]

    return f.count(0, lanes, 1, [args[0]], one)[0]


class Math:
    """Where code for operands of `dtype` is written. Its methods are the functions of f32, and a few of f64."""

    def __init__(self, f: LlvmFunction, cpu: Cpu, dtype: DType) -> None:
        self.f, self.cpu, self.dtype = f, cpu, dtype
        self.can_scale = cpu.has("avx512dq") and cpu.has("avx512vl")

    def fma(self, a: Register, b: Register | float, c: Register | float) -> Register:
        if self.cpu.has_fma:
            return self.f.intrinsic("fma", a, b, c)
        return self.f.binary("fadd", self.f.binary("fmul", a, b), c)

    def polynomial(self, x: Register, coefficients: Sequence[float]) -> Register:
        total = like(x, coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total

    def where(
        self, comparison: str, x: Register, limit: Register | float, then: Register | float, otherwise: Register
    ) -> Register:
        return self.f.select(self.f.binary(f"fcmp {comparison}", x, limit), like(otherwise, then), otherwise)

    def at_most(self, x: Register, limit: float) -> Register:
        """One instruction, which keeps a NaN."""
        if self.cpu.is_arm:
            return self.f.intrinsic("minimum", x, limit)
        return self.where("ogt", x, limit, limit, x)

    def clamp(self, x: Register, low: float, high: float) -> Register:
        x = self.f.intrinsic("maximum", x, low) if self.cpu.is_arm else self.where("olt", x, low, low, x)
        return self.at_most(x, high)

    def bits(self, x: Register) -> Register:
        return self.f.convert("bitcast", x, "i32" if x.element == "float" else "i64")

    def nearest(self, x: Register, factor: float, bias: int = 0) -> tuple[Register, Register]:
        """The integer nearest to x * factor, and a float whose low bits hold that integer plus `bias`."""
        magic = _MAGIC[x.element] + bias
        held = self.fma(x, factor, magic)
        return self.f.binary("fsub", held, magic), held

    def power_of_two(self, held: Register) -> Register:
        """The float whose exponent field is the low bits of `held`."""
        field = self.f.binary("shl", self.bits(held), _FRACTION_BITS[held.element])
        return self.f.convert("bitcast", field, held.element)

    def avx512(self, name: str, *args: Register, immediate: int | None = None) -> Register:
        def instruction(*registers: Register) -> Register:
            lanes = registers[0].lanes
            operands = [*registers, *([] if immediate is None else [constant(immediate, "i32")])]
            operands += [constant(0, "float", lanes), constant(-1, f"i{max(lanes, 8)}")]
            operands += [constant(4, "i32")] * (lanes == 16)  # the current rounding mode
            return self.f.call(f"llvm.x86.avx512.mask.{name}.ps.{32 * lanes}", operands, "float", lanes)

        return by_registers(self.f, 16, instruction, *args)

    def exp2(self, x: Register) -> Register:
        f = self.f
        if self.can_scale:
            # vreduceps gives x - floor(x), or 0 for an infinity; vscalefps multiplies by 2^floor(x), and saturates.
            return self.avx512("scalef", self.polynomial(self.avx512("reduce", x, immediate=0b1001), _EXP2), x)
        x = self.clamp(x, -127, 128)  # the exponent fields of zero and infinity
        whole = f.intrinsic("floor", x)
        scale = self.power_of_two(f.binary("fadd", whole, _MAGIC["float"] + 127))
        return f.binary("fmul", self.polynomial(f.binary("fsub", x, whole), _EXP2), scale)

    def split_exponent(self, x: Register) -> tuple[Register, Register, Register]:
        """n, r and 2^(n - 1), where e^x = 2^n e^r. Half the power, since 2^n overflows a little before e^x does."""
        n, held = self.nearest(x, _LOG2E, bias=126)
        return n, self.fma(n, _LN2_HEAD - _LN2, self.fma(n, -_LN2_HEAD, x)), self.power_of_two(held)

    def wide_exp(self, x: Register) -> Register:
        """By Taylor's series. The power of two comes in two factors, since it may itself be out of range."""
        f, x = self.f, self.clamp(x, -746, 710)
        n, _ = self.nearest(x, _LOG2E)
        rest = self.fma(n, -_WIDE_LN2_TAIL, self.fma(n, -_WIDE_LN2_HEAD, x))
        half, first = self.nearest(n, 0.5, bias=1023)
        second = f.binary("fadd", f.binary("fsub", n, half), _MAGIC["double"] + 1023)
        series = self.polynomial(rest, [1 / math.factorial(k) for k in range(14)])
        return f.binary("fmul", f.binary("fmul", series, self.power_of_two(first)), self.power_of_two(second))

    def exp(self, x: Register) -> Register:
        if x.element == "double":
            return self.wide_exp(x)
        if self.can_scale:
            n, rest, _ = self.split_exponent(x)
            # The rest of a huge x is meaningless: vreduceps bounds it, and changes no other. That of an infinite x
            # is NaN, which vscalefps is defined to ignore when it scales by an infinite power.
            return self.avx512("scalef", self.polynomial(self.avx512("reduce", rest, immediate=0b1000), _EXP), n)
        _, rest, half = self.split_exponent(self.clamp(x, -87.5, 89))  # zero from 2^-125.5 down
        return self.f.binary("fmul", self.polynomial(rest, [2 * c for c in _EXP]), half)

    def half_expm1(self, x: Register) -> Register:
        """(e^x - 1) / 2, for x in [-87, 89]."""
        _, rest, half = self.split_exponent(x)
        small = self.fma(self.f.binary("fmul", rest, rest), self.polynomial(rest, _EXPM1), rest)
        return self.fma(half, small, self.f.binary("fsub", half, 0.5))

    def expm1(self, x: Register) -> Register:
        result = self.f.binary("fmul", self.half_expm1(self.clamp(x, -20, 89)), 2)
        # Keeps the sign of a zero, and an x whose half is below the normal range.
        return self.where("olt", self.f.intrinsic("fabs", x), 2.0**-30, x, result)

    def tanh(self, x: Register) -> Register:
        f = self.f
        grown = self.half_expm1(f.binary("fmul", self.at_most(f.intrinsic("fabs", x), 10), 2))
        return f.intrinsic("copysign", f.binary("fdiv", grown, f.binary("fadd", grown, 1)), x)

    def sigmoid(self, x: Register) -> Register:
        f = self.f
        decay = self.exp(f.op(f"fneg {x}", x.element, x.lanes))
        return f.binary("fdiv", like(x, 1), f.binary("fadd", decay, 1))

    def erf(self, x: Register) -> Register:
        f = self.f
        size = self.at_most(f.intrinsic("fabs", x), 4)
        near = f.binary("fmul", size, self.polynomial(f.binary("fmul", size, size), _ERF_NEAR))
        far = f.binary("fsub", like(x, 1), self.exp2(self.polynomial(f.binary("fsub", size, 1), _ERF_FAR)))
        return f.intrinsic("copysign", self.where("oge", size, 1, far, near), x)

    def split_mantissa(self, x: Register) -> tuple[Register, Register]:
        """k and m, where a positive normal x is 2^k m with m in [sqrt(1/2), sqrt(2))."""
        f, bits, shift = self.f, self.bits(x), _FRACTION_BITS[x.element]
        k = f.binary("ashr", f.binary("sub", bits, _SQRT_HALF_BITS[x.element]), shift)
        mantissa = f.convert("bitcast", f.binary("sub", bits, f.binary("shl", k, shift)), x.element)
        return f.convert("sitofp", k if k.element == "i32" else f.convert("trunc", k, "i32"), x.element), mantissa

    def split_log(self, x: Register) -> tuple[Register, Register]:
        """k and log(m)."""
        k, mantissa = self.split_mantissa(x)
        rest = self.f.binary("fsub", mantissa, 1)
        return k, self.fma(self.f.binary("fmul", rest, rest), self.polynomial(rest, _LOG1P), rest)

    def log_limits(self, x: Register, normal: Register) -> Register:
        """A logarithm at all x, from its value at positive normal x."""
        result = self.where("oeq", x, math.inf, math.inf, normal)
        result = self.where("olt", x, _LEAST_NORMAL[x.element], -math.inf, result)
        return self.where("ult", x, 0, math.nan, result)

    def wide_log(self, x: Register) -> Register:
        """log(1 + r) is 2 atanh(s) for s = r / (2 + r). Its first term, 2 s, is r - r s, which keeps r exact."""
        f, (k, mantissa) = self.f, self.split_mantissa(x)
        rest = f.binary("fsub", mantissa, 1)
        ratio = f.binary("fdiv", rest, f.binary("fadd", rest, 2))
        square, lost = f.binary("fmul", ratio, ratio), f.binary("fmul", k, _WIDE_LN2_TAIL)
        later = f.binary("fmul", square, self.polynomial(square, [2 / (2 * n + 3) for n in range(10)]))
        small = f.binary("fadd", rest, self.fma(ratio, f.binary("fsub", later, rest), lost))
        return self.log_limits(x, self.fma(k, _WIDE_LN2_HEAD, small))

    def log(self, x: Register) -> Register:
        if x.element == "double":
            return self.wide_log(x)
        k, rest = self.split_log(x)
        return self.log_limits(x, self.fma(k, _LN2, rest))

    def log2(self, x: Register) -> Register:
        k, rest = self.split_log(x)
        return self.log_limits(x, self.fma(rest, _LOG2E, k))

    def log1p(self, x: Register) -> Register:
        f = self.f
        rounded = f.binary("fadd", x, 1)
        lost = f.binary("fdiv", f.binary("fsub", x, f.binary("fsub", rounded, 1)), rounded)
        k, rest = self.split_log(rounded)
        result = self.log_limits(rounded, self.fma(k, _LN2, f.binary("fadd", rest, lost)))
        return self.where("oeq", rounded, 1, x, result)

    def wave(self, name: str, x: Register, phase: float) -> Register:
        """sin(x + phase * pi). An `fma` takes whole half turns off the angle exactly, and two more the rest of pi."""
        f, magic, fraction = self.f, _MAGIC[x.element], _FRACTION_BITS[x.element]
        if not self.cpu.has_fma:
            return libm(f, name, x)
        held = f.binary("fadd", self.fma(x, 1 / math.pi, phase), magic) if phase else self.fma(x, 1 / math.pi, magic)
        turns, rest = f.binary("fsub", f.binary("fsub", held, magic), phase), x
        for part in _PI_PARTS[x.element]:
            rest = self.fma(turns, -part, rest)
        square, sign = (
            f.binary("fmul", rest, rest),
            f.binary("shl", self.bits(held), 31 if x.element == "float" else 63),
        )
        sine = self.fma(f.binary("fmul", rest, square), self.polynomial(square, _SIN[x.element]), rest)
        result, size = f.convert("bitcast", f.binary("xor", self.bits(sine), sign), x.element), f.intrinsic("fabs", x)
        result = self.where("olt", size, 2.0 ** (-2 - fraction // 2), 1 if phase else x, self.clamp(result, -1, 1))
        return self.unless(f.binary("fcmp ogt", size, _LARGEST_ANGLE), result, name, x)

    def unless(self, is_rare: Register, usual: Register, name: str, *args: Register) -> Register:
        """The rare lanes get the C library's function, which is called only if there is one."""
        f = self.f
        return f.branch(f.any(is_rare), lambda: [f.select(is_rare, libm(f, name, *args), usual)], lambda: [usual])[0]

    def fmod(self, a: Register, b: Register) -> Register:
        """A quotient that the type can count to is right or 1 too high, and an `fma` then gives the rest exactly."""
        f, most = self.f, 2.0 ** _FRACTION_BITS[a.element]
        if not self.cpu.has_fma:
            return libm(f, "fmod", a, b)
        size, period = f.intrinsic("fabs", a), f.intrinsic("fabs", b)
        count = f.intrinsic("floor", f.binary("fdiv", size, period))
        rest = self.fma(f.op(f"fneg {count}", a.element, a.lanes), period, size)
        rest = self.where("olt", rest, 0, f.binary("fadd", rest, period), rest)
        is_tiny = f.binary("fcmp olt", period, _LEAST_NORMAL[a.element] * most)  # the rest might be flushed to zero
        is_odd = f.binary("or", is_tiny, f.binary("fcmp oeq", period, math.inf))
        is_rare = f.binary("or", is_odd, f.binary("fcmp uge", count, most))
        return self.unless(is_rare, f.intrinsic("copysign", rest, a), "fmod", a, b)

    def sin(self, x: Register) -> Register:
        return self.wave("sin", x, 0)

    def cos(self, x: Register) -> Register:
        return self.wave("cos", x, 0.5)

    def angle(self, rise: Register, run: Register) -> Register:
        """Of a point in the first quadrant, other than the origin and (inf, inf)."""
        f, is_steep = self.f, self.f.binary("fcmp ogt", rise, run)
        slope = f.binary("fdiv", f.select(is_steep, run, rise), f.select(is_steep, rise, run))
        square = f.binary("fmul", slope, slope)
        near = self.fma(f.binary("fmul", slope, square), self.polynomial(square, ATAN), slope)
        return f.select(is_steep, f.binary("fsub", like(near, math.pi / 2), near), near)

    def atan(self, x: Register) -> Register:
        return self.f.intrinsic("copysign", self.angle(self.f.intrinsic("fabs", x), like(x, 1)), x)

    def atan2(self, y: Register, x: Register) -> Register:
        """With the special cases of C's `atan2`."""
        f = self.f
        rise, run = f.intrinsic("fabs", y), f.intrinsic("fabs", x)
        diagonal = self.where("oeq", rise, 0, 0, like(x, math.pi / 4))
        angle = self.where("oeq", rise, run, diagonal, self.angle(rise, run))
        angle = f.select(f.binary("icmp slt", self.bits(x), 0), f.binary("fsub", like(x, math.pi), angle), angle)
        return f.intrinsic("copysign", angle, y)

    def positive_power(self, x: Register, y: Register) -> Register:
        """2^(y log2(x)) by Taylor series in f64, good to 1e-11, so that a power which f32 can hold is exact."""
        f = self.f
        k, mantissa = (f.convert("fpext", part, "double") for part in self.split_mantissa(x))
        ratio = f.binary("fdiv", f.binary("fsub", mantissa, 1), f.binary("fadd", mantissa, 1))
        atanh = self.polynomial(f.binary("fmul", ratio, ratio), [2 * _LOG2E / (2 * n + 1) for n in range(8)])
        logarithm = self.log_limits(x, self.fma(ratio, atanh, k))
        exponent = self.clamp(f.binary("fmul", logarithm, f.convert("fpext", y, "double")), -200, 200)
        whole, held = self.nearest(exponent, 1, bias=1023)
        power = self.polynomial(f.binary("fsub", exponent, whole), [_LN2**n / math.factorial(n) for n in range(10)])
        return f.convert("fptrunc", f.binary("fmul", power, self.power_of_two(held)), "float")

    def pow(self, x: Register, y: Register) -> Register:
        """With the special cases of C's `pow`."""
        f = self.f
        size, half = f.intrinsic("fabs", x), f.binary("fmul", y, 0.5)
        result = self.where("oeq", size, 1, self.where("uno", y, y, y, size), self.positive_power(size, y))
        whole = f.binary("fcmp oeq", f.intrinsic("floor", y), y)
        odd = f.binary("and", whole, f.binary("fcmp one", f.intrinsic("floor", half), half))
        result = f.select(odd, f.intrinsic("copysign", result, x), result)
        negative = f.binary("and", f.binary("fcmp olt", x, 0), f.binary("fcmp ogt", x, -math.inf))
        result = f.select(whole, result, f.select(negative, like(x, math.nan), result))
        return self.where("oeq", x, 1, 1, self.where("oeq", y, 0, 1, result))


def or_libm(name: str) -> Callable[..., Register]:
    """The method of `Math` for f32, and for f64 the C library's function of the same name."""
    return lambda m, *args: getattr(m, name)(*args) if args[0].element == "float" else libm(m.f, name, *args)
