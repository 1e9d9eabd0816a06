"""Running a compiled stage inside a JAX computation, as an XLA FFI call on XLA's own threads.

The handler queues helpers on the pool and then takes items itself, so it never depends on a helper's starting.
When no item is left it waits a moment for those that others still run. If they take longer it returns a future
instead of blocking, and whoever finishes last fulfils it.

A helper may start long after the call is over. It then finds no item, so it touches only the job, which lives on
the heap until its last holder lets go.
"""

from __future__ import annotations

import ctypes
import functools
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from lowering.backends.native import engine
from lowering.backends.native.llvm import LlvmFunction, Register, constant
from lowering.cpus import Cpu, host
from lowering.machine import LINE, Machine
from lowering.schedule.cost.vector_code import CONTENDED

_BATCHES_PER_WORKER = int(Machine.launch_seconds * Machine.clock / CONTENDED)
"""Many balance uneven items. So many turns at the shared counter together cost no more than the launch."""
_SHARES_PER_WORKER = 2
"""Where items are even, a worker takes this part of its share of those that are left. So workers stay far apart, and
do not wait for the same fresh page, or fetch ahead what the other will read."""
_NULL = Register("null", "ptr")
LARGE = 1 << 22
"""Bytes that hold a whole huge page, wherever they start."""
_PAGE, _MADV_HUGEPAGE = 1 << 16, 14
_FAILED = -1
"""In place of the address of code."""
_LOCK = threading.Lock()
_TARGETS: set[str] = set()
_STAND_INS = 16
"""Are linked at once, since every link takes some 40 KiB."""
_SPARE: list[int] = []


class _Struct:
    """A C struct whose fields have names. LLVM works out their offsets."""

    def __init__(self, **fields: str | _Struct) -> None:
        self.fields = fields

    def __str__(self) -> str:
        return "{" + ", ".join(map(str, self.fields.values())) + "}"

    def at(self, f: LlvmFunction, base: Register, name: str) -> Register:
        return f.op(f"getelementptr {self}, {base}, i32 0, i32 {list(self.fields).index(name)}", "ptr")

    def get(self, f: LlvmFunction, base: Register, name: str) -> Register:
        return f.op(f"load {self.fields[name]}, {self.at(f, base, name)}", str(self.fields[name]))

    def set(self, f: LlvmFunction, base: Register, **values: Register | int) -> None:
        for name, value in values.items():
            value = value if isinstance(value, Register) else constant(value, str(self.fields[name]))
            f.line(f"store {value}, {self.at(f, base, name)}")

    def size(self, f: LlvmFunction) -> Register:
        return f.convert("ptrtoint", f.op(f"getelementptr {self}, ptr null, i32 1", "ptr"), "i64")

    def is_short(self, f: LlvmFunction, base: Register, last: str) -> Register:
        """Whether XLA's version of the struct ends before the field `last` does."""
        end = f.op(f"getelementptr {self.fields[last]}, {self.at(f, _NULL, last)}, i32 1", "ptr")
        return f.binary("icmp ult", self.get(f, base, "struct_size"), f.convert("ptrtoint", end, "i64"))


def _versioned(**fields: str | _Struct) -> _Struct:
    return _Struct(struct_size="i64", extension="ptr", **fields)


# XLA's side, after xla/ffi/api/c_api.h. Each struct is declared as far as it is used; later versions only append.
_MAJOR, _MINOR = 0, 3
_METADATA_QUERY, _EXECUTE, _FAILED_PRECONDITION = 1, 3, 9
_VERSION = _versioned(major="i32", minor="i32")
_EXTENSION = _Struct(struct_size="i64", type="i32", next="ptr", metadata="ptr")
_METADATA = _Struct(struct_size="i64", version=_VERSION, traits="i32")
_BUFFER = _versioned(dtype="i32", data="ptr", rank="i64", dims="ptr")
_BUFFERS = _versioned(count="i64", types="ptr", buffers="ptr")
_ATTRIBUTES = _versioned(count="i64", types="ptr", names="ptr", values="ptr")
_FRAME = _versioned(
    api="ptr", context="ptr", stage="i32", args=_BUFFERS, rets=_BUFFERS, attrs=_ATTRIBUTES, future="ptr"
)
_API = _versioned(
    version=_VERSION,
    internal="ptr",
    error_create="ptr",
    error_message="ptr",
    error_destroy="ptr",
    not_used="[8 x ptr]",
    schedule="ptr",
    thread_count="ptr",
    future_create="ptr",
    future_fulfil="ptr",
)

