"""Passes for machines that hold blocks in registers or have a matrix unit, which several back ends run."""
