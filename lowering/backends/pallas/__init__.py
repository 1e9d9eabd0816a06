"""Plans as Pallas kernels, one for each stage. `gpu` and `tpu` are the back ends; `docs/accelerators.md` is the map."""
