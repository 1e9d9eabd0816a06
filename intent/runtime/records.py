"""Tuning records: the choices that `intent tune` found best for one program, at its shapes, on one device."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax

from intent.files import write_text
from lowering import cpus
from lowering.backends import dispatch
from lowering.cache import cache_folder
from lowering.decisions import Choices, Decision, Schedule
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.options import Options
from lowering.text.printer import show

VERSION = 2
_TRACER = 3
"""Counts the changes in what kernels trace to, and so in their hashes. The first tracer's records do not state it."""
_LARGEST = 1 << 20
_OF_SUMS = "stream.", "parts.", "keep."


def _folder(name: str) -> Path:
    return cache_folder() / "tuning" / re.sub(r"\W", "_", name, flags=re.ASCII)[:64]


def is_ever_tuned(name: str) -> bool:
    """Whether a kernel of this name has records."""
    return os.path.isdir(_folder(name))


def device() -> str:
    first = jax.devices()[0]
    if first.platform != "cpu":
        return f"{first.platform} {first.device_kind}"
    return f"cpu {cpus.host().model}, {cpus.host().cores} cores"


def _key(program: Program, options: Options) -> dict[str, str | None]:
    # The text holds the shapes too. Its first line stays that of format 1, so that earlier records keep their keys.
    text = "intent plan 1\n" + show(dataclasses.replace(program, notes=())).partition("\n")[2]
    return {
        "program": hashlib.sha256(text.encode()).hexdigest(),
        "device": device(),
        "backend": options.backend,
        "target": options.target,
        "precision": options.precision,
    }


def _shapes(program: Program) -> dict[str, str]:
    return {x.name: " ".join([f"{x.dtype}{list(x.shape)}", *filter(None, x.symbols)]) for x in program.inputs}


def _path(program: Program, key: dict[str, str | None]) -> Path:
    return _folder(program.name) / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"


