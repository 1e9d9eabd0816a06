"""The elementwise ops on registers, with the reference's meaning at every input: never a trap, never poison.

Some instructions below give poison for some lanes, such as a shift past the width. A `select` then discards those
lanes, which LLVM defines to be harmless. Only division traps, so its divisor is made safe beforehand.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence

from lowering import ops
from lowering.backends.native.functions import Math, by_registers, libm, or_libm
from lowering.backends.native.llvm import LlvmFunction, Register, constant, like, memory_element, register_element
from lowering.backends.rule_tables import EmitRule, RuleTable
from lowering.cpus import Cpu
from lowering.ir.types import BF16, BOOL, F16, F32, F64, DType

_EXACT = frozenset({ops.NEG, ops.ABS, ops.FLOOR, ops.CEIL, ops.ROUND, ops.FMA})
"""Float ops whose rules give no more bits than their operands have."""
_F16_REBIAS = (127 - 15) << 23
"""What the exponent field of an f32 has more than that of an f16 of equal value."""


def apply(f: LlvmFunction, cpu: Cpu, op: ops.Op, args: Sequence[Register], operand: DType, result: DType) -> Register:
    """`operand` is the dtype of the last argument. This may open new blocks in `f`."""
    match op:
        case ops.STOP_GRADIENT | ops.OPAQUE:
            return args[0]
        case ops.SELECT:
            return f.select(*args)
        case ops.Cast():
            return _cast(f, cpu, args[0], operand, result)
        case ops.Bitcast():
            bits = _upper_half(f, args[0]) if operand is BF16 else to_memory(f, cpu, args[0], operand)
            return from_memory(f, cpu, f.convert("bitcast", bits, memory_element(result)), result)
    value = TABLE.rules(operand)[op](Math(f, cpu, operand), *args)
    return value if op.picks or op in _EXACT else _rounded(f, cpu, value, result)


def _sign(dtype: DType) -> str:
    """The letter with which LLVM tells signed instructions from unsigned ones."""
    return "s" if dtype.kind == "signed" else "u"


def _instruction(name: str) -> EmitRule:
    """`{}` in the name stands for the letter of the operands' sign."""
    return lambda m, a, b: m.f.binary(name.format(_sign(m.dtype)), a, b)


def _intrinsic(name: str) -> EmitRule:
    return lambda m, *args: m.f.intrinsic(name.format(_sign(m.dtype)), *args)


def _shift(m: Math, instruction: str, a: Register, count: Register) -> Register:
    f, bits = m.f, m.dtype.bits
    if instruction == "ashr":
        return f.binary("ashr", a, f.intrinsic("umin", count, bits - 1))
    moved = f.binary(instruction, a, count)
    return f.select(f.binary("icmp ult", count, bits), moved, like(a, 0))


def _divide(f: LlvmFunction, a: Register, b: Register, dtype: DType) -> tuple[Register, Register]:
    """Python's quotient and remainder, both 0 for a divisor of 0."""
    signed, zero = dtype.kind == "signed", like(a, 0)
    known = re.fullmatch(r"(\d+)|splat \(i\d+ (\d+)\)", b.text)
    if known and (divisor := int(known[1] or known[2])):
        if divisor.bit_count() == 1:
            return f.binary("ashr" if signed else "lshr", a, divisor.bit_length() - 1), f.binary("and", a, divisor - 1)
        # For a negative a, a // b is ~(~a // b), and ~a is not negative.
        flip = f.binary("ashr", a, dtype.bits - 1) if signed else zero
        quotient = f.binary("xor", f.binary("udiv", f.binary("xor", a, flip), b), flip)
        return quotient, f.binary("sub", a, f.binary("mul", quotient, b))

    # Dividing by 0 or -1 could trap, and is the same as multiplying by it.
    trivial = f.binary("icmp ult", f.binary("add", b, 1), 2) if signed else f.binary("icmp eq", b, 0)
    safe = f.select(trivial, like(b, 1), b)
    if a.lanes > 1 and dtype.bits <= 32:
        # Vectors divide only as floats. No quotient of 32-bit integers is so near an integer that f64 rounds onto it.
        wide = (f.convert(f"{_sign(dtype)}itofp", x, "double") for x in (a, safe))
        quotient = f.convert(f"fpto{_sign(dtype)}i", f.binary("fdiv", *wide), a.element)
    else:
        quotient = f.binary(f"{_sign(dtype)}div", a, safe)
    remainder = f.binary("sub", a, f.binary("mul", quotient, safe))
    if signed:
        opposed = f.binary("icmp slt", f.binary("xor", remainder, b), 0)
        too_high = f.binary("and", opposed, f.binary("icmp ne", remainder, 0))
        quotient = f.binary("add", quotient, f.convert("sext", too_high, a.element))
        remainder = f.binary("add", remainder, f.select(too_high, b, zero))
    return f.select(trivial, f.binary("mul", a, b), quotient), remainder


