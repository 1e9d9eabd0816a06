"""The commands and their options. Each imports its work only when it runs, so `--help` never waits for JAX."""

import importlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from lowering.errors import IntentError, Source

app = typer.Typer(
    help="Inspect, run, check and tune Intent kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Subject = Annotated[str, typer.Argument(metavar="FILE:KERNEL", help="A kernel in a Python file or a module.")]
SubjectOrPlan = Annotated[
    str, typer.Argument(metavar="FILE:KERNEL", help="A kernel in a Python file or a module, or a plan file.")
]
Bindings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=VALUE]...",
        help="A shape or dtype symbol, a scalar, a Constexpr, or an array as FILE or FILE:MEMBER.",
    ),
]
BackendOption = Annotated[str | None, typer.Option(help="reference, xla, native, gpu or tpu. Default: the fastest.")]
TileOption = Annotated[int | None, typer.Option(help="Force the tile of the parallel axes.")]
ChunkOption = Annotated[int | None, typer.Option(help="Force the chunk of folds and scans.")]
Interpret = Annotated[bool, typer.Option("--interpret", help="Run a GPU's or a TPU's kernels in an interpreter.")]
CastOption = Annotated[bool, typer.Option("--cast", help="Convert arrays to the dtypes that the kernel declares.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


_ASSUMED_LENGTH = 7
"""Long enough for three unequal chunks, and divided by no tile."""


def _work(module: str) -> Any:
    return importlib.import_module(f"intent.cli.{module}")


@app.command()
def plan(
    subject: SubjectOrPlan,
    bindings: Bindings = None,
    tile: TileOption = None,
    chunk: ChunkOption = None,
    backend: BackendOption = None,
    target: Annotated[str | None, typer.Option(help="Plan for another platform or a named device.")] = None,
    emitter: Annotated[str | None, typer.Option(help="On a GPU, prefer mosaic or triton.")] = None,
    stage: Annotated[str | None, typer.Option(help="Show the program after this pass, or as 'traced'.")] = None,
    grad: Annotated[bool, typer.Option("--grad", help="Show the backward plan.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Show a GPU's kernels, as Triton source.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the block map if this ends in .svg, else the plan.")
    ] = None,
    cast: CastOption = False,
    json: Json = False,
) -> None:
    """Show tiles, ranges, block counts and the block map."""
    draws = output is not None and output.suffix.lower() == ".svg"
    if source and (stage is not None or draws):
        raise IntentError("--source shows the kernels of the finished plan, as text: leave out --stage and any .svg")
    if source and output is not None and output.resolve() == Path(subject.rpartition(":")[0]).resolve():
        raise IntentError(f"cannot write '{output}': it is the kernel's own file")
    if output is not None and not source and output.suffix.lower() in (".py", ".png", ".pdf", ".jpg", ".html"):
        raise IntentError(f"cannot write '{output}': -o takes a .svg for the block map, or a text file such as a .plan")
    if stage is not None and draws:
        raise IntentError("only the finished plan has a block map: leave out --stage")
    options = {"tile": tile, "chunk": chunk, "backend": backend, "target": target, "emitter": emitter}
    with _work("bindings").request(subject, bindings, options, cast) as asked:
        _work("planning").plan(asked, stage, grad, source, output, draws, json)


@app.command()
def run(
    subject: SubjectOrPlan,
    bindings: Bindings = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Store the results: .npz, .safetensors or .npy.")
    ] = None,
    tile: TileOption = None,
    chunk: ChunkOption = None,
    backend: BackendOption = None,
    interpret: Interpret = False,
    cast: CastOption = False,
) -> None:
    """Run a kernel or a plan on arrays from files."""
    options = {"tile": tile, "chunk": chunk, "backend": backend, "interpret": interpret or None}
    with _work("bindings").request(subject, bindings, options, cast, complete=True) as asked:
        _work("running").run(asked, output)


@app.command()
def check(
    subject: Subject,
    bindings: Bindings = None,
    tile: TileOption = None,
    chunk: ChunkOption = None,
    backend: BackendOption = None,
    interpret: Interpret = False,
    cast: CastOption = False,
    json: Json = False,
) -> None:
    """Test the monoid laws, the back ends and the gradients."""
    options = {"tile": tile, "chunk": chunk, "backend": backend, "interpret": interpret or None}
    with _work("bindings").request(subject, bindings, options, cast, assume=_ASSUMED_LENGTH) as asked:
        if not _work("running").check(asked, json):
            raise typer.Exit(1)


@app.command()
def bench(
    subject: SubjectOrPlan,
    bindings: Bindings = None,
    tile: TileOption = None,
    chunk: ChunkOption = None,
    backend: BackendOption = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep repeating the call.")] = 1.0,
    cast: CastOption = False,
    json: Json = False,
) -> None:
    """Measure time, GFLOP/s and memory."""
    options = {"tile": tile, "chunk": chunk, "backend": backend}
    with _work("bindings").request(subject, bindings, options, cast) as asked:
        _work("timing").bench(asked, seconds, json)


@app.command()
def tune(
    subject: Subject,
    bindings: Bindings = None,
    backend: BackendOption = None,
    budget: Annotated[float, typer.Option(min=0, help="Seconds after which no new candidate starts.")] = 30.0,
    grad: Annotated[bool, typer.Option("--grad", help="Tune the backward pass, and not the call.")] = False,
    wrt: Annotated[
        list[str] | None, typer.Option(help="With --grad, an argument to differentiate. Default: every float array.")
    ] = None,
    cast: CastOption = False,
    json: Json = False,
) -> None:
    """Find the best schedule, and record it for later calls."""
    if wrt and not grad:
        raise IntentError("--wrt names what --grad differentiates: give --grad too")
    with _work("bindings").request(subject, bindings, {"backend": backend}, cast) as asked:
        _work("timing").tune(subject, asked, budget, json, grad, wrt or [])


@app.command()
def doctor(
    workloads: Annotated[list[str] | None, typer.Argument(help="Try only these, such as nn/causal.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write the findings to this file.")] = None,
) -> None:
    """Try each back end on this machine."""
    if not importlib.import_module("intent.doctor.examination").doctor(report, workloads or ()):
        raise typer.Exit(1)


def _users_line(error: Exception) -> Source | None:
    """The last line that ran in a file that the command loaded, if the compiler was not entered after it."""
    loading = sys.modules.get("intent.cli.loading")
    ours = tuple(str(Path(__file__).parents[2] / package) + os.sep for package in ("intent", "lowering"))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.startswith(ours):
            return None
        if loading is not None and frame.filename.startswith(tuple(loading.FOLDERS)):
            return Source(frame.filename, frame.lineno or 0)
    return None


def _message(error: Exception) -> str | None:
    """What to say of a failure that is the user's or the machine's. A fault in Intent keeps its traceback."""
    if isinstance(error, IntentError):
        return str(error)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return f"out of memory: {error}".removesuffix(": ")
    source = _users_line(error)
    return str(IntentError(f"{type(error).__name__}: {error}", source)) if source else None


def main(args: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a plan quotes the user's names, which a console may not encode
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            app(args, prog_name="intent")
        except Exception as error:
            message = _message(error)
            if message is None:
                raise
            print(f"error: {message}", file=sys.stderr)
            sys.exit(1)
