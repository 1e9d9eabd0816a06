"""A value whose derivative its author has written."""

from __future__ import annotations

import functools
import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lowering.errors import IntentError, require
from lowering.ir.builder import here
from lowering.ir.nodes import Node
from lowering.ir.op import MANY, Args, Array, Primal, Shares
from lowering.ir.shapes import joint_shape
from lowering.ir.types import Type, accumulator
from lowering.ops.elementwise import Elementwise, Partial, cast, scaled


class Rule(str):
    """A name that only equal rules share, with the means to build the rule.

    A rule may call its function again without end, so each order is built when a derivative asks for it.
    """

    @abstractmethod
    def value(self, y: Node, operands: Args) -> Node:
        """`y` as the rule computes it. A later derivative sees that expression, and not the function."""

    @abstractmethod
    def slopes(self, operands: Args, transposed: bool = False) -> Sequence[Partial]:
        """The derivative with respect to each operand, in the type in which the result's derivatives are kept."""


@dataclass(frozen=True)
class CustomJVP(Elementwise):
    """`custom_jvp(y, *operands)` is `y`. Its derivative is what the rule gives for the operands, and none is y's."""

    name = "custom_jvp"
    arity = 1, MANY
    cost = 0
    is_planned = False
    rule: str
    is_spent: bool = False
    """Whether it serves only the derivative that is being taken."""

    @property
    def built(self) -> Rule:
        if not isinstance(self.rule, Rule):
            raise IntentError("a text holds only the name of a custom derivative, so it cannot be taken", here())
        return self.rule

    def type_of(self, args: Args) -> Type:
        require(args[0].dtype.is_float, f"{self} does not take {args[0].dtype}")
        return Type(args[0].dtype, joint_shape(arg.shape for arg in args))

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.broadcast_arrays(*arrays)[0]

    def coefficients(self, node: Node) -> Sequence[float]:
        return 1, *[0] * (len(node.args) - 1)

    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        return None, *self.built.slopes(args[1:])

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        pairs, dtype = zip(changes, self.partials(result, *args)), accumulator(result.dtype)
        terms = [scaled(cast(x, dtype), slope) for x, slope in pairs if x is not None and slope is not None]
        return functools.reduce(operator.add, terms) if terms else None

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        for k, slope in enumerate(self.built.slopes([primal(x) for x in node.args[1:]], transposed=True), 1):
            if wanted[k] and slope is not None:
                yield k, cast(scaled(cotangent, slope), accumulator(node.args[k].dtype))
