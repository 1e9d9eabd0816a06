"""The portable back end: a plan as XLA operations. It runs every plan on every device."""