_TASK = _Struct(
    stage="ptr",
    prepare="ptr",
    items="i64",
    batch="i64",
    shares="i64",
    workers="i64",
    stride="i64",
    reads="i64",
    args="i64",
    rets="i64",
)
"""What is fixed for one FFI target."""
_JOB = _Struct(
    task="ptr",
    api="ptr",
    future="ptr",
    scratch="ptr",  # of the next worker to arrive
    next="i64",
    pending="i64",  # unfinished items, and one more until the handler has made the future
    holders="i64",
    apart=f"[{LINE} x i8]",  # keeps the counters out of the cache line of what every item reads
    buffers="[0 x ptr]",
)
"""The state of one call."""

_MESSAGES = {
    "version": "Intent's native code does not know this version of XLA's foreign function interface",
    "buffers": "Intent's native code was called with the wrong number of buffers",
    "memory": "Intent's native code is out of memory",
    "compiler": "LLVM could not compile Intent's native code",
}


def _element(f: LlvmFunction, array: Register, index: Register) -> Register:
    return f.op(f"getelementptr ptr, {array}, {index}", "ptr")


def _increase(f: LlvmFunction, counter: Register, amount: Register | int, order: str = "acq_rel") -> Register:
    """Returns the value before."""
    amount = amount if isinstance(amount, Register) else constant(amount)
    return f.op(f"atomicrmw add {counter}, {amount} {order}", "i64")


def _ask(f: LlvmFunction, api: Register, function: str, *fields: Register) -> tuple[Register, Register]:
    """Calls XLA with a struct of `fields`. Returns its error, and the address of the last field."""
    named = {f"field{position}": field for position, field in enumerate(fields)}
    struct = _versioned(**{name: field.type for name, field in named.items()})
    args = f.op(f"alloca {struct}", "ptr")
    struct.set(f, args, struct_size=struct.size(f), extension=_NULL, **named)
    callee = _API.get(f, api, function).text
    if function == "error_destroy":
        f.line(f"call void {callee}({args})")
        return _NULL, _NULL
    return f.op(f"call ptr {callee}({args})", "ptr"), struct.at(f, args, list(named)[-1])


def _failed(f: LlvmFunction, api: Register, error: Register) -> Register:
    """Whether there is an error, which is then disposed of."""
    failed = f.binary("icmp ne", error, _NULL)
    with f.when(failed):
        _ask(f, api, "error_destroy", error)
    return failed


def _return(f: LlvmFunction, value: Register) -> None:
    f.line(f"ret {value}")
    f.enter(f.label())


def _refuse(f: LlvmFunction, api: Register, condition: Register, message: str) -> None:
    fields = Register(f"@message.{message}", "ptr"), constant(_FAILED_PRECONDITION, "i32")
    with f.when(condition):
        _return(f, _ask(f, api, "error_create", *fields)[0])


