"""Running a plan with no XLA, once for each place in a grid over the caller's own memory.

An array may be shorter than the plan's buffer, if the plan's results do not depend on the rest. It is still read in
place wherever other places' data follow it. Only where the buffer would reach past the last of them is it copied.
"""

from __future__ import annotations

import functools

from lowering import cpus
from lowering.backends.native import backend, engine
from lowering.backends.native.denormals import flushing
from lowering.backends.native.direct import loaded, take, word
from lowering.backends.native.llvm import LlvmFunction, Register, constant
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.machine import LINE

_FIELDS = 4


def _moved(f: LlvmFunction, pointer: Register, distance: Register) -> Register:
    return f.op(f"getelementptr i8, {pointer}, {distance}", "ptr")


def _copy(f: LlvmFunction, target: Register, source: Register, size: Register) -> None:
    f.call("llvm.memcpy.p0.p0.i64", [target, source, size, constant(False, "i1")])


def _text(plan: Program, cpu: cpus.Cpu) -> str:
    f, code = LlvmFunction("void @intent_strided(ptr %job)"), backend.code(plan)
    given = [*plan.inputs, *plan.outputs]
    words = [f.op(f"load i64, {word(f, 2 + k)}", "i64") for k in range(len(code) + 2 + _FIELDS * len(given))]
    addresses, (rows, columns, *words) = words[: len(code)], words[len(code) :]
    fields = {buffer: words[_FIELDS * k :][:_FIELDS] for k, buffer in enumerate(given)}
    table = f.op(f"alloca ptr, i64 {max(len(stage.reads + stage.writes) for _, stage in code)}", "ptr")

    used = (buffer for _, stage in code for buffer in stage.reads + stage.writes if buffer not in plan.outputs)
    offsets, size = {}, backend.scratch_bytes(plan)
    for buffer in dict.fromkeys([*plan.inputs, *used]):
        offsets[buffer] = -(-size // LINE) * LINE
        size = offsets[buffer] + buffer.bytes
    memory = f.call("aligned_alloc", [constant(LINE), constant((size // LINE + 1) * LINE)], "ptr")
    with f.when(f.binary("icmp eq", memory, Register("null", "ptr"))):
        f.line("ret void")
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

    def run(taken: list[Register]) -> list[Register]:
        row, column = f.binary("udiv", taken[0], columns), f.binary("urem", taken[0], columns)
        pointers = own | {buffer: located(buffer, row, column) for buffer in given}
        ready = {*plan.inputs, *plan.filled}
        for address, (items, stage) in zip(addresses, code):
            for position, buffer in enumerate(stage.reads + stage.writes):
                if buffer not in ready and buffer.initial:
                    _copy(f, pointers[buffer], pointers[buffer.initial], constant(buffer.bytes))
                elif buffer not in ready:
                    arguments = pointers[buffer], constant(0, "i8"), constant(buffer.bytes), constant(False, "i1")
                    f.call("llvm.memset.p0.i64", arguments)
                ready.add(buffer)
                f.line(f"store {pointers[buffer]}, {f.op(f'getelementptr ptr, {table}, i64 {position}', 'ptr')}")
            f.count(0, items, 1, [], functools.partial(call_stage, address))
        return [take(f, 1, constant(1))]

    with flushing(f, cpu, True):  # as on XLA's threads
        count = f.binary("mul", rows, columns)
        f.repeat([take(f, 1, constant(1))], lambda taken: f.binary("icmp slt", taken[0], count), run)
    f.call("free", [memory])
    f.line("ret void")
    return f.text()


def job_header(plan: Program) -> tuple[int, ...]:
    """The first words of a `Job`, whose items are the places. None is taken if there is no memory.

    The numbers of rows and of columns follow. Then there are four words for each input, and then for each output: its
    address, the bytes from row to row and from column to column, and its bytes at one place. Each must lie in one
    allocation, and an output must be whole.
    """
    addresses, cpu = loaded(plan), cpus.host()
    return engine.load(_text(plan, cpu), cpu, "intent_strided"), 0, *addresses