def extreme_ignoring_nan(f: LlvmFunction, cpu: Cpu, op: ops.Op, a: Register, b: Register) -> Register:
    """The `maximum` or `minimum` of floats in one instruction. Given a NaN it returns either operand."""
    if cpu.is_arm:
        return f.intrinsic(op.name, a, b)
    return f.select(f.binary("fcmp ogt" if op is ops.MAXIMUM else "fcmp olt", a, b), a, b)


def _extreme(f: LlvmFunction, cpu: Cpu, op: ops.Op, a: Register, b: Register) -> Register:
    if cpu.is_arm:
        return f.intrinsic(op.name, a, b)
    # x86 returns the second operand if either is NaN, so only the first needs a test, and a constant needs none.
    if not b.text.startswith("%"):
        a, b = b, a
    return f.select(f.binary("fcmp ord", a, a), extreme_ignoring_nan(f, cpu, op, a, b), a)


def extreme_of(f: LlvmFunction, cpu: Cpu, op: ops.Op, terms: list[Register], total: Register) -> Register:
    """The `maximum` or `minimum` of floats. On x86, one comparison tests two of the terms for NaN."""
    if cpu.is_arm or len(terms) < 2:
        return functools.reduce(lambda found, term: _extreme(f, cpu, op, term, found), terms, total)
    tests = (f.binary("fcmp ord", *(terms[k : k + 2] * 2)[:2]) for k in range(0, len(terms), 2))
    are_numbers = functools.reduce(functools.partial(f.binary, "and"), tests)
    found = functools.reduce(functools.partial(extreme_ignoring_nan, f, cpu, op), [*terms, total])
    return f.select(are_numbers, found, like(found, math.nan))


def _float_modulo(m: Math, a: Register, b: Register) -> Register:
    """C's remainder has the sign of `a`, and Python's that of `b`."""
    f, rest = m.f, m.fmod(a, b)
    opposed = f.binary("xor", f.binary("fcmp olt", rest, 0), f.binary("fcmp olt", b, 0))
    moved = f.select(opposed, f.binary("fadd", rest, b), rest)
    return f.select(f.binary("fcmp oeq", rest, 0), f.intrinsic("copysign", like(a, 0), b), moved)


def _fma(f: LlvmFunction, cpu: Cpu, args: Sequence[Register], dtype: DType) -> Register:
    if cpu.has_fma and dtype is not F16:
        return _rounded(f, cpu, f.intrinsic("fma", *args), dtype)
    if dtype is F64:
        return libm(f, "fma", *args)
    a, b, c = (f.convert("fpext", x, "double") for x in args)
    return _cast(f, cpu, f.binary("fadd", f.binary("fmul", a, b), c), F64, dtype)


def _cast(f: LlvmFunction, cpu: Cpu, x: Register, source: DType, target: DType) -> Register:
    element = register_element(target)
    if source is target:
        return x
    if target is BOOL:
        return f.binary("fcmp une" if source.is_float else "icmp ne", x, 0)
    if target.is_integer:
        if source.is_float:
            return _saturate(f, x, target)
        if x.element == element:
            return x
        widen = "sext" if source.kind == "signed" else "zext"
        return f.convert("trunc" if target.bits < source.bits else widen, x, element)
    if not source.is_float:
        x = f.convert(f"{_sign(source)}itofp", x, element)
    elif source is F64 and target is F16:
        x = _narrow_to_odd(f, x)
    elif x.element != element:
        x = f.convert("fpext" if target is F64 else "fptrunc", x, element)
    return x if source.bits == 8 else _rounded(f, cpu, x, target)


def _saturate(f: LlvmFunction, x: Register, target: DType) -> Register:
    """LLVM's own saturating conversion works lane by lane on x86."""
    least, greatest = target.limits
    if target.bits < 32:  # its limits are exact as floats
        x = f.select(f.binary("fcmp uno", x, x), like(x, 0), x)
        for comparison, limit in (("fcmp ogt", least), ("fcmp olt", greatest)):
            x = f.select(f.binary(comparison, x, limit), x, like(x, limit))
        return f.convert("trunc", f.convert("fptosi", x, "i32"), register_element(target))
    whole = f.convert(f"fpto{_sign(target)}i", x, register_element(target))
    whole = f.select(f.binary("fcmp oge", x, greatest + 1), like(whole, greatest), whole)
    whole = f.select(f.binary("fcmp ole", x, least), like(whole, least), whole)
    return f.select(f.binary("fcmp uno", x, x), like(whole, 0), whole)


