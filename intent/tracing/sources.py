"""Finding a function's syntax tree, in a file or in a notebook's cell."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import warnings
from types import CodeType, FunctionType
from typing import TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.Lambda
_PINNED = "__intent_source__"


def _text(function: FunctionType) -> str:
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


def pin(function: FunctionType) -> None:
    """Keep the source as it is now, so that editing the file before the first call cannot change the program."""
    if vars(function).get(_PINNED, (None,))[0] is not function.__code__:
        linecache.checkcache(function.__code__.co_filename)
        vars(function)[_PINNED] = function.__code__, sys.intern(_text(function))  # one copy serves a whole file


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    """By name and first line, as a code object states them."""
    found: dict[tuple[str, int], list[Definition]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found.setdefault((node.name, first), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
    return found


def parameter_names(definition: Definition) -> list[str]:
    args = definition.args
    return [arg.arg for arg in (*args.posonlyargs, *args.args, *args.kwonlyargs, args.vararg, args.kwarg) if arg]


def _encloses(body: ast.expr, code: CodeType) -> bool:
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    begin, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return any(begin <= first and last <= end for first, last in spans)


def definition_of(function: FunctionType) -> Definition | None:
    """The tree that `function` was compiled from, which the caller must not change; None without source."""
    code = function.__code__
    owner, text = vars(function).get(_PINNED, (None, ""))
    candidates = _definitions(text if owner is code else _text(function)).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:
        # Of several lambdas on one line, `ast.walk` lists the outer ones first.
        candidates = [node for node in candidates if isinstance(node, ast.Lambda) and _encloses(node.body, code)]
        candidates = candidates[-1:]
    for node in candidates:
        names = parameter_names(node)
        if tuple(names) == code.co_varnames[: len(names)]:
            return node
    return None
