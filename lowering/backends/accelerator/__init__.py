"""What the GPU and TPU back ends share: launches, the places of accesses, and products on a matrix unit."""
