"""`intent.fuse`: finds the parts of a JAX function that make pairs and reduce them again, and makes kernels of them."""