def _work(f: LlvmFunction, job: Register) -> None:
    """Runs items until none is left, and returns how many it ran."""
    task = _JOB.get(f, job, "task")
    names = "stage", "items", "batch", "shares", "stride"
    stage, items, batch, shares, stride = (_TASK.get(f, task, name) for name in names)
    scratch = f.convert("inttoptr", _increase(f, _JOB.at(f, job, "scratch"), stride, "monotonic"), "ptr")
    buffers, following = _JOB.at(f, job, "buffers"), _JOB.at(f, job, "next")

    def take() -> list[Register]:
        left = f.binary("sub", items, f.op(f"load atomic i64, {following} monotonic, align 8", "i64"))
        count = f.intrinsic("smax", batch, f.binary("sdiv", left, shares))
        begin = _increase(f, following, count, "monotonic")
        return [begin, f.intrinsic("smin", f.binary("add", begin, count), items)]

    def run(carried: list[Register]) -> list[Register]:
        begin, end, done = carried
        f.count(begin, end, 1, [], lambda item, _: f.line(f"call void {stage.text}({buffers}, {scratch}, {item})"))
        return [*take(), f.binary("add", done, f.binary("sub", end, begin))]

    *_, done = f.repeat([*take(), constant(0)], lambda carried: f.binary("icmp slt", carried[0], items), run)
    f.line(f"ret {done}")


def _release(f: LlvmFunction, job: Register) -> None:
    with f.when(f.binary("icmp eq", _increase(f, _JOB.at(f, job, "holders"), -1), 1)):
        f.call("free", [job])


def _finish(f: LlvmFunction, job: Register, count: Register) -> None:
    """Takes `count` off what is pending. Whoever takes the last fulfils the future."""
    before = _increase(f, _JOB.at(f, job, "pending"), f.binary("mul", count, -1))
    with f.when(f.binary("and", f.binary("icmp eq", before, count), f.binary("icmp ne", count, 0))):
        api = _JOB.get(f, job, "api")
        _failed(f, api, _ask(f, api, "future_fulfil", _JOB.get(f, job, "future"))[0])


def _answer_metadata(f: LlvmFunction, frame: Register, api: Register) -> None:
    """XLA calls a handler once when it is registered, only to ask which version of the interface it speaks."""

    def visit(carried: list[Register]) -> list[Register]:
        (extension,) = carried
        with f.when(f.binary("icmp eq", _EXTENSION.get(f, extension, "type"), _METADATA_QUERY)):
            metadata = _EXTENSION.get(f, extension, "metadata")
            _refuse(f, api, _METADATA.is_short(f, metadata, "traits"), "version")
            version = _METADATA.at(f, metadata, "version")
            _VERSION.set(f, version, struct_size=_VERSION.size(f), extension=_NULL, major=_MAJOR, minor=_MINOR)
            _METADATA.set(f, metadata, traits=0)
            _return(f, _NULL)
        return [_EXTENSION.get(f, extension, "next")]

    f.repeat([_FRAME.get(f, frame, "extension")], lambda carried: f.binary("icmp ne", carried[0], _NULL), visit)


def _check(f: LlvmFunction, frame: Register, api: Register, task: Register) -> None:
    unknown = [
        _FRAME.is_short(f, frame, "attrs"),
        _API.is_short(f, api, "future_fulfil"),
        f.binary("icmp ne", _VERSION.get(f, _API.at(f, api, "version"), "major"), _MAJOR),
        f.binary("icmp ne", _FRAME.get(f, frame, "stage"), _EXECUTE),
    ]
    _refuse(f, api, functools.reduce(functools.partial(f.binary, "or"), unknown), "version")
    for side in ("args", "rets"):
        count = _BUFFERS.get(f, _FRAME.at(f, frame, side), "count")
        _refuse(f, api, f.binary("icmp ne", count, _TASK.get(f, task, side)), "buffers")


def _worker_count(f: LlvmFunction, api: Register, context: Register, wanted: Register) -> Register:
    def available() -> list[Register]:
        threads = f.op("alloca i64", "ptr")
        no_pool = _failed(f, api, _ask(f, api, "thread_count", context, threads)[0])
        pool = f.branch(no_pool, lambda: [constant(0)], lambda: [f.op(f"load i64, {threads}", "i64")])[0]
        return [f.intrinsic("smin", wanted, f.binary("add", pool, 1))]

    return f.branch(f.binary("icmp sgt", wanted, 1), available, lambda: [wanted])[0]


