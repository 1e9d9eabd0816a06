"""The Python values for which the variables of Dynamo, the tracer of `torch.compile`, stand."""

from __future__ import annotations

import functools
import types
from typing import Any

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard


def guarded_value(variable: Any, translator: Any) -> Any:
    """The graph is then good for this value alone. A variable that has no fixed value breaks the graph."""

    def value(own: Any) -> Any:
        return guarded_value(own, translator)

    variable, root = variable.realize(), translator.output.root_tx
    if type(variable) is variables.TupleVariable:
        return tuple(map(value, variable.items))
    if isinstance(variable, variables.tensor.SymNodeVariable):
        return variable.evaluate_expr(translator.output)
    if isinstance(variable, variables.UserMethodVariable):
        return types.MethodType(variable.fn, value(variable.obj))
    if variable.source and not isinstance(variable, variables.ConstantVariable | variables.TensorVariable):
        # By identity, since Dynamo would compare two functions by their code alone.
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return variable.source.get_value({"G": root.f_globals, "L": root.f_locals}, {}, {})
    # The rest were made by the code that is being compiled.
    if type(variable) is variables.ListVariable:
        return list(map(value, variable.items))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: value(own) for name, own in variable.keywords.items()}
        return functools.partial(value(variable.func), *map(value, variable.args), **keywords)
    if isinstance(variable, variables.NestedUserFunctionVariable):
        cells = variable.closure.items if variable.closure else ()
        closure = tuple(types.CellType(value(translator.output.side_effects.load_cell(own))) for own in cells)
        defaults = value(variable.defaults) if variable.defaults else None
        function = types.FunctionType(variable.get_code(), variable.f_globals, None, defaults, closure)
        function.__kwdefaults__ = variable.kwdefaults.guard_as_python_constant() if variable.kwdefaults else None
        return function
    return variable.guard_as_python_constant()
