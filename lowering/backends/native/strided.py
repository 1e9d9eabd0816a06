"""Running a plan on the calling thread, with no XLA, once for each place in a grid over the caller's own memory.

An array may be shorter than the plan's buffer, if the plan's results do not depend on the rest. It is still read in
place wherever other places' data follow it. Only where the buffer would reach past the last of them is it copied.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence

from lowering import cpus
from lowering.analysis.placement import stages
from lowering.backends.native import backend, engine
from lowering.backends.native.denormals import flushing
from lowering.backends.native.llvm import LlvmFunction, Register, constant
from lowering.errors import Unsupported
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.machine import LINE

_HEADER, _FIELDS = 4, 4
"""A job is a row of 64-bit words: the arguments of `StridedLoop.__call__`, and then the address of each stage."""


def _moved(f: LlvmFunction, pointer: Register, distance: Register) -> Register:
    return f.op(f"getelementptr i8, {pointer}, {distance}", "ptr")


def _copy(f: LlvmFunction, target: Register, source: Register, size: Register) -> None:
    f.call("llvm.memcpy.p0.p0.i64", [target, source, size, constant(False, "i1")])


def _text(plan: Program, cpu: cpus.Cpu) -> str:
    f, code = LlvmFunction("i64 @intent_strided(ptr %job)"), backend.code(plan)
    given = [*plan.inputs, *plan.outputs]
    words = [
        f.op(f"load i64, {_moved(f, Register('%job', 'ptr'), constant(8 * k))}, align 1", "i64")
        for k in range(_HEADER + _FIELDS * len(given) + len(code))
    ]
    begin, end, rows, columns = words[:_HEADER]
    fields = {buffer: words[_HEADER + _FIELDS * k :][:_FIELDS] for k, buffer in enumerate(given)}
    table = f.op(f"alloca ptr, i64 {max(len(stage.reads + stage.writes) for _, stage in code)}", "ptr")

    used = (buffer for _, stage in code for buffer in stage.reads + stage.writes if buffer not in plan.outputs)
    offsets, size = {}, backend.scratch_bytes(plan)
    for buffer in dict.fromkeys([*plan.inputs, *used]):
        offsets[buffer] = -(-size // LINE) * LINE
        size = offsets[buffer] + buffer.bytes
    memory = f.call("aligned_alloc", [constant(LINE), constant((size // LINE + 1) * LINE)], "ptr")
    with f.when(f.binary("icmp eq", memory, Register("null", "ptr"))):
        f.line("ret i64 1")
        f.enter(f.label())
    own = {buffer: _moved(f, memory, constant(offset)) for buffer, offset in offsets.items()}

    def located(buffer: Buffer, row: Register, column: Register) -> Register:
        address, row_stride, column_stride, true_bytes = fields[buffer]

        def distance(row: Register, column: Register) -> Register:
            return f.binary("add", f.binary("mul", row, row_stride), f.binary("mul", column, column_stride))

        pointer = _moved(f, f.convert("inttoptr", address, "ptr"), distance(row, column))
        if buffer in plan.outputs:
            return pointer
        following = f.binary(
            "sub", distance(f.binary("sub", rows, 1), f.binary("sub", columns, 1)), distance(row, column)
        )
        is_short = f.binary("icmp slt", f.binary("add", following, true_bytes), buffer.bytes)
        with f.when(is_short):
            _copy(f, own[buffer], pointer, true_bytes)
        return f.select(is_short, own[buffer], pointer)

    def call_stage(address: Register, item: Register, _: object) -> None:
        f.line(f"call void {f.convert('inttoptr', address, 'ptr').text}({table}, {memory}, {item})")

    def run(place: Register, _: object) -> None:
        row, column = f.binary("udiv", place, columns), f.binary("urem", place, columns)
        pointers = own | {buffer: located(buffer, row, column) for buffer in given}
        ready = {*plan.inputs, *(x for x in pointers if x.name in str(plan.settings.get("filled", "")).split())}
        for address, (items, stage) in zip(words[-len(code) :], code):
            for position, buffer in enumerate(stage.reads + stage.writes):
                if buffer not in ready and buffer.initial:
                    _copy(f, pointers[buffer], pointers[buffer.initial], constant(buffer.bytes))
                elif buffer not in ready:
                    arguments = pointers[buffer], constant(0, "i8"), constant(buffer.bytes), constant(False, "i1")
                    f.call("llvm.memset.p0.i64", arguments)
                ready.add(buffer)
                f.line(f"store {pointers[buffer]}, {f.op(f'getelementptr ptr, {table}, i64 {position}', 'ptr')}")
            f.count(0, items, 1, [], functools.partial(call_stage, address))

    with flushing(f, cpu, True):  # as on XLA's threads
        f.count(begin, end, 1, [], run)
    f.call("free", [memory])
    f.line("ret i64 0")
    return f.text()


class StridedLoop:
    def __init__(self, plan: Program) -> None:
        if plan.settings["backend"] != "native" or any(stage.repeat is not None for stage in stages(plan)):
            raise Unsupported(f"{plan.name} needs XLA to run")
        cpu = cpus.host()
        self._stages = [engine.load(stage.text, cpu, "stage") for _, stage in backend.code(plan)]
        entry = engine.load(_text(plan, cpu), cpu, "intent_strided")
        self._function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(entry)
        words = _HEADER + _FIELDS * (len(plan.inputs) + len(plan.outputs)) + len(self._stages)
        self._pack = struct.Struct(f"{words}q").pack

    def __call__(self, begin: int, end: int, rows: int, columns: int, arrays: Sequence[int]) -> None:
        """Runs the places from `begin` to `end`, counted row by row. Other threads may run meanwhile.

        `arrays` has four numbers for each input, and then for each output: its address, the bytes from row to row and
        from column to column, and its bytes at one place. Each must lie in one allocation, and an output must be whole.
        """
        if self._function(self._pack(begin, end, rows, columns, *arrays, *self._stages)):
            raise MemoryError("Intent's native code is out of memory")
