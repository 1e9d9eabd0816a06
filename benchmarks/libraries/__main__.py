"""Sets `intent.fuse` beside `jax.jit`, with gradients, on programs that call other people's libraries unchanged.

It needs Python 3.12, and the libraries in an environment of their own:

    pip install . -r benchmarks/libraries/requirements.txt
"""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import sys
import tempfile
import traceback
from importlib import metadata

import jax

from benchmarks.harness import Settings
from benchmarks.libraries.modes import MODES, Interpreted
from benchmarks.libraries.program import IS_SMALL
from benchmarks.tables import table
from lowering.cpus import host

FIELDS = "language", "vision", "proteins", "transport", "gaussian_processes", "molecules", "ranking"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.libraries", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    modes = "\n".join(f"{name}: {mode.__doc__}" for name, mode in MODES.items())
    parser.add_argument("fields", nargs="*", metavar="FIELD", help=", ".join(FIELDS))
    parser.add_argument("--only", nargs="+", metavar="PROGRAM", help="only these")
    parser.add_argument("--fresh", action="store_true", help="the programs that were written blind, after the others")
    parser.add_argument("--list", action="store_true", help="describe the programs, and run nothing")
    parser.add_argument("--mode", choices=MODES, default="speed", help=modes)
    parser.add_argument("--quick", action="store_true", help="time one round, to see that everything agrees")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.fields if name not in FIELDS]:
        parser.error(f"there is no field '{unknown[0]}'; there are: {', '.join(FIELDS)}")
    fields = {name: importlib.import_module(f"benchmarks.libraries.{name}") for name in args.fields or FIELDS}
    listed = {field: module.FRESH if args.fresh else module.PROGRAMS for field, module in fields.items()}
    programs = {build.__name__: (field, build) for field, builds in listed.items() for build in builds}
    if unknown := [name for name in args.only or () if name not in programs]:
        parser.error(f"there is no program '{unknown[0]}'; --list names them")
    programs = {name: programs[name] for name in args.only or programs}
    if args.list:
        print("\n".join(f"{field}: {name}. {build.__doc__}" for name, (field, build) in programs.items()))
        return 0

    mode, rows, failures = MODES[args.mode], {}, []
    IS_SMALL.set(mode is Interpreted)
    for name, (field, build) in programs.items():
        try:
            with jax.enable_x64(getattr(fields[field], "NEEDS_F64", False)):
                rows[name] = mode(build(), Settings(args.quick))
            print(name, *rows[name].cells, sep=" | ", file=sys.stderr)
        except Exception:  # one broken program should not cost the minutes that the others took
            traceback.print_exc()
        if name not in rows or rows[name].has_failed:
            failures.append(name)
        gc.collect()
    if rows:
        cells = [(programs[name][0], name, *row.cells) for name, row in rows.items()]
        device, cpu = jax.devices()[0], f"{host().cores} cores of {host().model}"
        machine = f"{cpu if device.platform == 'cpu' else device.device_kind}; jax {metadata.version('jax')}."
        print(machine, table(("field", "program", *mode.header), cells), mode.summary(rows), sep="\n\n")
    for name in failures:
        print(f"failed: {name}", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["INTENT_CACHE"] = empty  # so that compiling is timed in full
        sys.exit(main())
