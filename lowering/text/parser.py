"""Reads what the printer writes. Nothing is simplified, and nothing that the text claims is believed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

from lowering import build, ops
from lowering.analysis.verifier import check_signature, check_size, verify
from lowering.decisions import Decision, Schedule
from lowering.errors import IntentError, require
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.types import Buffer
from lowering.limits import deep_recursion
from lowering.ops.dynamic import buffer_for, symbol_of
from lowering.text.attributes import make_op
from lowering.text.expressions import Expressions
from lowering.text.grammar import Document, Syntax, syntax_tree
from lowering.text.syntax import ITERATORS, NUMBERED, REGIONS, UNNAMED, stem


def _carries(block: Syntax) -> list[Syntax]:
    return [part for part in block.children if part is not None and part.data == "carry"]


class _StatementParser(Expressions):
    def declare(self, name: str, value: Node | Buffer) -> None:
        require(name not in self.scope, f"'{name}' is already defined")
        if name == "_":
            return
        self.scope[str(name)] = value
        if isinstance(value, Node) and not value.name:
            value.name = UNNAMED if NUMBERED.fullmatch(name) else stem(name)

    def assign(self, target: Syntax, value: Node) -> None:
        name, written = target.children
        with self.at(target):
            if written is not None and (type := self.type(written)) != value.type:
                raise IntentError(f"'{name}' is declared {type}, but its value is {value.type}")
            self.declare(name, value)

    def attributes(self, tree: Syntax | None) -> dict[str, Any]:
        return {} if tree is None else self.arguments("", tree.children)[2]

    def region(self, block: Syntax | None, names: Sequence[str], params: Sequence[Node]) -> Region:
        """`names` are those of the first parameters; `carry` lines name the rest."""
        if block is None:
            return Region((), (), ())
        carries = _carries(block)
        require(len(names) + len(carries) == len(params), f"expected {len(params)} names for this region's parameters")
        *statements, last = block.children[len(carries) :]
        self.scope = self.scope.new_child()
        build.open_region()
        for name, param in zip(names, params):
            param.name = ""
            self.declare(name, param)
        for carry, param in zip(carries, params[len(names) :]):
            self.assign(carry.children[0], param)
        for statement in statements:
            with self.at(statement):
                self.statement(statement)
        results = [self.value(part) for part in last.children] if last is not None else []
        self.scope = self.scope.parents
        return build.close_region(params, results)

    def statement(self, tree: Syntax) -> None:
        parts = tree.children
        match tree.data:
            case "assign":
                require(len(parts[0].children) == 1, "an expression gives one value")
                self.assign(parts[0].children[0], self.value(parts[1]))
            case "store":
                place, sign, value = parts
                buffer = self.buffer(place.children[0])
                if buffer is None:
                    self.value(place.children[0])
                    raise IntentError("only a buffer can be stored to")
                self.access(buffer, place.children[1:], self.value(value), sign == "+=")
            case "effect":
                require(self.call(parts[0]).effect, "this value is not used")
            case "control":
                with self.at(parts[1]):
                    results = build.results(self.control(parts[1]))
                targets = parts[0].children if parts[0] is not None else []
                require(len(targets) == len(results), f"{len(targets)} names for {len(results)} results")
                for target, result in zip(targets, results):
                    self.assign(target, result)

    def control(self, tree: Syntax) -> Node:
        bodies: list[tuple[Syntax | None, Sequence[str]]]
        if tree.data == "branch":
            condition, attributes, taken, otherwise = tree.children
            op, args, written = "if", [self.value(condition)], self.attributes(attributes)
            bodies = [(taken, ()), (otherwise, ())]
        elif tree.data == "loop":
            names, head, block = tree.children
            word = head.children[0]
            require(word in ITERATORS, f"a for loop runs over one of {', '.join(ITERATORS)}, not over {word}")
            op, implied = ITERATORS[word]
            plain, _, written = self.arguments(op, head.children[1:])
            is_loop = op == ops.Loop.name
            require(len(plain) == 1 + is_loop, f"{word} takes {'a begin and an end' if is_loop else 'a length'}")
            args = [self.value(part) for part in (*plain, *(carry.children[1] for carry in _carries(block)))]
            written, bodies = {**written, **implied}, [(block, names.children)]
        else:
            head, *regions = tree.children
            op = str(head.children[0])
            require(op in REGIONS, f"only {' and '.join(REGIONS)} have named regions")
            require(tuple(part.children[0] for part in regions) == REGIONS[op], f"{op} has {' and '.join(REGIONS[op])}")
            plain, _, written = self.arguments(op, head.children[1:])
            args = [self.value(part) for part in plain]
            bodies = [(part.children[2], part.children[1].children) for part in regions]
        require(tree.data == "loop" or not any(block and _carries(block) for block, _ in bodies), "only for has carry")
        made = make_op(op, written)
        assert isinstance(made, ops.Control)
        check_signature(made, args)
        # The bounds of a counter come from the op's own rule, so intervals over it are true.
        built = [self.region(block, names, params) for (block, names), params in zip(bodies, made.params(args))]
        return build.assemble(made, args, built)

    def parameter(self, tree: Syntax) -> Buffer:
        role, name, written, first = tree.children
        type = self.type(written)
        require(all(isinstance(d, int) or symbol_of(d) for d in type.shape), f"'{name}' needs a fixed shape")
        check_size(type.shape, f"'{name}'")
        initial = cast(Buffer, self.lookup(first)) if first is not None else None
        writable = role.children[0] in ("out", "temporary")
        has_right_source = writable or (first is None) == (role.children[0] == "in")
        require(has_right_source, "a finished buffer has a source, and an input none")
        buffer = dataclasses.replace(buffer_for(stem(name), type.dtype, type.shape, writable), initial=initial)
        self.declare(name, buffer)
        return buffer

    def program(self, tree: Syntax) -> Program:
        _, name, buffers, attributes, block = tree.children
        roles: dict[str, list[Buffer]] = {"in": [], "out": [], "temporary": [], "finished": []}
        for part in buffers.children:
            with self.at(part):
                roles[part.children[0].children[0]].append(self.parameter(part))
        settings = self.attributes(attributes)
        with self.at(attributes or tree):
            is_plain = all(isinstance(x, str | int) for x in settings.values())
            require(is_plain, "a setting is a string, an integer or a bool")
            named = map(self.scope.get, str(settings.pop("filled", "")).split())
            filled, scores = tuple(own for own in named if isinstance(own, Buffer)), settings.pop("scores", None)
            require(scores in (None, "in order"), "'scores' can only be \"in order\"")
        with self.at(block):
            body = self.region(block, (), ())
        comments = {line: Decision.parse(line) for line in self.document.notes}
        notes = tuple(line for line in self.document.notes if comments[line] is None)
        schedule = Schedule(tuple(filter(None, comments.values())))
        inputs, outputs = tuple(roles["in"]), tuple(roles["out"])
        return Program(stem(name), inputs, outputs, body, notes, settings, schedule, filled, bool(scores))


def parse(text: str, name: str = "<plan>") -> Program:
    """A verified program. Errors give the line and column in the file `name`."""
    document = Document.of(name, text)
    with deep_recursion(), build.setting(simplifying=False, locate=None, regions=[]):
        program = _StatementParser(document).program(syntax_tree(document))
    verify(program)
    return program
