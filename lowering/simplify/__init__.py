"""Local rewrites that the builder applies to every new node, and the integer algebra that they rest on."""