def _narrow_to_odd(f: LlvmFunction, x: Register) -> Register:
    """An f32 that rounds to 16 bits as the f64 would: cut toward zero, with the last bit set if anything was lost."""
    narrow = f.convert("fptrunc", x, "float")
    back = f.convert("fpext", narrow, "double")
    grew = f.binary("fcmp ogt", f.intrinsic("fabs", back), f.intrinsic("fabs", x))
    bits = f.binary("add", f.convert("bitcast", narrow, "i32"), f.convert("sext", grew, "i32"))
    lost = f.convert("zext", f.binary("fcmp one", back, x), "i32")
    return f.convert("bitcast", f.binary("or", bits, lost), "float")


def _rounded(f: LlvmFunction, cpu: Cpu, x: Register, dtype: DType) -> Register:
    """The nearest value that `dtype` can hold."""
    if dtype is BF16:
        return f.convert("bitcast", f.binary("and", _round_upper_half(f, x), 0xFFFF0000), "float")
    return from_memory(f, cpu, to_memory(f, cpu, x, dtype), dtype) if dtype is F16 else x


def _round_off(f: LlvmFunction, bits: Register, count: int) -> Register:
    """Rounds to the nearest, ties to even, for dropping the last `count` bits. They are not cleared."""
    odd = f.binary("and", f.binary("lshr", bits, count), 1)
    return f.binary("add", f.binary("add", bits, (1 << count - 1) - 1), odd)


def _round_upper_half(f: LlvmFunction, x: Register) -> Register:
    """An i32 whose upper half is `x` as bf16. Rounding a NaN's bits could carry them into a number."""
    bits = f.convert("bitcast", x, "i32")
    return f.select(f.binary("fcmp uno", x, x), f.binary("or", bits, 1 << 22), _round_off(f, bits, 16))


def _upper_half(f: LlvmFunction, x: Register) -> Register:
    return f.convert("trunc", f.binary("lshr", f.convert("bitcast", x, "i32"), 16), "i16")


def from_memory(f: LlvmFunction, cpu: Cpu, bits: Register, dtype: DType) -> Register:
    """Turns a `memory_element` into a `register_element`."""
    if dtype is BOOL:
        return f.binary("icmp ne", bits, 0)
    if dtype is BF16:
        return f.convert("bitcast", f.binary("shl", f.convert("zext", bits, "i32"), 16), "float")
    if dtype is not F16:
        return bits
    if cpu.has("f16c") or cpu.is_arm:
        return f.convert("fpext", f.convert("bitcast", bits, "half"), "float")
    return _widen_f16(f, bits)


