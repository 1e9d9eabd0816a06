"""Stages as Mosaic GPU kernels, for the H100 and its kin: one warpgroup copies blocks, and the others multiply them."""
