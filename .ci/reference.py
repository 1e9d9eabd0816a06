"""Writes docs/reference.md from the signatures and docstrings of the public names. It needs PyTorch.

usage: python .ci/reference.py
"""

from __future__ import annotations

import functools
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import intent
from intent.language import Tensor
from lowering.ir.types import DType

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = {
    "intent": "intent",
    "intent.language": "I",
    "intent.nn": "nn",
    "intent.ops": "ops",
    "intent.torch": "intent.torch",
}
INTRODUCTION = """# Reference

Every public name, with its signature. The [glossary](glossary.md) explains the terms. This page is made from the
docstrings, by `python .ci/reference.py`.
"""
_NOT_CALLED = (intent.Kernel, intent.Plan, intent.Report, intent.IntentError, Tensor)
"""Classes whose objects users receive, and do not make."""


def _members(owner: Any) -> dict[str, Any]:
    if inspect.ismodule(owner):
        defined = [name for name, own in vars(owner).items() if getattr(own, "__module__", "") == owner.__name__]
        names = getattr(owner, "__all__", defined)
    elif inspect.isclass(owner):
        kinds = property, functools.cached_property
        names = [name for name, own in vars(owner).items() if inspect.isfunction(own) or isinstance(own, kinds)]
    else:  # a namespace, such as `I.reduce`
        names = [name for name, own in vars(type(owner)).items() if isinstance(own, staticmethod)]
    return {name: getattr(owner, name) for name in sorted(names, key=str.lower) if not name.startswith("_")}


def public(prefix: str, owner: Any) -> Iterator[tuple[str, Any]]:
    """Everything but constants. The docstring of `Tensor` lists its members."""
    for name, own in _members(owner).items():
        if not isinstance(own, float | str | DType) and getattr(own, "__name__", "") not in MODULES:
            yield f"{prefix}.{name}", own
            if own is not Tensor:
                yield from public(f"{prefix}.{name}", own)


def _signature(own: Any) -> str:
    if not callable(own) or own in _NOT_CALLED or (inspect.isclass(own) and "__init__" not in vars(own)):
        return ""
    parameters = (x for x in inspect.signature(own).parameters.values() if x.name != "self")
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))


def section(module: str) -> str:
    owner = importlib.import_module(module)
    entries = [f"\n## {module}\n"]
    for kind, title in (DType, "Types"), (float, "Constants"):
        if names := [f"`{MODULES[module]}.{name}`" for name, own in _members(owner).items() if isinstance(own, kind)]:
            entries.append(textwrap.fill(f"- {title}: {', '.join(names)}.", 120, subsequent_indent="  "))
    for name, own in public(MODULES[module], owner):
        entries.append(f"- **`{name}{_signature(own)}`**<br>\n{textwrap.indent(inspect.cleandoc(own.__doc__), '  ')}")
    return "\n".join(entries) + "\n"


if __name__ == "__main__":
    PAGE.write_text(INTRODUCTION + "".join(map(section, MODULES)))
