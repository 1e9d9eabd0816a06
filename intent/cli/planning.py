"""`intent plan`."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from intent.checking.samples import candidates, is_shape
from intent.cli.bindings import Request
from intent.files import write_text
from intent.inspection import blockmap
from intent.plans import Plan
from intent.runtime.call import Call
from intent.runtime.records import tuned
from lowering.analysis.placement import stages
from lowering.backends.dispatch import make_plan
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.ops.dynamic import lengths_in
from lowering.text.printer import show

_TRACED = "traced"
_WIDEST_MAP = 64


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def table(rows: Mapping[str, Any]) -> str:
    """The rows that have something to say."""
    width = max(map(len, rows))
    return "\n".join(f"  {name:{width}}  {value}" for name, value in rows.items() if value)


def settings_line(plan: Plan) -> str:
    settings, shown = plan.settings, ("backend", "target", "tile", "chunk")
    return f"{plan.program.name}: " + ", ".join(f"{name} {settings[name]}" for name in shown if name in settings)


def _call(asked: Request) -> tuple[Call, list[Any]]:
    call, arrays = asked.kernel._prepare((), asked.arguments)
    return Call(call.program, tuned(call.program, asked.kernel._options)), arrays


def _staged(asked: Request, stage: str, grad: bool) -> Program:
    call, _ = _call(asked)
    call = call.gradient()[1] if grad else call
    return call.program if stage == _TRACED else make_plan(call.program, call.options, after=stage)


def _backward(asked: Request) -> Plan:
    """Its ranges may read what the forward pass saves, such as which rows saw nothing. Then that pass is run."""
    call, arrays = _call(asked)
    blind = Plan(call.plan(), arrays, origin=call).backward()
    forward, program = call.gradient()[0].program, blind.program
    try:
        blind.blocks  # noqa: B018
    except IntentError:
        # Generated floats are ordinary activations, but generated integers would be a mask that nobody asked about.
        if any(is_shape(array) and not buffer.dtype.is_float for buffer, array in zip(call.program.inputs, arrays)):
            return blind
        inputs = next(candidates(call.program, arrays)).arrays
        outputs = Call(forward, dataclasses.replace(call.options.unscheduled(), backend=None, target=None))(*inputs)
        known = {buffer.name: x for buffer, x in zip(forward.outputs + forward.inputs, [*outputs, *inputs])}
        lengths = lengths_in(call.program.inputs, inputs)
        ones = {x: np.ones(x.shape_at(lengths), x.dtype.numpy) for x in program.inputs if x.name not in known}
        return Plan(program, [known.get(x.name, ones.get(x)) for x in program.inputs])
    return blind


def _facts(plan: Plan) -> dict[str, Any]:
    try:
        blocks, unknown = dataclasses.asdict(plan.blocks), None
    except IntentError as error:
        blocks, unknown = dict.fromkeys(("skipped", "full", "mixed")), error.message
    return {
        "kernel": plan.program.name,
        **plan.settings,
        "grids": [] if plan.backend == "reference" else [list(stage.grid) for stage in stages(plan.program)],
        "blocks": blocks,
        "blocks_unknown": unknown,
        "scratch_bytes": plan.scratch_bytes,
        "notes": list(plan.notes),
    }


def _print_summary(plan: Plan, facts: Mapping[str, Any]) -> None:
    unknown = facts["blocks_unknown"]
    rows = {
        "grid": ", then ".join(" x ".join(map(str, grid)) for grid in facts["grids"]),
        "blocks": f"{unknown}: pass it as NAME=VALUE or NAME=FILE" if unknown else plan.blocks.total and plan.blocks,
        "scratch": size(facts["scratch_bytes"]),
    }
    print(settings_line(plan), table(rows), *(f"  - {note}" for note in plan.notes), sep="\n")
    if not unknown and (drawn := plan.block_map(min(_WIDEST_MAP, shutil.get_terminal_size().columns))):
        text = Text("\n" + drawn)
        for kind in ("full", "mixed"):
            text.highlight_words([blockmap.MARKS[kind]], blockmap.COLOURS[kind])
        Console(soft_wrap=True).print(text)


def plan(
    asked: Request, stage: str | None, grad: bool, source: bool, output: Path | None, draws: bool, as_json: bool
) -> None:
    if stage is not None or source:
        text = show(_staged(asked, stage, grad)) if stage else (_backward(asked) if grad else asked.plan).source
        if output is not None:
            write_text(output, text)
        if as_json or output is None:
            print(json.dumps({"stage": stage or "source", "text": text}, indent=2) if as_json else text.rstrip())
        return
    made = _backward(asked) if grad else asked.plan
    facts = _facts(made)
    if output is not None:
        write_text(output, made.svg() if draws else str(made))
    if as_json:
        return print(json.dumps({**facts, "text": str(made)}, indent=2))
    if output is None:
        print(made)
    _print_summary(made, facts)
