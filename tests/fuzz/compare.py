"""Runs random kernels on the back ends, against the reference, and shrinks those that disagree.

PYTHONPATH=.:tests python -m fuzz.compare FIRST_SEED COUNT [BACKEND ...]
"""

import functools
import linecache
import os
import sys
import traceback
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from fuzz.programs import Program

import intent.language as I
from lowering.errors import Unsupported

BACKENDS = ("reference", "xla", "native", "gpu", "tpu")
HEADER = """import intent
import intent.language as I
from fuzz.monoids import average, compose, log_add, merge, running, weigh

F = I.f32


"""


@functools.lru_cache(maxsize=4)
def define(text):
    name = f"<fuzz {zlib.crc32(text.encode())}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    names = {}
    exec(compile(text, name, "exec"), names)
    return names["kernel"]


def arguments(kernel, seed):
    """Each array depends only on the seed, its place and its type."""

    def array(place, spec):
        rng, dtype = np.random.default_rng([seed, place]), spec.dtype
        if dtype.is_float:
            return rng.normal(size=spec.shape).astype(np.float32).astype(dtype.numpy)
        small = rng.integers(-9, 40, spec.shape)
        return np.asarray(small % 3 > 0 if dtype is I.bool else small).astype(dtype.numpy)

    return [array(place, parameter.spec) for place, parameter in enumerate(kernel._signature.passed)]


def outcome(kernel, arrays, differentiable):
    """The outputs; then, for a differentiable kernel, the gradients of their weighted sum, and their tangents."""
    floats = [k for k, x in enumerate(arrays) if x.dtype.kind == "f"]

    def run(arrays):
        def forward(*given):
            return jax.tree.leaves(kernel(*(dict(zip(floats, given)).get(k, x) for k, x in enumerate(arrays))))

        if not differentiable:
            return forward(*(arrays[k] for k in floats)), (), ()
        given = [arrays[k] for k in floats]
        outputs, pull_back = jax.vjp(forward, *given)
        gradients = pull_back([jnp.asarray(weights(x), x.dtype) for x in outputs])
        return outputs, gradients, jax.jvp(forward, given, [jnp.asarray(weights(x), x.dtype) for x in given])[1]

    return jax.tree.map(np.asarray, jax.jit(run)(arrays))


def weights(x):
    return np.cos(np.arange(x.size)).reshape(x.shape)


def assert_close(what, found, expected, tolerance):
    for place, (x, y) in enumerate(zip(found, expected, strict=True)):
        scale = tolerance * max(1, np.abs(y.astype(float)).max(initial=0)) if y.dtype.kind == "f" else 0
        if not np.allclose(x, y, 0, scale):
            where = tuple(map(int, np.argwhere(~np.isclose(x, y, 0, scale))[0]))
            raise AssertionError(f"wrong {what}: number {place} has {x[where]} at {where}, not {y[where]}")


def check_against_differences(text, seed, gradients):
    """A central difference in f64, along one direction for all the inputs."""
    with jax.enable_x64():
        kernel = define(text.replace("F = I.f32", "F = I.f64")).options(backend="reference")
        arrays = arguments(kernel, seed)
        rng = np.random.default_rng(seed)
        steps = {k: rng.normal(size=x.shape) for k, x in enumerate(arrays) if x.dtype.kind == "f"}

        def total(length):
            moved = [x + length * steps[k] if k in steps else x for k, x in enumerate(arrays)]
            return sum((np.asarray(x) * weights(x)).sum() for x in jax.tree.leaves(kernel(*moved)))

        slope = (total(1e-8) - total(-1e-8)) / 2e-8
    terms = [gradient * step for gradient, step in zip(gradients, steps.values(), strict=True)]
    found, scale = sum(term.sum() for term in terms), sum(np.square(term).sum() for term in terms) ** 0.5
    assert abs(found - slope) <= 1e-3 * max(scale, 0.1), f"wrong slope: {found}, but differences give {slope}"


@functools.lru_cache(maxsize=4)
def expectation(text, seed, differentiable):
    kernel = define(text)
    return outcome(kernel.options(backend="reference"), arguments(kernel, seed), differentiable)


def check(text, seed, backend, options, differentiable):
    """Raises on a disagreement. Says whether the back end could run the kernel."""
    kernel, expected = define(text), expectation(text, seed, differentiable)
    if backend == "reference" and differentiable:
        check_against_differences(text, seed, expected[1])
        sides = [np.concatenate([[0], *((x * weights(x)).ravel() for x in part)]) for part in expected[1:]]
        assert abs(sides[0].sum() - sides[1].sum()) <= 1e-4 * max(1, np.abs(sides[0]).sum()), "wrong transpose: jvp"
    kernel = kernel.options(backend=backend, interpret=backend in ("gpu", "tpu"), precision="highest", **options)
    try:
        found = outcome(kernel, arguments(kernel, seed), differentiable)
    except Unsupported:
        if backend in ("reference", "xla"):
            raise
        return False
    assert_close("output", found[0], expected[0], 1e-4)
    assert_close("gradient", found[1], expected[1], 1e-3)
    assert_close("tangent", found[2], expected[2], 1e-3)
    return True


def fault(program, backend):
    """None, or the kind of fault and its whole message."""
    try:
        check(HEADER + str(program), program.seed, backend, program.options, program.differentiable)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "lowering" in frame.filename]
        frames = [frame for frame in frames if "/ir/" not in frame.filename] or frames
        place = f" in {frames[-1].name} ({frames[-1].filename.rpartition('lowering')[2]})" if frames else ""
        kind = str(error).partition(":")[0] if str(error).startswith("wrong") else type(error).__name__ + place
        return kind, f"{kind} | {str(error)[:300]}"
    return None


def reproducer(program, backend):
    """A file that shows the same kind of fault, with every subtree pruned that does not matter."""
    kind, message = fault(program, backend)
    tried = set()
    while path := next((path for path in sorted(program.paths, key=len) if path not in tried), None):
        tried.add(path)
        smaller = Program(program.seed, program.pruned | {path})
        if (found := fault(smaller, backend)) and found[0] == kind:
            program, message = smaller, found[1]
    return (
        f"# {backend}: {' '.join(message.split())}\n# Run with PYTHONPATH=.:tests\n{HEADER}{program}\n\n"
        'if __name__ == "__main__":\n    from fuzz.compare import check\n\n'
        f"    check(open(__file__).read(), {program.seed}, {backend!r}, {program.options}, {program.differentiable})\n"
    )


def main(first, count, *backends):
    os.environ["INTENT_TRACEBACK"] = "full"  # faults are told apart by the pass that raised
    seen = set()
    for seed in range(int(first), int(first) + int(count)):
        program = Program(seed)
        for backend in backends or BACKENDS:
            if found := fault(program, backend):
                print(f"# seed {seed}, {backend}: {found[0]}", flush=True)
                if (backend, found[0]) not in seen:
                    seen.add((backend, found[0]))
                    print(reproducer(program, backend), flush=True)
    return bool(seen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
