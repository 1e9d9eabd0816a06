"""Times Intent beside PyTorch and JAX on this machine's CPU. Needs the `peers` extra."""

from __future__ import annotations

import argparse
import gc
import pathlib
import sys
import traceback
from collections.abc import Callable
from importlib import metadata

import jax

import benchmarks.mkl  # noqa: F401 (it must come before PyTorch)
from benchmarks import (
    attention,
    delta_rule,
    field,
    figures,
    fresh,
    from_torch,
    fusing,
    layers,
    lengths,
    llama,
    model,
    report,
    starts,
    unseen,
)
from benchmarks.harness import Race, Rows, Settings, timed
from lowering.backends.native import peak
from lowering.cpus import host

GROUPS: dict[str, Callable[[Settings], Rows]] = {
    "attention": attention.plain_rows,
    "masks": attention.mask_rows,
    "gradients": attention.gradient_rows,
    "decoding": attention.decoding_rows,
    "layers": layers.layer_rows,
    "operators": layers.operator_rows,
    "field": field.rows,
    "unseen": unseen.rows,
    "fresh": fresh.rows,
    "model": model.rows,
    "seconds": model.accuracy_rows,
    "fuse": fusing.rows,
    "delta": delta_rule.rows,
    "torch": from_torch.rows,
    "llama": llama.rows,
    "sizes": attention.odd_size_rows,
    "xla": attention.xla_rows,
    "avx2": attention.avx2_rows,
    "latency": figures.latency_rows,
    "lengths": lengths.rows,
    "starts": starts.rows,
    "memory": figures.memory_rows,
    "scaling": figures.scaling_rows,
    "passes": figures.pass_rows,
}
FORMATS = {".md": report.as_markdown, ".json": report.as_json, ".svg": report.as_svg}


def _measure_machine() -> report.Machine:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "torch"))
    return report.Machine(
        f"{host().cores} cores of {host().model}; {versions}", peak.fma_gflops(), peak.bandwidth_gbs()
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"suite (the first five), or: {', '.join(GROUPS)}")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose names hold all these words")
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile and FlexAttention")
    parser.add_argument("-o", "--output", type=pathlib.Path, action="append", default=[], help="a .md, .json or .svg")
    args = parser.parse_args(argv)
    groups = [own for name in args.groups or GROUPS for own in (report.SUITE if name == "suite" else [name])]
    if unknown := [name for name in groups if name not in GROUPS]:
        parser.error(f"there is no group '{unknown[0]}'; there are: suite, {', '.join(GROUPS)}")
    if unfit := [path for path in args.output if path.suffix not in FORMATS or not path.parent.is_dir()]:
        parser.error(f"{unfit[0]} must end in one of {', '.join(FORMATS)}, in a folder that exists")
    settings = Settings(args.quick, not args.no_compile)
    rows = [(group, name, build) for group in groups for name, build in GROUPS[group](settings)]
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
    machine = max(machine, _measure_machine(), key=lambda own: own.fma_gflops)
    print(report.as_markdown(results, machine))
    for path in args.output:
        path.write_text(FORMATS[path.suffix](results, machine))
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main())
