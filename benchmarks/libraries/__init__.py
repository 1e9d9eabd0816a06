"""`intent.fuse` on programs that call other people's libraries: `python -m benchmarks.libraries --help`."""

import os

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads it as it loads
