"""The one intermediate representation, shared by logical programs and plans.

Pure nodes form an interned graph with no order and no position, so equal expressions are one object and dead ones
vanish. Only effects (stores, loads of written memory, prints, and control flow that holds them) are listed, in order,
by their region. `analysis.placement` gives every node a place when a back end or the printer needs one.

This folder says what an op must declare. The ops themselves are in `lowering.ops`.
"""
