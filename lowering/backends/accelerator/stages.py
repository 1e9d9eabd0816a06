"""What the two back ends share around their kernels: the buffers between stages, the settings and the notes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from lowering import build, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import Block, Stage, place, stages
from lowering.backends.accelerator.contractions import Unit, describe, matrices
from lowering.backends.evaluator import first_contents
from lowering.devices import MATRIX_ROWS
from lowering.errors import Source, Unavailable, Unsupported, require
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, constant, postorder
from lowering.ir.op import Array
from lowering.ir.rewrite import inline
from lowering.ir.types import I32, INDEX, Buffer, Shape
from lowering.limits import deep_recursion
from lowering.ops.access import access_shape
from lowering.options import Options
from lowering.schedule.features import Inventory, inventories

MOSAIC, TRITON, XLA = "mosaic", "triton", "xla"
"""The *emitters* of a GPU, each of which can turn a stage into code."""
PALLAS = "mosaic"
"""That of a TPU, beside XLA. The plan format spells it by the compiler behind it, Mosaic TPU."""
_EMITTERS = {"gpu": (TRITON, MOSAIC, XLA), "tpu": (PALLAS, XLA)}
"""The first serves a plan that names none."""
D = TypeVar("D")


@dataclass(frozen=True)
class _Repeat:
    """A loop of stages. Its kernels read the number of the step from a buffer."""

    count: int
    step: Buffer


def _outside_loops(plan: Program) -> Iterator[tuple[Stage, _Repeat | None]]:
    for loop, group in itertools.groupby(stages(plan), lambda stage: stage.repeat):
        if loop is None:
            yield from ((stage, None) for stage in group)
            continue
        begin, end = map(constant, loop.args)
        if begin is None or end is None or end - begin >= 1 << 31:
            raise Unsupported("a loop of stages needs fixed bounds on this back end", loop.source)
        repeat = _Repeat(end - begin, Buffer("step", I32, ()))
        step = build.minimum(build.maximum(build.cast(build.load(repeat.step, ()), INDEX), 0), repeat.count - 1)
        body = build.region((), lambda: inline(loop.regions[0], [step + begin]))
        yield from ((stage, repeat) for stage in stages(dataclasses.replace(plan, body=body)) if repeat.count > 0)


@dataclass(frozen=True)
class Launch:
    """A stage that has something to do."""

    name: str
    stage: Stage
    read: tuple[Buffer, ...]
    """The buffers that it only reads."""
    written: tuple[Buffer, ...]
    filled: frozenset[Buffer]
    """Every element of these is written exactly once."""
    interpret: bool
    exact: bool
    repeat: _Repeat | None
    emitter: str = ""
    in_order: frozenset[Node] = frozenset()
    """The sums that must get the same bits in blocks of any shape."""

    @property
    def needed(self) -> list[Buffer]:
        """The buffers whose contents it must be given."""
        return [buffer for buffer in self.read + self.written if buffer not in self.filled]

    @property
    def times(self) -> int:
        return 1 if self.repeat is None else self.repeat.count

    @functools.cached_property
    def inventory(self) -> Inventory:
        """Of all its `times`."""
        return next(inventories(self.stage.loops[:1], times=self.times))

    @property
    def body(self) -> Region:
        return Region((), self.stage.body.effects, ())

    @functools.cached_property
    def block(self) -> Block:
        return place(self.body, frozenset(self.stage.coordinates))

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return list(postorder(self.stage.body.roots))

    @property
    def may_approximate(self) -> bool:
        """Whether a GPU may take the liberties that `spec/numbers.md` allows beside large products."""
        return not self.exact and has_large_product(self.nodes, MATRIX_ROWS)


def block_shapes(node: Node) -> list[Shape]:
    """Of what a node gives, or stores."""
    return [access_shape(node)] if isinstance(node.op, ops.Store) else [own.shape for own in node.types]


def _is_exact(plan: Program) -> bool:
    return plan.settings.get("precision") == "highest"


def launches(plan: Program) -> list[Launch]:
    interpret, exact = bool(plan.settings.get("interpret")), _is_exact(plan)
    found: list[Launch] = []
    for stage, repeat in _outside_loops(plan):
        stores = (node for node in postorder(stage.body.roots) if isinstance(node.op, ops.Store))
        written = tuple(dict.fromkeys(buffer_of(x) for x in stores if buffer_of(x).size and 0 not in access_shape(x)))
        homes = dict.fromkeys(buffer.home for buffer in buffers(stage.body.roots, ops.Load) if buffer.size)
        if written and all(stage.grid):
            name = re.sub(r"[^0-9A-Za-z]", "_", f"intent_{plan.name}_{len(found)}{'_retry' * stage.is_cold}")
            read = tuple(buffer for buffer in homes if buffer not in written)
            earlier = written if repeat else {buffer for launch in found for buffer in launch.written}
            filled = frozenset(buffer for buffer in written if buffer in plan.filled and buffer not in earlier)
            found.append(Launch(name, stage, read, written, filled, interpret, exact, repeat))
    known = _EMITTERS[str(plan.settings["backend"])]
    chosen = str(plan.settings.get("emitters", "")).split() or [known[0]] * len(found)
    problem = f"the plan's 'emitters' must name one of {', '.join(known)} for each of its {len(found)} kernels"
    require(len(chosen) == len(found) and set(chosen) <= set(known), problem)
    in_order = frozenset(sums_in_exponents(plan) if plan.scores_in_order else ())
    return [dataclasses.replace(launch, emitter=emitter, in_order=in_order) for launch, emitter in zip(found, chosen)]


def run(plan: Program, arrays: Sequence[Array], calls: Mapping[str, Callable[..., Sequence[Array]]]) -> list[Array]:
    """An emitter's call takes a launch and the contents of its `needed` buffers, and gives the `written` ones."""
    if plan.settings.get("interpret"):
        # XLA runs the interpreter, and has given wrong results after folding constant arguments into a kernel.
        arrays = jax.lax.optimization_barrier(list(arrays))
    memory = first_contents(plan, arrays)

    def after(group: Sequence[Launch], memory: dict[Buffer, Array]) -> dict[Buffer, Array]:
        for launch in group:
            given = {buffer: memory[buffer] for buffer in launch.needed}
            memory = memory | dict(zip(launch.written, calls[launch.emitter](launch, given)))
        return memory

    for repeat, own in itertools.groupby(launches(plan), lambda launch: launch.repeat):
        group = list(own)
        if repeat is None:
            memory = after(group, memory)
            continue
        written = list(dict.fromkeys(buffer for launch in group for buffer in launch.written))

        def once(step: Array, arrays: list[Array]) -> list[Array]:
            found = after(group, memory | dict(zip(written, arrays)) | {repeat.step: step})
            return [found[buffer] for buffer in written]

        first = [memory[buffer] for buffer in written]
        memory |= zip(written, jax.lax.fori_loop(np.int32(0), np.int32(repeat.count), once, first))
    return [memory[buffer] for buffer in plan.outputs]


