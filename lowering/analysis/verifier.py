"""Checks that a program is well formed, and that a plan is safe to hand to a back end.

Back ends check every access that intervals cannot prove to be inside its buffer. They trust types, the plan's form, and
`inside` on a `take` or `put`. So those are what must hold before a plan from a file can run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lowering import ops
from lowering.analysis.placement import holds_stages, stages
from lowering.errors import IntentError, require
from lowering.ir.intervals import bounds, lower
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, postorder
from lowering.ir.types import INDEX, Buffer, Shape, Type
from lowering.limits import deep_recursion
from lowering.ops import control
from lowering.ops.access import access, indexed_shape
from lowering.ops.dynamic import true_shape

MAX_ELEMENTS = 1 << 48
"""Of a buffer, a value or a grid. No machine holds more, and offsets in bytes stay far from overflow."""
MAX_RANK = 32


def check_signature(op: ops.Op, args: Sequence[Node]) -> None:
    """What the op's typing rule takes for granted."""
    fewest, most = op.arity
    if not isinstance(op, ops.Elementwise):  # those count their operands as they are typed
        require(fewest <= len(args) <= most, f"{op} has too {'few' if len(args) < fewest else 'many'} operands")
    is_value = [len(arg.types) == 1 and not arg.regions for arg in args]
    require(isinstance(op, ops.Result) or all(is_value), f"an operand of {op} is not a value")
    for length in op.shape if isinstance(op, ops.Shaped) else ():
        is_valid = length.types == (Type(INDEX),) if isinstance(length, Node) else 0 <= length <= MAX_ELEMENTS
        require(is_valid, f"the shape of {op} must be a list of lengths")
    if isinstance(op, ops.Counted):
        require(all(arg.type == Type(INDEX) for arg in args[: op.head]), "bounds are scalar indices")


def check_size(shape: Shape, what: str) -> None:
    require(len(shape) <= MAX_RANK, f"{what} has more than {MAX_RANK} dimensions")
    count = math.prod(max(length, 1) for length in shape if isinstance(length, int))
    require(count <= MAX_ELEMENTS, f"{what} has more than 2**48 elements")


def is_inside(indices: Sequence[Node], shape: Shape) -> bool:
    """Whether intervals prove that every index is within bounds."""
    return all(bounds(index)[0] >= 0 and bounds(index)[1] < lower(length) for index, length in zip(indices, shape))


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except IntentError as error:
        raise IntentError(error.message, error.source or node.source) from None


def _check_buffers(program: Program) -> None:
    declared = program.inputs + program.outputs
    require(len(set(declared)) == len(declared), "a buffer is declared twice")
    for buffer in declared + program.temporaries:
        name, first = f"'{buffer.name}'", buffer.initial
        require(all(type(d) is int and 0 <= d <= MAX_ELEMENTS for d in buffer.shape), f"{name} has no fixed shape")
        check_size(buffer.shape, name)
        is_finished = buffer.home is not buffer and buffer not in declared
        require(is_finished or buffer.writable != (buffer in program.inputs), f"{name} must be an input or writable")
        # JAX would pass 32 bits an element where the code reads 64.
        require(
            buffer.dtype is not INDEX or buffer not in declared, f"{name} cannot be stored as index: use i32 or i64"
        )
        if first is not None:
            alike = (first.dtype, first.shape, first.symbols) == (buffer.dtype, buffer.shape, buffer.symbols)
            if is_finished:
                require(first.writable and alike, f"{name} can only finish a writable buffer of its type")
            else:
                fits = buffer.writable and first in program.inputs and alike
                require(fits, f"{name} can only start as an input of its type")


def _check_lengths(program: Program) -> None:
    shapes = map(true_shape, (*program.inputs, *program.outputs, *program.temporaries))
    for node in postorder([*(d for shape in shapes for d in shape if isinstance(d, Node)), *program.body.roots]):
        if isinstance(node.op, ops.Length):
            symbol, most = node.op.symbol, node.op.most
            require(program.buckets.get(symbol) == most, f"no input has the length {symbol} <= {most}")


def _check_finished(region: Region, stored: frozenset[Buffer] = frozenset()) -> None:
    """A pure load may be moved or repeated, so what it reads must not change from its statement on.

    An ordered loop at the top may store a temporary anew in each step, if the loads depend on its counter.
    """
    for statement in reversed(region.effects):
        own = list(postorder([statement], within=lambda node: node is statement or node not in region.bound))
        later, stored = stored, stored | {node.op.buffer for node in own if isinstance(node.op, ops.Store)}
        loads = [node for node in own if isinstance(node.op, ops.Load) and not node.effect]
        early = [load for load in loads if buffer_of(load).home in stored]
        is_ordered = isinstance(statement.op, ops.Loop) and not statement.op.parallel and not region.params
        if early and is_ordered and all(statement.regions[0].params[0] in load.free for load in early):
            _check_finished(statement.regions[0], later)
        elif early:
            raise IntentError(f"'{buffer_of(early[0]).name}' is read before it is finished", statement.source)