def _new_job(f: LlvmFunction, frame: Register, api: Register, task: Register, workers: Register) -> Register:
    """The job has its own copy of the pointers, since the frame dies when the handler returns."""
    reads, rets = _TASK.get(f, task, "reads"), _TASK.get(f, task, "rets")
    total = f.binary("add", reads, rets)
    job = f.call("malloc", [f.binary("add", _JOB.size(f), f.binary("mul", total, 8))], "ptr")
    _refuse(f, api, f.binary("icmp eq", job, _NULL), "memory")
    table = _JOB.at(f, job, "buffers")
    for side, count, target in (("args", reads, table), ("rets", rets, _element(f, table, reads))):
        source = _BUFFERS.get(f, _FRAME.at(f, frame, side), "buffers")

        def copy(position: Register, _: list[Register]) -> None:
            buffer = f.op(f"load ptr, {_element(f, source, position)}", "ptr")
            f.line(f"store {_BUFFER.get(f, buffer, 'data')}, {_element(f, target, position)}")

        f.count(0, count, 1, [], copy)
    last = f.op(f"load i64, {_element(f, table, f.binary('sub', total, 1))}", "i64")
    scratch = f.convert("inttoptr", f.binary("and", f.binary("add", last, LINE - 1), -LINE), "ptr")
    pending = f.binary("add", _TASK.get(f, task, "items"), 1)
    _JOB.set(f, job, task=task, api=api, future=_NULL, scratch=scratch, next=0, pending=pending, holders=workers)
    return job


def _linger(f: LlvmFunction, job: Register, own: Register, cpu: Cpu) -> Register:
    """Whether others still run items after about as long a wait as it takes to wake a thread."""
    x86 = cpu.triple.startswith("x86")

    def others_run() -> Register:
        pending = f.op(f"load atomic i64, {_JOB.at(f, job, 'pending')} acquire, align 8", "i64")
        return f.binary("icmp ne", pending, own)

    def pause(carried: list[Register]) -> list[Register]:
        if x86:
            f.call("llvm.x86.sse2.pause", [])
        return [f.binary("sub", carried[0], 1)]

    turns = constant(1 << 11 if x86 else 1 << 17)
    f.repeat([turns], lambda carried: f.binary("and", others_run(), f.binary("icmp sgt", carried[0], 0)), pause)
    return others_run()


def _handler(f: LlvmFunction, frame: Register, task: Register, cpu: Cpu) -> None:
    api = _FRAME.get(f, frame, "api")
    _answer_metadata(f, frame, api)
    _check(f, frame, api, task)
    context = _FRAME.get(f, frame, "context")
    workers = _worker_count(f, api, context, _TASK.get(f, task, "workers"))
    job = _new_job(f, frame, api, task, workers)
    f.line(f"call void {_TASK.get(f, task, 'prepare').text}({frame})")

    def queue(*_: object) -> None:
        error, _field = _ask(f, api, "schedule", context, Register("@helper", "ptr"), job)
        with f.when(_failed(f, api, error)):
            _release(f, job)

    f.count(1, workers, 1, [], queue)
    own = f.binary("add", f.op(f"call i64 @work({job})", "i64"), 1)

    def hand_over() -> list[Register]:
        error, field = _ask(f, api, "future_create", _NULL)

        def promise() -> list[Register]:
            future = f.op(f"load ptr, {field}", "ptr")
            _FRAME.set(f, frame, future=future)
            _JOB.set(f, job, future=future)
            _finish(f, job, own)
            return [constant(False, "i1")]

        return f.branch(_failed(f, api, error), lambda: [constant(True, "i1")], promise)

    def wait(_: list[Register]) -> list[Register]:
        return f.branch(_linger(f, job, own, cpu), hand_over, lambda: [constant(False, "i1")])

    # Without a future there is nothing for it but to wait again: the buffers are still in use.
    f.repeat([constant(True, "i1")], lambda carried: carried[0], wait)
    _release(f, job)
    f.line("ret ptr null")


