import inspect

import jax
import numpy as np
import pytest

import intent
import intent.language as I


def runner(backend):
    def run(function, *args, options=(), **kwargs):
        kernel = function if isinstance(function, intent.Kernel) else intent.kernel(function)
        return jax.tree.map(np.asarray, kernel.options(backend=backend, **dict(options))(*args, **kwargs))

    return run


@pytest.fixture
def reference():
    """Calls a function as a kernel, and gives NumPy arrays."""
    return runner("reference")


@pytest.fixture(params=["reference", "xla", "native"])
def run(request):
    return runner(request.param)


@pytest.fixture
def refused(reference):
    """Checks that a kernel is refused with these words, at the line that ends in `# here`."""

    def check(function, *args, match):
        with pytest.raises(intent.IntentError, match=match) as caught:
            reference(function, *args)
        assert caught.value.source.file == inspect.getsourcefile(function)
        assert caught.value.source.text.endswith("# here"), str(caught.value)

    return check


def check_formula(run, formula, arrays, expected, options=()):
    """The formula must give exactly the expected shape and dtype, and the values within rounding."""
    expected = np.asarray(expected)
    padded = [*map(np.asarray, arrays), *[np.zeros((), np.float32)] * (3 - len(arrays))]
    A, B, C = (I.In[x.dtype, x.shape] for x in padded)

    def kernel(a: A, b: B, c: C, out: I.Out[expected.dtype, expected.shape]):
        result = intent.fn(formula)(*(a, b, c)[: len(arrays)])
        assert (result.shape, result.dtype.numpy) == (expected.shape, expected.dtype)
        out[...] = I.cast(result, out.dtype)

    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in (*padded, expected))):
        found = run(kernel, *padded, options=options)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
    else:
        tolerance = {2: 8e-3, 4: 1e-5, 8: 1e-12}[expected.dtype.itemsize]
        np.testing.assert_allclose(found.astype(float), expected.astype(float), tolerance, tolerance)


@pytest.fixture
def defines(reference):
    """`defines(formula, arrays, expected)` checks an expression of the language on the reference."""
    return lambda *args, **options: check_formula(reference, *args, options)


@pytest.fixture
def computes(run):
    """Like `defines`, on each back end."""
    return lambda *args, **options: check_formula(run, *args, options)
