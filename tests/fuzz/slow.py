"""The slow tier: a random kernel on a back end, called as a user would call it."""

import contextlib
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from fuzz import dynamic
from fuzz.kernels import define
from fuzz.oracle import FORWARD, REVERSE, VALUES, assert_agrees, direction

from lowering.backends.xla import widths

LOWERED_FOR = {"gpu": "cuda", "tpu": "tpu"}
QUICKLY = {"xla_backend_optimization_level": 0}
if jax.__version__.startswith("0.10."):
    QUICKLY["xla_cpu_use_fusion_emitters"] = False


def outcome(case, kernel, **compiler_options):
    """A function of the arrays, which gives the outputs and the derivatives that the case names."""

    def function(arrays):
        def forward(*floats):
            given = iter(floats)
            return jax.tree.leaves(kernel(*(next(given) if own else x for x, own in zip(arrays, case.active))))

        def backward(*floats):
            outputs, pull_back = jax.vjp(forward, *floats)
            return pull_back(list(along(outputs))), outputs

        def along(values):
            return tuple(jnp.asarray(direction(x), x.dtype) for x in values)

        floats = tuple(x for x, own in zip(arrays, case.active) if own)
        if case.order == VALUES:
            return forward(*floats), []
        if case.order == FORWARD:
            return jax.jvp(forward, floats, along(floats))
        if case.order == REVERSE:
            return backward(*floats)[::-1]
        if case.seed % 2:
            gradients, second, outputs = jax.jvp(backward, floats, along(floats), has_aux=True)
        else:  # second derivatives are symmetric
            gradients, pull_back, outputs = jax.vjp(backward, *floats, has_aux=True)
            second = pull_back(along(floats))
        return outputs, [*gradients, *second]

    return jax.jit(function, compiler_options=compiler_options)


def room_for(elements):
    """Batches on XLA that hold so few elements, so that small programs need several."""
    return mock.patch.multiple(widths, ELEMENTS_ON_XLA=elements, largest_array=lambda _: 0)


def _xla_machine(seed):
    """Half of the programs are planned for an accelerator, and half of those with little memory."""
    rng = random.Random(seed)
    target = rng.choice([None, None, "a100", "v5e"])
    return target, room_for(1 << rng.randint(3, 11)) if target and rng.random() < 0.5 else contextlib.nullcontext()


def check(case, backend, is_dynamic=False):
    """A GPU or TPU kernel is compiled as far as it can be here, and is interpreted unless its device is present."""
    case.expected  # noqa: B018 (an undecided program needs no compiling)
    kernel = dynamic.kernel_of(case) if is_dynamic else define(case.text)
    kernel = kernel.options(backend=backend, precision="highest", **case.options)
    target, memory = _xla_machine(case.seed) if backend == "xla" else (None, contextlib.nullcontext())
    kernel = kernel.options(target=target) if target else kernel
    with memory, jax.enable_x64(any(f"I.{name}" in case.text for name in ("f64", "i64", "u64"))):
        if backend in LOWERED_FOR and backend != jax.default_backend():
            outcome(case, kernel).trace(case.arrays).lower(lowering_platforms=(LOWERED_FOR[backend],))
            kernel = kernel.options(interpret=True)
        # XLA's optimiser is part of its own back end. To the others it adds only time.
        effort = {} if backend == "xla" else QUICKLY
        assert_agrees(case, *jax.tree.map(np.asarray, outcome(case, kernel, **effort)(case.arrays)))
