"""From a call to a JAX computation: the argument contract, the primitives and their transforms."""
