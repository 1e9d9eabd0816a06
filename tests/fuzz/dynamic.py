"""A random kernel with the lengths of its arrays made dynamic. It means the same, so the oracle reads the original."""

import re

import jax
from fuzz.kernels import define

from intent import IntentError

_INPUT = re.compile(r"(\w+): I\.In\w*\[.*\((.*)\)\]")


class Fixed(Exception):
    """No length of the kernel can be dynamic: it has none, or writes them as other numbers too."""


def _text(lines, start, lengths, kept):
    """Each of the `lengths` stands for its number wherever that is written, except on the lines that are `kept`."""

    def named(line, quote):
        return re.sub(r"(?<![\w.])\d+(?![\w.])", lambda x: f"{quote}N{x[0]}{quote}" if x[0] in lengths else x[0], line)

    head = [named(line, '"') if "I.In" in line or "I.Out" in line else line for line in lines[:start]]
    head.append("    " + "; ".join(f"N{number} = {shape}" for number, shape in lengths.items()))
    return "\n".join(head + [x if k in kept else named(x, "") for k, x in enumerate(lines[start:], start)]) + "\n"


def kernel_of(case):
    """A line that needs a number gets it back. If that is not enough, one length after another stays fixed."""
    lines = case.text.splitlines()
    start = lines.index("):") + 1
    shapes = (found.groups() for found in map(_INPUT.search, lines[:start]) if found)
    lengths = {
        n: f"{x}.shape[{k}]" for x, shape in shapes for k, n in enumerate(re.findall(r"\d+", shape)) if int(n) > 2
    }
    kept = set()
    while lengths:
        kernel = define(_text(lines, start, lengths, kept)).options(dynamic=tuple(f"N{n}" for n in lengths))
        try:
            with jax.enable_x64():
                kernel._prepare(case.arrays, {})
            return kernel
        except IntentError as error:
            if error.source and error.source.line - 2 not in kept:
                kept.add(error.source.line - 2)
            else:
                kept.clear()
                lengths.popitem()
    raise Fixed
