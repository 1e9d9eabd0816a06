"""`intent doctor`: trying the examples and the layers on this machine's devices."""
