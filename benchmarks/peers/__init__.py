"""The libraries and compilers that Intent races.

Each `in_...` function gives `Peers`, which `|` joins. A peer gets its own copy of the arrays, and prepares itself
outside its time. Like Intent, it allocates its results in every call.
"""

from benchmarks.peers.problem import Peers, Problem, in_jax, prepared
from benchmarks.peers.pytorch import compile_afresh, compiled, eager, in_inductor, in_torch, tensors, with_gradients

__all__ = [
    "Peers", "Problem", "compile_afresh", "compiled", "eager", "in_inductor", "in_jax", "in_torch", "prepared",
    "tensors", "with_gradients",
]  # fmt: skip