def with_emitters(plan: Program, chosen: Sequence[str]) -> Program:
    usual = _EMITTERS[str(plan.settings["backend"])][0]
    named = {"emitters": " ".join(chosen)} if set(chosen) - {usual} else {}
    return dataclasses.replace(plan, settings={**plan.settings, **named})


def device_of(plan: Program, devices: Mapping[str, D]) -> D:
    backend = plan.settings["backend"]
    name = str(plan.settings.get("target", backend))
    require(name in devices, f"the {backend} back end has no target '{name}'; there are: {', '.join(devices)}")
    return devices[name]


def struct(buffer: Buffer, sharding: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy, sharding=sharding)


def present(platform: str) -> Any:
    """The device that a plan for this platform would run on, or None."""
    return jax.local_devices()[0] if platform == jax.default_backend() else None


def device_name(device: str, options: Options, described_as: Callable[[Any], str]) -> str:
    """A bare platform stands for the device that is present, if there is one."""
    found = None if options.target or options.interpret else present(device)
    return device if found is None else described_as(found)


def failure_of(work: Callable[[], Any]) -> str | None:
    """What it raises, in a line. It gets a thread, which sees nothing of the caller's trace, mesh or settings."""
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(work).exception()
    return None if error is None else " ".join(str(error).split())[:300] or repr(error)


