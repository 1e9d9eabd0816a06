from __future__ import annotations
import jax.numpy as jnp
from lowering.backends import reference
from lowering.limits import deep_recursion
class Call:
    def __init__(self, program, options):
        self.program, self.options = program, options
    def __call__(self, *arrays):
        with deep_recursion():
            return [jnp.asarray(x) for x in reference.run(self.program, arrays, reference.every(self.options.chunk or 128))]
