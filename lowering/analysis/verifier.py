"""Checks that a program is well formed, and that a plan is safe to hand to a back end.

Back ends check every access that intervals cannot prove to be inside its buffer. They trust types, the plan's form, and
`inside` on a `take` or `put`. So those are what must hold before a plan from a file can run.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lowering.analysis.placement import stages
from lowering.errors import IntentError
from lowering.ir import control
from lowering.ir.intervals import bounds, lower
from lowering.ir.nodes import Node, Program, Region, buffers, constant, postorder
from lowering.ir.shapes import access, access_shape, indexed_shape, label_sizes, require
from lowering.ir.table import OPS, Kind
from lowering.ir.types import INDEX, Buffer, DType, Shape, Type
from lowering.limits import deep_recursion

MAX_ELEMENTS = 1 << 48
"""Of a buffer, a value or a grid. No machine holds more, and offsets in bytes stay far from overflow."""
MAX_RANK = 32


def _is_int(value: Any) -> bool:
    return type(value) is int and abs(value) <= MAX_ELEMENTS


def _is_length(value: Any) -> bool:
    return value.types == (Type(INDEX),) if isinstance(value, Node) else _is_int(value) and value >= 0


def _tuple_of(accepts: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, tuple) and all(map(accepts, value))


def _is_kind_of_block(value: Any) -> bool:
    return value in ("full", "mixed", None)


_VALUES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "axes": (lambda axes: _tuple_of(_is_int)(axes) and bool(axes) and list(axes) == sorted(axes), "integers in order"),
    "axis": (_is_int, "an integer"),
    "blocks": (
        lambda value: value == "tested" or _is_kind_of_block(value) or _tuple_of(_is_kind_of_block)(value),
        '"full", "mixed", "tested", or a pair for a branch',
    ),
    "buffer": (lambda value: isinstance(value, Buffer), "a buffer"),
    "capacity": (lambda value: _is_int(value) and value > 0, "a positive integer"),
    "chunks": (lambda value: value is None or (_is_int(value) and value >= 0), "a count"),
    "combine": (lambda value: value is None or isinstance(value, str), "a string"),
    "dims": (_tuple_of(lambda k: k is None or _is_int(k)), "a tuple of integers and None"),
    "dtype": (lambda value: isinstance(value, DType), "a dtype"),
    "fields": (lambda value: value is None or _tuple_of(lambda name: isinstance(name, str))(value), "strings"),
    "grid": (lambda value: isinstance(value, bool), "true or false"),
    "index": (_is_int, "an integer"),
    "inside": (lambda value: isinstance(value, bool), "true or false"),
    "number": (_is_int, "an integer"),
    "reverse": (lambda value: isinstance(value, bool), "true or false"),
    "shape": (_tuple_of(_is_length), "a list of lengths"),
    "spec": (
        lambda spec: isinstance(spec, str) and bool(re.fullmatch("[A-Za-z]*,[A-Za-z]*->[A-Za-z]*", spec)),
        'a string such as "mk,kn->mn"',
    ),
    "text": (lambda value: isinstance(value, str), "a string"),
    "value": (lambda value: isinstance(value, int | float), "a number"),
}


def _takes(op: str, attribute: str) -> bool:
    """Attributes reach an op's array code as keywords, and some change the type of any node that has them."""
    array = OPS[op].array
    if attribute in ("shape", "dtype", "buffer") or OPS[op].kind is Kind.ELEMENTWISE:
        return False
    return array is None or attribute in list(inspect.signature(array).parameters)[2:]


def check_signature(op: str, args: Sequence[Node], attrs: Mapping[str, Any]) -> None:
    """What the op's typing rule takes for granted."""
    (fewest, most), needed = OPS[op].operands, OPS[op].attributes
    if OPS[op].kind is not Kind.ELEMENTWISE:  # those count their operands as they are typed
        require(fewest <= len(args) <= most, f"{op} has too {'few' if len(args) < fewest else 'many'} operands")
    is_value = [len(arg.types) == 1 and not arg.regions for arg in args]
    require(op == "result" or all(is_value), f"an operand of {op} is not a value")
    for name in needed:
        require(name in attrs, f"{op} needs the attribute {name}")
    for name, value in attrs.items():
        require(name in needed or _takes(op, name), f"{op} has no attribute {name}")
        if name in _VALUES:
            accepts, expected = _VALUES[name]
            require(accepts(value), f"the {name} of {op} must be {expected}")
    if op == "bitcast":
        dtype = attrs["dtype"]
        require(dtype.kind != "bool" and dtype.bits == args[0].dtype.bits, f"cannot bitcast {args[0].dtype} to {dtype}")
    if op == "print":
        require(
            re.findall(r"{{|}}|({}|[{}])", attrs["text"]).count("{}") == len(args), "print needs a {} for each value"
        )
        require(not set("{}") & set(re.sub(r"{{|}}|{}", "", attrs["text"])), "print takes no format but {}")
    if "blocks" in attrs and attrs["blocks"] is not None:
        is_pair = isinstance(attrs["blocks"], tuple)
        require(is_pair == (op == "if") and (not is_pair or len(attrs["blocks"]) == 2), f"these are no blocks of {op}")
    if op in control.HEAD and op != "if":
        require(all(arg.type == Type(INDEX) for arg in args[: control.HEAD[op]]), "bounds are scalar indices")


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
        require(all(_is_int(length) and length >= 0 for length in buffer.shape), f"{name} has no fixed shape")
        check_size(buffer.shape, name)
        is_finished = buffer.home is not buffer and buffer not in declared
        require(is_finished or buffer.writable != (buffer in program.inputs), f"{name} must be an input or writable")
        # JAX would pass 32 bits an element where the code reads 64.
        require(
            buffer.dtype is not INDEX or buffer not in declared, f"{name} cannot be stored as index: use i32 or i64"
        )
        if first is not None:
            alike = (first.dtype, first.shape) == (buffer.dtype, buffer.shape)
            if is_finished:
                require(first.writable and alike, f"{name} can only finish a writable buffer of its type")
            else:
                fits = buffer.writable and first in program.inputs and alike
                require(fits, f"{name} can only start as an input of its type")


