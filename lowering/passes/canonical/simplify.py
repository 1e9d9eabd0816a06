"""Rebuild a program through the simplifier, without asides and without carried values that nothing reads."""

from __future__ import annotations

from lowering.ir.nodes import Program
from lowering.rewriting.pruning import Pruner


def prune(program: Program) -> Program:
    return Pruner(program.body).program(program)