def save(
    program: Program, options: Options, tile: int | None, chunk: int | None, seconds: float, schedule: Choices = ()
) -> Path:
    """Records a choice for calls with these options. None leaves a size to the compiler. A schedule is a whole one."""
    key = _key(program, options)
    path = _path(program, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise IntentError(
            f"cannot create '{path.parent}': {error.strerror}; set INTENT_CACHE to another folder"
        ) from None
    record = {"version": VERSION, "tracer": _TRACER, "key": key, "shapes": _shapes(program)}
    record |= {"tile": tile, "chunk": chunk, "schedule": dict(schedule), "seconds": seconds}
    write_text(path, json.dumps(record, indent=2) + "\n")
    return path


def _read(path: Path, key: dict[str, str | None]) -> dict[str, Any]:
    record = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(record, dict) or not {"version", "key", "tile", "chunk"} <= record.keys():
        raise ValueError("fields are missing")
    if record["version"] not in (1, VERSION):
        raise ValueError(f"it has version {record['version']}, and this release reads up to {VERSION}")
    if record["key"] != key:
        raise ValueError("it is for another program or device")
    sizes = record["tile"], record["chunk"]
    if not all(size is None or (type(size) is int and 0 < size <= _LARGEST) for size in sizes):
        raise ValueError("its sizes are not positive integers")
    schedule = record.get("schedule", {})  # the first release wrote none
    if not isinstance(schedule, dict) or not all(type(own) in (int, str) for own in schedule.values()):
        raise ValueError("its schedule is not a table of choices")
    return record | {"schedule": tuple(schedule.items())}


def _earlier_key(program: Program, key: dict[str, str | None]) -> dict[str, str | None] | None:
    """Under which an earlier tracer recorded this program. Its name, shapes and options stand in for the hash."""

    def given(shapes: dict[str, str]) -> dict[str, str]:
        """Which residuals a backward pass takes is the compiler's choice, and may have been another."""
        is_backward = program.name.endswith("_backward")
        return {name: shapes[name] for name in shapes if not (is_backward and str(name).startswith("saved_"))}

    for path in sorted(_folder(program.name).glob("*.json")):
        with contextlib.suppress(OSError, ValueError, RecursionError, LookupError, TypeError):  # not a record
            record = json.loads(path.read_text(encoding="utf-8-sig"))
            earlier = key | {"program": record["key"]["program"]}
            is_alike = record["key"] == earlier and given(record["shapes"]) == given(_shapes(program))
            if is_alike and record.get("tracer") != _TRACER:
                return earlier
    return None


def _numbered(schedule: Schedule, old: Collection[str]) -> Iterator[tuple[str, Decision]]:
    """As version 1 named them: `axis.1`, `step.3`. Like sites shared a number, unless the `old` names suffice."""
    names: dict[Hashable, str] = {}
    counts, kinds = Counter[str](), ["step" if decision.is_step else decision.kind for decision in schedule]
    for kind, decision in zip(kinds, schedule):
        like = kind, decision.subject, decision.is_step or frozenset((decision.choice, *decision.others))
        key = decision.name if f"{kind}.{kinds.count(kind)}" in old else like
        if key not in names:
            counts[kind] += 1
            names[key] = f"{kind}.{counts[kind]}"
        yield names[key], decision


def _by_site(program: Program, options: Options, has_other_residuals: bool) -> Choices:
    """The whole schedule that the numbered one of the options leads to, and then any entries that found no site.

    Each choice may change which sites come after it, so they are forced one at a time. A backward pass with
    other residuals has other sums: they take their first guesses, and a step that is left over was for one of them.
    """
    old = {name: way for name, way in options.schedule if not (has_other_residuals and name.startswith(_OF_SUMS))}
    forced = dict(old)
    while True:
        schedule = dispatch.make_plan(program, dataclasses.replace(options, schedule=tuple(forced.items()))).schedule
        sites = [(name, decision) for name, decision in _numbered(schedule, old) if name in old]
        waiting = [(own.name, old[name]) for name, own in sites if own.choice != old[name] and own.name not in forced]
        if not waiting:
            taken = {name for name, decision in sites if decision.choice == old[name]}
            # Like sums on two lines were two sites, and are now one. The later number is then left over.
            streams = {own.choice for own in schedule if own.kind == "stream"}
            left = old.keys() - dict(sites).keys()
            taken |= {name for name in left if name.startswith("stream.") and old[name] in streams}
            taken |= {name for name in left if name.startswith("step.") and has_other_residuals}
            return (*schedule.choices, *(entry for entry in old.items() if entry[0] not in taken))
        forced.update(waiting[:1])


def tuned(program: Program, options: Options) -> Options:
    """With the recorded choice, if there is one. For a kernel never tuned this is one `stat`."""
    forced = options.tile or options.chunk or options.is_strict or options.disabled or options.interpret
    if forced or not is_ever_tuned(program.name):
        return options
    key = _key(program, options)
    if not os.path.exists(_path(program, key)):
        key = _earlier_key(program, key) or key
    path = _path(program, key)
    try:
        record = _read(path, key)
    except FileNotFoundError:
        return options
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(
            f"ignoring the tuning record {path}: {error}; run `intent tune` again, or delete it", stacklevel=4
        )
        return options
    chosen = dataclasses.replace(options, tile=record["tile"], chunk=record["chunk"], schedule=record["schedule"])
    if record["version"] != VERSION:
        is_changed = record.get("shapes", _shapes(program)) != _shapes(program)
        chosen = dataclasses.replace(chosen, schedule=chosen.schedule and _by_site(program, chosen, is_changed))
        with contextlib.suppress(IntentError):  # a folder that cannot be written migrates in every process
            path = save(program, options, chosen.tile, chosen.chunk, record.get("seconds", 0), chosen.schedule)
    return dataclasses.replace(chosen, is_strict=bool(chosen.schedule), record=path.name)


def for_derived(derived: Program, options: Options) -> Options:
    """For a gradient, say: its own record if it has one, and otherwise the tile and chunk of its kernel."""
    inherited = options.unscheduled()
    untuned = dataclasses.replace(inherited, tile=None, chunk=None, record=None) if options.record else inherited
    own = tuned(derived, untuned)
    return own if own.record or not (options.tile or options.chunk) else inherited
