"""What a random kernel should give: its source run eagerly on NumPy, and JAX's derivatives of that run."""

import builtins
import functools
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
from fuzz import eager, jaxprs

VALUES, FORWARD, REVERSE, SECOND = "values", "forward", "reverse", "second"
"""What is checked beside the values: nothing, tangents, gradients, or gradients and their tangents."""


class Undecided(Exception):
    """Rounding decides a comparison in this program, so it has no one right answer."""


def _import(name, *_):
    """Gives the source the eager language where it asks for Intent's."""
    return _monoids() if name == "fuzz.monoids" else SimpleNamespace(language=eager, kernel=lambda function: function)


def _executed(text):
    names = {"__builtins__": {**vars(builtins), "__import__": _import}}
    exec(text, names)
    return SimpleNamespace(**names)


@functools.cache
def _monoids():
    return _executed(Path(__file__).with_name("monoids.py").read_text())


@dataclass(frozen=True)
class Case:
    """A kernel's text, and how to call it. With `tied`, its floats take few values, zero among them."""

    text: str
    seed: int
    order: str
    tied: bool
    options: dict

    @functools.cached_property
    def function(self):
        return _executed(self.text).kernel

    @functools.cached_property
    def arrays(self):
        """Each depends only on the seed and on its parameter's place and type."""

        def array(place, spec):
            rng = np.random.default_rng([self.seed, place])
            if eager.is_float(spec.dtype):
                drawn = rng.normal(size=spec.shape)
                return np.asarray(np.round(drawn * 1.5) / 2 if self.tied else drawn, np.float32).astype(spec.dtype)
            small = rng.integers(-9, 40, spec.shape)
            return np.asarray(small % 3 > 0 if spec.dtype == bool else small).astype(spec.dtype)

        passed = [spec for spec in self.function.__annotations__.values() if spec.reads]
        return [array(place, spec) for place, spec in enumerate(passed)]

    @property
    def active(self):
        return [eager.is_float(x.dtype) for x in self.arrays]

    def run(self, twins=()):
        """The writable parameters, after the kernel."""
        specs, given, twins, parameters = self.function.__annotations__.values(), iter(self.arrays), iter(twins), []
        for spec in specs:
            contents = next(given) if spec.reads else np.zeros(spec.shape, spec.dtype)
            twin = next(twins, None) if spec.reads and eager.is_float(spec.dtype) else None
            parameters.append(eager.Array(contents, spec.dtype, twin))
        self.function(*parameters)
        return [array for array, spec in zip(parameters, specs) if spec.writes]

    def derivatives(self):
        def floats(*twins):
            return [x.array if x.twin is None else x.twin for x in self.run(twins) if eager.is_float(x.dtype)]

        def gradients(*twins):
            outputs, pull_back = jax.vjp(floats, *twins)
            return pull_back([direction(x).astype(np.float64) for x in outputs])

        def along(function):
            return lambda *twins: jax.jvp(function, twins, tuple(direction(x).astype(np.float64) for x in twins))

        inputs = [x.astype(np.float64) for x, own in zip(self.arrays, self.active) if own]
        wanted = {FORWARD: lambda *twins: along(floats)(*twins)[1], REVERSE: gradients, SECOND: along(gradients)}
        with jax.enable_x64():
            return jaxprs.evaluate(jax.make_jaxpr(wanted[self.order])(*inputs), inputs)

    @functools.cached_property
    def expected(self):
        """The outputs, and the derivatives that `order` names."""
        eager.doubts.clear()
        with np.errstate(all="ignore"):
            outputs = [x.array.astype(x.dtype) for x in self.run()]
            derivatives = [] if self.order == VALUES else self.derivatives()
        # Where the inputs are all different, equal sums are copies of one element, and it matters not which wins.
        if eager.doubts - (set() if self.tied else {"tied derivatives"}):
            raise Undecided
        return outputs, derivatives


def direction(x):
    """A cotangent or a tangent for an array. Every float type holds it exactly."""
    return (np.round(8 * np.cos(np.arange(np.prod(x.shape, dtype=int)))) / 8).reshape(x.shape).astype(np.float32)


def assert_close(what, found, expected, tolerance):
    """Integers must be equal. Floats may differ by `tolerance` of the largest, and by a rounding to their own type."""
    for place, (x, y) in enumerate(zip(found, expected, strict=True)):
        x, y = np.asarray(x), np.asarray(y)
        assert x.shape == y.shape, f"wrong {what}: number {place} has the shape {x.shape}, not {y.shape}"
        close = x == y
        if eager.is_float(y.dtype):
            relative, wide = 2**-6 if x.dtype in eager.NARROW else 0, y.astype(float)
            largest = np.abs(wide[np.isfinite(wide)]).max(initial=1)
            close = np.isclose(x.astype(float), wide, relative, tolerance * largest, equal_nan=True)
        if not close.all():
            where = tuple(map(int, np.argwhere(~close)[0]))
            raise AssertionError(f"wrong {what}: number {place} has {x[where]} at {where}, not {y[where]}")


def assert_agrees(case, outputs, derivatives):
    assert_close("output", outputs, case.expected[0], 1e-4)
    assert_close(f"{case.order} derivative", derivatives, case.expected[1], 1e-3)
