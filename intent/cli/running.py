"""`intent run` and `intent check`."""

from __future__ import annotations

import json
from pathlib import Path

import jax
import numpy as np

from intent.checking import check as checking
from intent.cli.bindings import Request
from intent.files import check_destination, write_arrays
from lowering.errors import IntentError
from lowering.ir.types import FROM_NUMPY


def run(asked: Request, output: Path | None) -> None:
    names = [name for name, spec in asked.subject._signature.arrays.items() if spec.writes]
    if output is not None:
        check_destination(output, names)
    try:
        results = asked.subject(**asked.arguments)
        arrays = dict(zip(names, map(np.asarray, results if isinstance(results, tuple) else [results])))
    except jax.errors.JaxRuntimeError as error:
        raise IntentError(str(error).strip()) from None
    for name, array in (arrays if output is None else write_arrays(output, arrays)).items():
        heading = f"{name}: {FROM_NUMPY[array.dtype]}{list(array.shape)}"
        widened = f", widened from {FROM_NUMPY[arrays[name].dtype]}" if array.dtype != arrays[name].dtype else ""
        print(f"{heading}\n{array}" if output is None else f"{heading} -> {output}{widened}")


def check(asked: Request, as_json: bool) -> bool:
    report = checking.check(asked.kernel, **asked.arguments)
    if as_json:
        failures = [{**vars(failure), "source": failure.source and str(failure.source)} for failure in report.failures]
        print(json.dumps({**vars(report), "ok": report.ok, "failures": failures, "assumed": asked.assumed}, indent=2))
        return report.ok
    if asked.assumed:
        print(f"assuming {' '.join(f'{symbol}={size}' for symbol, size in asked.assumed.items())}")
    print(report)
    return report.ok
