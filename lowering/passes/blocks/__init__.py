"""From tiles to a plan: loops over the blocks that a mask leaves, on values of fixed shapes."""