def _check_order(region: Region) -> None:
    seen = set(region.params)
    for effect in region.effects:
        with _blaming(effect):
            require(effect.effect and effect not in seen, f"{effect!r} is listed as an effect twice, or is none")
            seen.add(effect)
            require(effect.free & region.bound <= seen, f"{effect!r} uses an effect that comes after it")


def _check_node(node: Node) -> None:
    check_signature(node.op, node.args)
    if isinstance(node.op, ops.Control):
        expected = [[param.type for param in params] for params in node.op.params(node.args)]
        found = [[param.type for param in region.params] for region in node.regions]
        require(expected == found, f"the regions of {node.op} have the wrong parameters")
        types = tuple(node.op.types_of(node.args, node.regions))
        for region in node.regions:
            _check_order(region)
    else:
        result = node.op.type_of(node.args)
        types = () if result is None else (result,)
    require(types == node.types, f"{node!r} should have the type {' '.join(map(str, types))}")


def verify(program: Program) -> None:
    """Buffers, scopes, the order of effects, and types: what holds before and after every pass."""
    with deep_recursion():
        _check_buffers(program)
        _check_lengths(program)
        require(not program.body.params and not program.body.results, "a kernel yields nothing")
        for stray in program.body.free:
            raise IntentError(f"{stray!r} is used outside the region that it belongs to", stray.source)
        _check_order(program.body)
        _check_finished(program.body)
        for node in program.body.reached:
            if not isinstance(node.op, ops.Param):
                with _blaming(node):
                    _check_node(node)


def _check_grids(plan: Program) -> set[Node]:
    for statement in plan.body.effects:
        with _blaming(statement):
            require(not (holds_stages(statement) and statement.types), "a loop of stages carries no values")
        for effect in statement.regions[0].effects if holds_stages(statement) else [statement]:
            with _blaming(effect):
                is_stage = isinstance(effect.op, ops.Loop) and effect.op.grid
                require(is_stage, "the body of a plan holds only grid loops")
    loops: set[Node] = set()
    for stage in stages(plan):
        for loop in stage.loops:
            with _blaming(loop):
                require(isinstance(loop.op, ops.Loop) and not loop.types, "a grid loop carries no values")
                begin, end = (arg.op.value if isinstance(arg.op, ops.Const) else None for arg in loop.args)
                require(begin == 0 and end is not None and end >= 0, "a grid loop runs from 0 to a fixed length")
        with _blaming(stage.loops[0]):
            check_size(stage.grid, "this grid")
        loops.update(stage.loops)
    return loops


def unplanned(node: Node) -> str | None:
    """What it has that the passes always remove, so that no back end handles it."""
    if not node.op.is_planned:
        return f"a plan has no {node.op}"
    if isinstance(node.op, ops.Contract) and not all(constant(live) is True for live in node.args[2:]):
        return "a plan's contractions have no live masks"
    return "a plan has no runtime lengths" if any(isinstance(d, Node) for x in node.types for d in x.shape) else None


def _check_lowered(node: Node) -> None:
    require(unplanned(node) is None, str(unplanned(node)))
    if not node.regions and not isinstance(node.op, ops.Broadcast | ops.Param | ops.Result):
        shapes = [value.shape for value in (node, *node.args) if value.types]
        is_empty = any(0 in shape for shape in shapes) or (isinstance(node.op, ops.Memory) and not buffer_of(node).size)
        require(not is_empty, f"a plan has no {node.op} of nothing: an operand or a buffer has the length 0")


def verify_plan(plan: Program, trusted: bool = False) -> None:
    """`verify`, and the form and sizes of a plan. Unless the plan is `trusted`, intervals must prove each `inside`."""
    verify(plan)
    with deep_recursion():
        grids = _check_grids(plan)
        for node in plan.body.reached:
            with _blaming(node):
                _check_lowered(node)
                if isinstance(node.op, ops.Pack | ops.Dot):
                    require(plan.settings.get("backend") == "native", f"only a plan for native code has {node.op}")
                require(node in grids or not control.is_grid(node), "a grid loop must be all that its stage does")
                for type in node.types:
                    check_size(type.shape, "this value")
                if node.op.cost:
                    check_size(node.op.domain(node), f"this {node.op}")
                if isinstance(node.op, ops.Indexing) and node.op.inside and not trusted:
                    proved = is_inside(access(node)[1], indexed_shape(node))
                    require(proved, f"this {node.op} is not known to stay inside its operand")