def runtime_text(cpu: Cpu) -> str:
    """The code that all targets share."""
    f, job = LlvmFunction("internal i64 @work(ptr %job)"), Register("%job", "ptr")
    _work(f, job)
    f.define("internal void @helper(ptr %job)")
    _finish(f, job, f.op(f"call i64 @work({job})", "i64"))
    _release(f, job)
    f.line("ret void")
    f.define("ptr @intent_launch(ptr %frame, ptr %task)")
    _handler(f, Register("%frame", "ptr"), Register("%task", "ptr"), cpu)
    return _with_messages(f)


def _with_messages(f: LlvmFunction) -> str:
    for name, text in _MESSAGES.items():
        f.declarations[f'@message.{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"'] = None
    return f.text()


@functools.cache
def _runtime() -> dict[str, int]:
    return {"intent_launch": engine.load(runtime_text(host()), host(), "intent_launch")}


@functools.cache
def obstacle() -> str | None:
    """Why native code cannot be loaded into this process, found by trying once. On Windows it cannot."""
    try:
        _runtime()
    except Exception as error:  # ctypes and LLVM fail in many ways, and each means the same
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def _ask_for_huge_pages(f: LlvmFunction, buffer: Register, rank: int, itemsize: int) -> None:
    size, dims = constant(itemsize), _BUFFER.get(f, buffer, "dims")
    for axis in range(rank):
        size = f.binary("mul", size, f.op(f"load i64, {_element(f, dims, constant(axis))}", "i64"))
    with f.when(f.binary("icmp uge", size, LARGE)):
        start = f.convert("ptrtoint", _BUFFER.get(f, buffer, "data"), "i64")
        page, whole = f.binary("and", f.binary("add", start, _PAGE - 1), -_PAGE), f.binary("and", size, -_PAGE)
        f.call("madvise", [page, f.binary("sub", whole, _PAGE), constant(_MADV_HUGEPAGE, "i32")], "i32")


def _entry_text(task: Mapping[str, int], fresh: Mapping[int, jax.ShapeDtypeStruct], cpu: Cpu) -> str:
    """One target's handler. It asks for huge pages under those of the `fresh` results, by position, that are large.

    XLA maps such a result anew for every call, and faulting it in by small pages takes longer than most kernels do.
    The sizes come from the call, so that the code serves any dynamic lengths.
    """
    f = LlvmFunction("internal void @intent_prepare(ptr %frame)")
    results = _BUFFERS.get(f, _FRAME.at(f, Register("%frame", "ptr"), "rets"), "buffers")
    for position, x in fresh.items() if "linux" in cpu.triple else ():
        buffer = f.op(f"load ptr, {_element(f, results, constant(position))}", "ptr")
        _ask_for_huge_pages(f, buffer, x.ndim, x.dtype.itemsize)
    f.line("ret void")
    numbers = ", ".join(f"i64 {task[name]}" for name in list(_TASK.fields)[2:])
    f.declarations[f"@intent_task = private constant {_TASK} {{ptr @stage, ptr @intent_prepare, {numbers}}}"] = None
    f.define("ptr @intent_entry(ptr %frame)")
    f.line(f"ret {f.call('intent_launch', [Register('%frame', 'ptr'), Register('@intent_task', 'ptr')], 'ptr')}")
    return f.text()


@functools.cache
def _stand_in_code() -> bytes:
    """Handlers for code that is still being compiled. Each passes its calls on, once its cell holds the address."""
    f, frame = LlvmFunction("internal ptr @pass_on(ptr %frame, ptr %cell) noinline"), Register("%frame", "ptr")
    api = _FRAME.get(f, frame, "api")
    _answer_metadata(f, frame, api)

    def address() -> list[Register]:
        return [f.op("load atomic i64, ptr %cell acquire, align 8", "i64")]

    def sleep(_: list[Register]) -> list[Register]:
        f.call("usleep", [constant(1000, "i32")], "i32")
        return address()

    (found,) = f.repeat(address(), lambda carried: f.binary("icmp eq", carried[0], 0), sleep)
    _refuse(f, api, f.binary("icmp eq", found, _FAILED), "compiler")
    handler = f.convert("inttoptr", found, "ptr")
    f.line(f"ret {f.op(f'call ptr {handler.text}({frame})', 'ptr')}")
    for k in range(_STAND_INS):
        f.declarations[f"@cell{k} = global i64 0, align 8"] = None
        f.define(f"ptr @entry{k}(ptr %frame)")
        f.line(f"ret {f.op(f'call ptr @pass_on({frame}, ptr @cell{k})', 'ptr')}")
    return engine.object_code(_with_messages(f), host())


