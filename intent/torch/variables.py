"""The Python values for which the variables of Dynamo, the tracer of `torch.compile`, stand."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

_ANSWERS: list[Any] = []
"""Code that runs while Dynamo traces can return nothing, so its answer waits here."""


def answering(question: Callable[[Any, Any], Any]) -> Callable[[ComptimeContext], None]:
    """For `comptime`. `question` gets the local variable `subject` and the tracer, and `answer` gives its result."""

    def ask(context: ComptimeContext) -> None:
        variable = context.get_local("subject")._i_will_not_complain_if_bc_breaks_VariableTracker()
        try:
            _ANSWERS.append(
                question(variable.realize(), context._i_will_not_complain_if_bc_breaks_InstructionTranslator())
            )
        except Uncompilable as reason:
            context.graph_break(str(reason))

    return ask


@torch.compiler.assume_constant_result
def answer() -> Any:
    return _ANSWERS.pop()


class Uncompilable(Exception):
    """Breaks the graph, so that the call runs eagerly."""


@answering
def _attribute_names(variable: Any, translator: Any) -> tuple[str, ...]:
    if variable.source:
        install_guard(AttrSource(variable.source, "__dict__").make_guard(GuardBuilder.DICT_KEYS_MATCH))
    return tuple({**vars(variable.value), **translator.output.side_effects.store_attr_mutations.get(variable, {})})


def attribute_names(subject: Any) -> tuple[str, ...]:
    """`tuple(vars(subject))`, which Dynamo cannot trace in every supported PyTorch."""
    if not torch.compiler.is_dynamo_compiling():
        return tuple(vars(subject))
    comptime(_attribute_names)
    return answer()


def value_at(source: Any, translator: Any) -> Any:
    """What the place held when the compiled code was entered."""
    root = translator.output.root_tx
    return source.get_value({"G": root.f_globals, "L": root.f_locals}, {}, {})


def guarded_value(variable: Any, translator: Any) -> Any:
    """The graph is then good for this value alone. A variable that has no fixed value breaks the graph."""

    def value(own: Any) -> Any:
        return guarded_value(own, translator)

    variable = variable.realize()
    if type(variable) is variables.TupleVariable:
        return tuple(map(value, variable.items))
    if isinstance(variable, variables.tensor.SymNodeVariable):
        return variable.evaluate_expr(translator.output)
    if isinstance(variable, variables.UserMethodVariable):
        return types.MethodType(variable.fn, value(variable.obj))
    if variable.source and not isinstance(variable, variables.ConstantVariable | variables.TensorVariable):
        # By identity, since Dynamo would compare two functions by their code alone.
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return value_at(variable.source, translator)
    # The rest were made by the code that is being compiled.
    if type(variable) is variables.ListVariable:
        return list(map(value, variable.items))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: value(own) for name, own in variable.keywords.items()}
        return functools.partial(value(variable.func), *map(value, variable.args), **keywords)
    if isinstance(variable, variables.NestedUserFunctionVariable):
        cells = getattr(variable.closure, "items", ())
        closure = tuple(types.CellType(value(translator.output.side_effects.load_cell(own))) for own in cells)
        defaults = value(variable.defaults) if variable.defaults else None
        function = types.FunctionType(variable.get_code(), variable.f_globals, None, defaults, closure)
        function.__kwdefaults__ = variable.kwdefaults.guard_as_python_constant() if variable.kwdefaults else None
        return function
    return variable.guard_as_python_constant()
