"""Times Intent beside its strongest peers on this machine's CPU. Needs the `benchmarks` extra."""

from __future__ import annotations

import argparse
import gc
import pathlib
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib import metadata

import jax

import benchmarks.mkl  # noqa: F401 (it must come before PyTorch)
from benchmarks import delta_rule, figures, from_torch, fusing, growth, lengths, llama, model, report, starts
from benchmarks.fresh import SETS
from benchmarks.harness import Race, Rows, Settings, timed
from benchmarks.suite import KINDS, attention
from lowering.backends.native import peak
from lowering.cpus import host
from lowering.ir.types import BF16, I8

GROUPS: dict[str, Callable[[Settings], Rows]] = {
    **KINDS,
    **SETS,
    "model": model.rows,
    "seconds": model.accuracy_rows,
    "fuse": fusing.rows,
    "delta": delta_rule.rows,
    "torch": from_torch.rows,
    "llama": llama.rows,
    "sizes": attention.odd_size_rows,
    "xla": attention.xla_rows,
    "latency": figures.latency_rows,
    "lengths": lengths.rows,
    "starts": starts.rows,
    "memory": figures.memory_rows,
    "scaling": figures.scaling_rows,
    "passes": figures.pass_rows,
}
FORMATS = {".md": report.as_markdown, ".json": report.as_json, ".svg": report.as_svg}
_LIBRARIES = "jax", "torch", "onnxruntime", "openvino", "numba", "halide", "faiss-cpu", "numpy"


def _measure_machine() -> report.Machine:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _LIBRARIES)
    cpu, products = host(), {"f32": peak.fma_gflops(), "bf16": peak.dot_gflops(BF16), "int8": peak.dot_gflops(I8)}
    return report.Machine(
        f"{cpu.cores} cores of {cpu.model}, vectors of {8 * cpu.vector_bytes} bits; {versions}",
        products,
        peak.bandwidth_gbs(),
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"suite (the first {len(KINDS)}), or: {', '.join(GROUPS)}"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose names hold all these words")
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile and FlexAttention")
    parser.add_argument("--tenfold", action="store_true", help="how the suite's times grow at ten times the work")
    parser.add_argument("-o", "--output", type=pathlib.Path, action="append", default=[], help="a .md, .json or .svg")
    args = parser.parse_args(argv)
    named = args.groups or (KINDS if args.tenfold else GROUPS)
    groups = [own for name in named for own in (KINDS if name == "suite" else [name])]
    if unknown := [name for name in groups if name not in GROUPS]:
        parser.error(f"there is no group '{unknown[0]}'; there are: suite, {', '.join(GROUPS)}")
    if args.tenfold and (others := [name for name in groups if name not in KINDS]):
        parser.error(f"--tenfold is for the suite, and '{others[0]}' is no part of it")
    if unfit := [path for path in args.output if path.suffix not in FORMATS or not path.parent.is_dir()]:
        parser.error(f"{unfit[0]} must end in one of {', '.join(FORMATS)}, in a folder that exists")
    settings = Settings(args.quick, not args.no_compile)
    makers = {name: partial(growth.rows, GROUPS[name]) if args.tenfold else GROUPS[name] for name in groups}
    rows = [(group, name, build) for group, make in makers.items() for name, build in make(settings)]
    rows = [row for row in rows if all(word in row[1] for word in args.only.split())]
    if not rows:
        parser.error(f"no row matches '{args.only}'; --list names them")
    if args.list:
        print("\n".join(f"{group}: {name}" for group, name, _ in rows))
        return 0

    machine, results, failures = _measure_machine(), [], []
    for group, name, build in rows:
        try:
            outcome = build()
            results.append(
                report.Result(group, name, timed(outcome, settings) if isinstance(outcome, Race) else outcome)
            )
            print(" | ".join(report.cells(results[-1], machine)), file=sys.stderr)
        except Exception:  # one broken row should not cost the minutes that the others took
            traceback.print_exc()
            failures.append(f"{group}: {name}")
        gc.collect()
    # A limit that was measured during a slow spell would flatter every share.
    machine = machine.at_best(_measure_machine())
    print(report.as_markdown(results, machine))
    for path in args.output:
        path.write_text(FORMATS[path.suffix](results, machine))
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main())