def _check_finished(plan: Program) -> None:
    """A back end may repeat a pure load, so an index that passed its bounds check must not change in between."""
    stored: set[Buffer] = set()
    for stage in reversed(plan.body.effects):
        stored.update(buffers([stage], "store"))
        for buffer in buffers([stage], "load"):
            with _blaming(stage):
                require(buffer.writable or buffer.home not in stored, f"'{buffer.name}' is read before it is finished")


def _check_order(region: Region) -> None:
    seen = set(region.params)
    for effect in region.effects:
        with _blaming(effect):
            require(effect.effect and effect not in seen, f"{effect!r} is listed as an effect twice, or is none")
            seen.add(effect)
            require(effect.free & region.bound <= seen, f"{effect!r} uses an effect that comes after it")


def _check_node(node: Node) -> None:
    check_signature(node.op, node.args, node.attrs)
    op = OPS[node.op]
    if op.params is None:
        result = op.typing(node.args, node.attrs)
        types = () if result is None else (result,)
    else:
        expected = [[param.type for param in params] for params in op.params(node.args, node.attrs)]
        found = [[param.type for param in region.params] for region in node.regions]
        require(expected == found, f"the regions of {node.op} have the wrong parameters")
        types = tuple(op.typing(node.args, node.attrs, node.regions))
        for region in node.regions:
            _check_order(region)
    require(types == node.types, f"{node!r} should have the type {' '.join(map(str, types))}")


def verify(program: Program) -> None:
    """Buffers, scopes, the order of effects, and types: what holds before and after every pass."""
    with deep_recursion():
        _check_buffers(program)
        require(not program.body.params and not program.body.results, "a kernel yields nothing")
        for stray in program.body.free:
            raise IntentError(f"{stray!r} is used outside the region that it belongs to", stray.source)
        _check_order(program.body)
        for node in postorder(program.body.roots):
            if node.op != "param":
                with _blaming(node):
                    _check_node(node)


def _check_grids(plan: Program) -> set[Node]:
    for effect in plan.body.effects:
        with _blaming(effect):
            require(effect.op == "loop" and bool(effect.attrs.get("grid")), "the body of a plan holds only grid loops")
    loops: set[Node] = set()
    for stage in stages(plan):
        for loop in stage.loops:
            with _blaming(loop):
                require(loop.op == "loop" and not loop.types, "a grid loop carries no values")
                begin, end = (arg.attrs["value"] if arg.op == "const" else None for arg in loop.args)
                require(begin == 0 and end is not None and end >= 0, "a grid loop runs from 0 to a fixed length")
        with _blaming(stage.loops[0]):
            check_size(stage.grid, "this grid")
        loops.update(stage.loops)
    return loops


def _check_lowered(node: Node) -> None:
    """Forms that the passes always remove, so that no back end handles them."""
    require(node.op not in ("fold", "sweep", "print", "bounded", "compared", "gathers"), f"a plan has no {node.op}")
    if node.op == "contract":
        require(all(constant(live) is True for live in node.args[2:]), "a plan's contractions have no live masks")
    if node.op == "extent":
        require(node.args[0].dtype is INDEX, "extent takes an index")
    if not node.regions and node.op not in ("broadcast", "param", "result"):
        shapes = [value.shape for value in (node, *node.args) if value.types]
        is_empty = any(0 in shape for shape in shapes) or ("buffer" in node.attrs and not node.attrs["buffer"].size)
        require(not is_empty, f"a plan has no {node.op} of nothing: an operand or a buffer has the length 0")


def verify_plan(plan: Program, trusted: bool = False) -> None:
    """`verify`, and the form and sizes of a plan. Unless the plan is `trusted`, intervals must prove each `inside`."""
    verify(plan)
    with deep_recursion():
        grids = _check_grids(plan)
        _check_finished(plan)
        for node in postorder(plan.body.roots):
            with _blaming(node):
                _check_lowered(node)
                require(node in grids or not node.attrs.get("grid"), "a grid loop must be all that its stage does")
                for type in node.types:
                    require(all(isinstance(length, int) for length in type.shape), "a plan has no runtime lengths")
                    check_size(type.shape, "this value")
                if node.kind is Kind.CONTRACT:
                    check_size(tuple(label_sizes(node).values()), "this contraction")
                if node.op in ("store", "put"):
                    check_size(access_shape(node), "this access")
                if node.attrs.get("inside") and not trusted:
                    proved = is_inside(access(node)[1], indexed_shape(node))
                    require(proved, f"this {node.op} is not known to stay inside its operand")
