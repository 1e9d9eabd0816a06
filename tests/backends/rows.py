"""What the tests of native loops share."""

import numpy as np

import intent.language as I

F = I.f32
Rows, Result = I.In[F, ("B", "N")], I.Out[F, ("B", "N")]


def whole_numbers(*shape, most=9, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(dtype)


def choices(plan):
    return {(site.partition(":")[0], way) for site, way in plan.schedule.items()}