def check_compiles(plan: Program, run: Callable[[Program, Sequence[Array]], list[Array]]) -> None:
    """Asks the device's own compiler. Its verdict would otherwise come when it is too late to fall back."""
    if (device := present(str(plan.settings["backend"]))) is None:
        return
    sharding = jax.sharding.SingleDeviceSharding(device)

    def attempt() -> None:
        with deep_recursion(), jax.enable_x64(plan.settings["backend"] != "tpu"):
            shapes = [struct(x, sharding) for x in plan.inputs]
            jax.jit(jax.enable_x64(True)(functools.partial(run, plan))).lower(shapes).compile()

    if failure := failure_of(attempt):
        raise Unavailable(f"the device's compiler rejects {plan.name}: {failure}")


def described(launch: Launch, platform: str, kind: str) -> AbstractContextManager[Any]:
    """From version 0.11, JAX lowers for a device that is not there only if it is told which."""
    mesh = jax.sharding.get_abstract_mesh()
    if launch.interpret or jax.default_backend() == platform or not mesh.empty or mesh.abstract_device is not None:
        return nullcontext()
    absent = jax.sharding.AbstractDevice(
        device_kind=kind, num_cores=None if platform == "gpu" else 1, platform=platform
    )
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=absent))


def source_of(nodes: Iterable[Node]) -> Source | None:
    """The line of the first of the nodes, or of their operands, that has one."""
    nodes = list(nodes)
    return next((node.source for node in (*nodes, *reversed(list(postorder(nodes)))) if node.source), None)


def size(count: int) -> str:
    return f"{count / (1 << 20):.1f} MiB" if count >= 1 << 20 else f"{-(-count // 1024)} KiB"


def with_options(plan: Program, options: Options) -> Program:
    settings = {**plan.settings, "precision": "highest" if options.precision == "highest" else "default"}
    return dataclasses.replace(plan, settings=settings | ({"interpret": True} if options.interpret else {}))


def finished(
    plan: Program,
    options: Options,
    unit: Unit,
    notes: Sequence[str],
    serial: Mapping[Launch, Sequence[Node]],
    excess: Unsupported | None,
) -> Program:
    """The plan with its notes. `serial` are the accesses that became loops; `excess` says what does not fit."""
    if excess is not None and not options.interpret:
        raise excess
    looped = "has no parallel form on this target, so it runs as a loop"
    accesses = [node for own in serial.values() for node in own]
    if accesses and options.backend is None:
        raise Unsupported(f"this {accesses[0].op} {looped}, and XLA is faster", source_of(accesses[:1]))
    hot = (launch for launch in launches(plan) if not launch.stage.is_cold)
    added = [
        *(describe(node, unit, own.exact) for own in hot for node in own.nodes if isinstance(node.op, ops.Contract)),
        *(f"the {node.op} at {source_of([node]) or 'an unknown line'} {looped}" for node in accesses),
        *notes,
        *([f"only the interpreter can run this plan: {excess.message}"] if excess else ()),
    ]
    # The matrix unit has an order of its own.
    sums = sums_in_exponents(plan) if options.repeats_scores else ()
    in_order = not all(isinstance(x.op, ops.Contract) and matrices(x, unit, _is_exact(plan)) for x in sums)
    return dataclasses.replace(plan, notes=tuple(dict.fromkeys((*plan.notes, *added))), scores_in_order=in_order)
