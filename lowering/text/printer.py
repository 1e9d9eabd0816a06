"""A program or a plan as text.

The text depends only on the graph and on its names, never on the order in which nodes were made. So printing what the
parser read gives the same text again.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from lowering import ops
from lowering.analysis.placement import Block, Step, place
from lowering.ir.nodes import Node, Program, buffer_of
from lowering.ir.types import INDEX, Buffer, Type
from lowering.limits import deep_recursion
from lowering.ops import control
from lowering.text.attributes import stated
from lowering.text.spelling import Hole, Pieces, annotation, call, joined, keywords, spell
from lowering.text.syntax import FIRST_LINE, ITERATORS, KEYWORDS, NUMBERED, REGIONS, UNNAMED

_NESTED_WIDTH = 48
"""An expression that is wider gets a line of its own."""
_NAME_WIDTH = 8
_INDENT = "  "


def identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name)
    return "field_" + name if name[:1].isdigit() else name


def author_name(node: Node) -> str:
    return identifier(node.name)


def _is_notation(node: Node) -> bool:
    """Nodes that compute next to nothing, and read best spelled out wherever they are used: `tile * 64` is one."""
    kinds = [type(arg.op) for arg in node.args]
    is_offset = node.op is ops.MUL and node.type == Type(INDEX) and kinds == [ops.Param, ops.Const]
    return isinstance(node.op, ops.Const) or (
        (is_offset or isinstance(node.op, ops.View | ops.Broadcast | ops.Span)) and not author_name(node)
    )


def _holes(pieces: Pieces) -> Iterator[Node]:
    return (piece.node for piece in pieces if isinstance(piece, Hole))


class _Lines:
    """Decides which values get a line of their own. The others are nested in the one expression that uses them."""

    def __init__(self, body: Block) -> None:
        self.uses: Counter[tuple[Block, Node]] = Counter()
        self.results: dict[tuple[Node, int], Node] = {}
        self.count(body, ChainMap())
        self.reused = {node for (_, node), count in self.uses.items() if count > 1}
        self.width = functools.cache(self._width)

    def count(self, block: Block, outer: ChainMap[Node, Block]) -> None:
        homes = outer.new_child(dict.fromkeys((step.node for step in block.steps), block))

        def use(nodes: Iterable[Node], times: int = 1) -> None:
            for node in nodes:
                if isinstance(node.op, ops.Result):
                    self.results[node.args[0], node.op.index] = node
                elif _is_notation(node):
                    use(_holes(spell(node)[0]), times)
                elif node in homes:
                    # Nesting a value in an inner block would hide that it is computed once, outside.
                    self.uses[homes[node], node] += times if homes[node] is block else 2

        use(block.region.results)
        for step in reversed(block.steps):
            node = step.node
            if node.regions:
                use(node.args)
                for inner in step.blocks:
                    self.count(inner, homes)
            elif node.effect or self.uses[block, node]:
                use(_holes(spell(node)[0]))
            use((length for type in node.types for length in type.shape if isinstance(length, Node)), 2)

    def has_line(self, node: Node) -> bool:
        if _is_notation(node):
            return False
        if isinstance(node.op, ops.Param | ops.Result) or node.effect or node in self.reused or author_name(node):
            return True
        return isinstance(node.op, ops.Contract) or self.width(node) > _NESTED_WIDTH

    def _width(self, node: Node) -> int:
        pieces = spell(node)[0]
        nested = [hole for hole in _holes(pieces) if not self.has_line(hole)]
        words = sum([len(piece) if isinstance(piece, str) else _NAME_WIDTH for piece in pieces])
        return words + sum([self.width(hole) - _NAME_WIDTH for hole in nested])


@dataclass
class _Namespace:
    names: ChainMap[Node | Buffer | tuple[Node, int], str] = field(default_factory=ChainMap)
    taken: set[str] = field(default_factory=lambda: set(KEYWORDS))
    tried: Counter[str] = field(default_factory=Counter)

    def inner(self) -> _Namespace:
        return _Namespace(self.names.new_child(), set(self.taken), Counter(self.tried))

    def bind(self, key: Node | Buffer | tuple[Node, int], stem: str) -> str:
        plain = isinstance(key, Buffer) or not NUMBERED.fullmatch(stem)
        for number in itertools.count(self.tried[stem] + 1):
            name = f"t{number}" if stem == UNNAMED else stem if number == 1 and plain else f"{stem}.{number}"
            if name not in self.taken:
                break
        self.tried[stem] = number
        self.taken.add(name)
        self.names[key] = name
        return name

    def text(self, pieces: Pieces) -> str:
        return "".join([self._piece(piece) for piece in pieces])

    def _piece(self, piece: str | Hole | Buffer) -> str:
        if not isinstance(piece, Hole):
            return piece if isinstance(piece, str) else self.names[piece]
        node = piece.node
        key = (node.args[0], node.op.index) if isinstance(node.op, ops.Result) else node
        if key in self.names:
            return self.names[key]
        if isinstance(node.op, ops.Param | ops.Result):
            return repr(node)  # out of its scope: a faulty pass's output must still be readable
        pieces, precedence = spell(node)
        return f"({self.text(pieces)})" if precedence < piece.precedence else self.text(pieces)


def carried_names(node: Node) -> list[str]:
    return [
        next(filter(None, (*map(author_name, params), identifier(own))), "")
        for params, own in zip(control.carried(node), control.fields(node))
    ]


class _Printer:
    def __init__(self, body: Block) -> None:
        self.lines = _Lines(body)

    def block(self, block: Block, scope: _Namespace) -> list[str]:
        out: list[str] = []
        for step in block.steps:
            node = step.node
            if node.regions:
                out += self.control(step, scope)
            elif not node.types:
                out.append(scope.text(spell(node)[0]))
            elif node.effect or (self.lines.uses[block, node] and self.lines.has_line(node)):
                value = scope.text([*annotation(node.type), " = ", *spell(node)[0]])
                is_block = isinstance(node.op, ops.Load) and node.rank
                loaded = identifier(buffer_of(node).name) + "_block" if is_block else ""
                out.append(f"{scope.bind(node, author_name(node) or loaded or UNNAMED)}: {value}")
        if block.region.results or not out:
            out.append(f"yield {scope.text(joined([Hole(x)] for x in block.region.results))}".rstrip())
        return [_INDENT + line for line in out]

    def control(self, step: Step, scope: _Namespace) -> list[str]:
        node = step.node
        stems = carried_names(node)
        if isinstance(node.op, ops.If):
            out = self.branch(step, scope)
        else:
            out = self.regions(step, scope, stems) if node.op.name in REGIONS else self.loop(step, scope, stems)
        targets = []
        for position, stem in enumerate(stems):
            result = self.lines.results.get((node, position))
            stem = stem or author_name(control.yielding(node)[0].results[position]) or UNNAMED
            targets.append("_" if result is None else scope.bind((node, position), author_name(result) or stem))
        return [", ".join(targets) + " = " + out[0], *out[1:]] if targets else out

    def branch(self, step: Step, scope: _Namespace) -> list[str]:
        node, (taken, otherwise) = step.node, step.blocks
        attrs = keywords(stated(node.op), ["fields"])
        head = scope.text(["if ", Hole(node.args[0]), *(call(" with ", attrs) if attrs else ()), ":"])
        out = [head, *self.block(taken, scope.inner())]
        return [*out, "else:", *self.block(otherwise, scope.inner())] if otherwise.region.roots else out

    def loop(self, step: Step, scope: _Namespace, stems: Sequence[str]) -> list[str]:
        node, inner = step.node, scope.inner()
        given = stated(node.op).items()
        word = next(own for own, (op, attrs) in ITERATORS.items() if op == node.op.name and attrs.items() <= given)
        params = node.regions[0].params
        defaults = ("i",) if isinstance(node.op, ops.Loop) else ("start", "size")
        counters = [inner.bind(param, author_name(param) or default) for param, default in zip(params, defaults)]
        # A loop's `fields` only name its carried values, which the text does anyway.
        attrs = keywords(dict(given), [*ITERATORS[word][1], *(["fields"] if isinstance(node.op, ops.Loop) else [])])
        bounds: list[Pieces] = [[Hole(arg)] for arg in control.head(node)]
        out = [f"for {', '.join(counters)} in {scope.text(call(word, [*bounds, *attrs]))}:"]
        for param, stem, first in zip(params[len(defaults) :], stems, control.initial(node)):
            value = scope.text([*annotation(param.type), " = ", Hole(first)])
            out.append(f"{_INDENT}carry {inner.bind(param, stem or UNNAMED)}: {value}")
        return out + self.block(step.blocks[0], inner)

    def regions(self, step: Step, scope: _Namespace, stems: Sequence[str]) -> list[str]:
        node = step.node
        args: list[Pieces] = [[Hole(arg)] for arg in node.args]
        out = [scope.text(call(node.op.name, [*args, *keywords(stated(node.op))])) + ":"]
        for label, block in zip(REGIONS[node.op.name], step.blocks):
            inner = scope.inner()
            defaults = itertools.cycle(("start", "size") if label == "summarize" else stems)
            named = zip(block.region.params, defaults)
            params = [inner.bind(x, author_name(x) or stem or UNNAMED) for x, stem in named]
            out += [_INDENT + line for line in (f"{label}({', '.join(params)}):", *self.block(block, inner))]
        return out


def _declared(buffer: Buffer) -> str:
    lengths = [f"{own} <= {most}" if own else str(most) for own, most in zip(buffer.symbols, buffer.shape)]
    return f"{buffer.dtype}[{', '.join(lengths)}]" if lengths else str(Type(buffer.dtype, buffer.shape))


def show(program: Program) -> str:
    """The whole of a logical program or of a plan, which `parser.parse` reads back."""
    scope = _Namespace()
    out = [FIRST_LINE, *(f"# {line}".rstrip() for note in program.notes for line in note.splitlines())]
    out += [f"# {decision}" for decision in program.schedule]
    out.append(f"kernel {identifier(program.name) or 'unnamed'}(")
    with deep_recursion():
        for role, buffers in (("in", program.inputs), ("out", program.outputs), ("temporary", program.temporaries)):
            for buffer in buffers:
                initial = f" = {scope.names.get(buffer.initial, buffer.initial.name)}" if buffer.initial else ""
                name = scope.bind(buffer, identifier(buffer.name).strip() or "buffer")
                word = "finished" if buffer.home is not buffer else role
                out.append(f"{_INDENT}{word} {name}: {_declared(buffer)}{initial},")
        filled = " ".join(scope.names[buffer] for buffer in program.filled if buffer in scope.names)
        promises = {"filled": filled, "scores": "in order" * program.scores_in_order}
        settings = keywords({**program.settings, **{name: text for name, text in promises.items() if text}})
        out.append(scope.text([")", *(call(" with ", settings) if settings else ()), ":"]))
        body = place(program.body)
        out += _Printer(body).block(body, scope)
    return "\n".join(out) + "\n"