def _stand_in(compiled: Future[int]) -> int:
    if not _SPARE:
        symbols = [f"{name}{k}" for k in range(_STAND_INS) for name in ("cell", "entry")]
        _SPARE.extend(engine.link(_stand_in_code(), symbols, {}))
    entry, cell = _SPARE.pop(), _SPARE.pop()

    def fill(_: object) -> None:
        ctypes.c_int64.from_address(cell).value = _FAILED if compiled.exception() else compiled.result()
        compiled.result()  # the future logs what this raises

    compiled.add_done_callback(fill)
    return entry


def _after_event(event: str, *_: Any, **__: Any) -> None:
    """So a function is whole once JAX has compiled it, and no call has to wait in a stand-in."""
    if event == "/jax/core/compile/backend_compile_duration":
        engine.finish()


jax.monitoring.register_event_duration_secs_listener(_after_event)


def _register(text: str, cpu: Cpu, name: str) -> str:
    """The target's name follows from its code alone, so JAX's persistent cache finds it again in another process.

    It does not wait for LLVM, which works beside the lowering of later kernels, and beside XLA's own compiler.
    """
    target = f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}_{engine.digest(text, cpu)}"
    with _LOCK:
        if target not in _TARGETS:
            compiled = engine.load_later(text, cpu, "intent_entry", _runtime())
            address = compiled.result() if compiled.done() else _stand_in(compiled)
            entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(entry), platform="cpu")
            _TARGETS.add(target)
    return target


def launch(
    text: str,
    cpu: Cpu,
    name: str,
    items: int,
    scratch_bytes: int,
    reads: Sequence[jax.Array],
    writes: Sequence[jax.Array | jax.ShapeDtypeStruct],
    workers: int | None = None,
    is_even: bool = False,
) -> list[jax.Array]:
    """Calls `void @stage(ptr %buffers, ptr %scratch, i64 %item)` of `text` for each item, and returns the writes.

    `%buffers` holds the data pointers of the reads and then of the writes. A write given as an array starts with that
    array's values; one given as a shape starts uninitialised. So does the scratch, of which each worker has its own.
    """
    workers = max(1, min(cpu.cores if workers is None else workers, items))
    stride = -(-scratch_bytes // LINE) * LINE
    kept = [k for k, write in enumerate(writes) if not isinstance(write, jax.ShapeDtypeStruct)]
    args, aliases = [*reads, *(writes[k] for k in kept)], dict(enumerate(kept, len(reads)))
    rets = [jax.ShapeDtypeStruct(write.shape, write.dtype) for write in writes]
    # The scratch is a result, so that XLA plans its memory and accounts for it.
    rets.append(jax.ShapeDtypeStruct((workers * stride + LINE,), np.uint8))
    task = {"items": items, "workers": workers, "stride": stride}
    task["batch"] = max(1, items // (workers * _BATCHES_PER_WORKER))
    task["shares"] = workers * _SHARES_PER_WORKER if is_even else max(items, 1)
    task |= {"reads": len(reads), "args": len(args), "rets": len(rets)}
    fresh = {k: x for k, x in enumerate(rets) if k not in kept}
    target = _register(text + _entry_text(task, fresh, cpu), cpu, name)
    return list(jax.ffi.ffi_call(target, rets, input_output_aliases=aliases)(*args)[:-1])
