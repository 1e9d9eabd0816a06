"""The TPU back end, whose kernels are written in Pallas."""