def to_memory(f: LlvmFunction, cpu: Cpu, value: Register, dtype: DType) -> Register:
    """Turns a `register_element` into a `memory_element`. Any f32 is rounded correctly to a 16-bit float."""
    if dtype is BOOL:
        return f.convert("zext", value, "i8")
    if dtype is BF16:
        return _upper_half(f, _round_upper_half(f, value))
    if dtype is not F16:
        return value
    if cpu.is_arm:
        return f.convert("bitcast", f.convert("fptrunc", value, "half"), "i16")
    if cpu.has("f16c"):
        return by_registers(f, cpu.vector_bytes // F32.bytes, lambda part: _vcvtps2ph(f, part), value)
    return _narrow_f16(f, value)


def _vcvtps2ph(f: LlvmFunction, x: Register) -> Register:
    """Given `fptrunc`, LLVM would narrow the op before it to `half`, and then emulate that lane by lane."""
    nearest = constant(0, "i32")
    if x.lanes == 16:
        unmasked = constant(0, "i16", 16), constant(-1, "i16")
        return f.call("llvm.x86.avx512.mask.vcvtps2ph.512", [x, nearest, *unmasked], "i16", 16)
    return f.shuffle(f.call(f"llvm.x86.vcvtps2ph.{32 * x.lanes}", [x, nearest], "i16", 8), None, range(x.lanes))


def _widen_f16(f: LlvmFunction, half: Register) -> Register:
    bits = f.convert("sext", half, "i32")
    size = f.binary("and", bits, 0x7FFF)
    moved = f.binary("shl", size, 13)
    small = f.convert("bitcast", f.binary("fmul", f.convert("sitofp", size, "float"), 2.0**-24), "i32")
    result = f.select(f.binary("icmp slt", size, 0x0400), small, f.binary("add", moved, _F16_REBIAS))
    result = f.select(f.binary("icmp sge", size, 0x7C00), f.binary("or", moved, 0x7F800000), result)
    return f.convert("bitcast", f.binary("or", result, f.binary("and", bits, 1 << 31)), "float")


def _narrow_f16(f: LlvmFunction, x: Register) -> Register:
    size = f.intrinsic("fabs", x)
    normal = f.binary("lshr", _round_off(f, f.binary("sub", f.convert("bitcast", size, "i32"), _F16_REBIAS), 13), 13)
    # The last place of 0.5 is f16's least step, so adding it rounds a small number to a count of those steps.
    small = f.binary("and", f.convert("bitcast", f.binary("fadd", size, 0.5), "i32"), 0x07FF)
    result = f.select(f.binary("fcmp olt", size, 2.0**-14), small, f.intrinsic("umin", normal, 0x7C00))
    bits = f.convert("bitcast", x, "i32")
    nan = f.binary("or", f.binary("and", f.binary("lshr", bits, 13), 0x03FF), 0x7E00)
    result = f.select(f.binary("fcmp uno", x, x), nan, result)
    sign = f.binary("and", f.binary("lshr", bits, 16), 0x8000)
    return f.convert("trunc", f.binary("or", result, sign), "i16")


TABLE = RuleTable(
    of_floats={
        **{op: _instruction(f"f{op}") for op in (ops.ADD, ops.SUB, ops.MUL, ops.DIV)},
        **{op: _instruction(f"fcmp o{op}") for op in (ops.EQ, ops.LT, ops.LE)},
        **{op: _intrinsic(op.name) for op in (ops.SQRT, ops.FLOOR, ops.CEIL)},
        **{op: or_libm(op.name) for op in (ops.EXP2, ops.EXPM1, ops.LOG2, ops.LOG1P, ops.POW)},
        ops.SIN: Math.sin,
        ops.COS: Math.cos,
        **{op: or_libm(op.name) for op in (ops.ATAN, ops.ATAN2, ops.TANH, ops.ERF)},
        ops.ABS: _intrinsic("fabs"),
        ops.ROUND: _intrinsic("rint"),
        ops.NEG: lambda m, a: m.f.op(f"fneg {a}", a.element, a.lanes),
        ops.RSQRT: lambda m, a: m.f.binary("fdiv", like(a, 1), m.f.intrinsic("sqrt", a)),
        ops.FMA: lambda m, *args: _fma(m.f, m.cpu, args, m.dtype),
        ops.MOD: _float_modulo,
        ops.MAXIMUM: lambda m, a, b: _extreme(m.f, m.cpu, ops.MAXIMUM, a, b),
        ops.MINIMUM: lambda m, a, b: _extreme(m.f, m.cpu, ops.MINIMUM, a, b),
        ops.FMAX: lambda m, a, b: m.where("uno", b, b, a, m.where("ogt", a, b, a, b)),
        ops.FMIN: lambda m, a, b: m.where("uno", b, b, a, m.where("olt", a, b, a, b)),
        ops.EXP: Math.exp,
        ops.LOG: Math.log,
        ops.SIGMOID: Math.sigmoid,
    },
    of_integers={
        **{op: _instruction(op.name) for op in (ops.ADD, ops.SUB, ops.MUL, ops.AND, ops.OR, ops.XOR)},
        ops.EQ: _instruction("icmp eq"),
        ops.LT: _instruction("icmp {}lt"),
        ops.LE: _instruction("icmp {}le"),
        ops.MAXIMUM: _intrinsic("{}max"),
        ops.MINIMUM: _intrinsic("{}min"),
        ops.NOT: lambda m, a: m.f.binary("xor", a, -1),
        ops.NEG: lambda m, a: m.f.binary("sub", like(a, 0), a),
        ops.ABS: lambda m, a: m.f.intrinsic("abs", a, constant(False, "i1")) if m.dtype.kind == "signed" else a,
        ops.FLOORDIV: lambda m, a, b: _divide(m.f, a, b, m.dtype)[0],
        ops.MOD: lambda m, a, b: _divide(m.f, a, b, m.dtype)[1],
        ops.SHL: lambda m, a, b: _shift(m, "shl", a, b),
        ops.SHR: lambda m, a, b: _shift(m, "ashr" if m.dtype.kind == "signed" else "lshr", a, b),
    },
    orders=True,
)
"""A rule takes a `Math` and the operands."""
