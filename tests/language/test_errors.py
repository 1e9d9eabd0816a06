"""Programs that are refused: at which line, and with what advice."""

import math
import traceback

import jax.numpy as jnp
import numpy as np
import pytest

import intent
import intent.language as I

Vector, Result = I.In[I.f32, ("N",)], I.Out[I.f32, ("N",)]
X = np.arange(4, dtype=np.float32)
CASES = []


def case(words):
    def register(function):
        CASES.append(pytest.param(function, words, id=function.__name__))
        return function

    return register


@case(r"'total' enters the loop .* as f16 but becomes f32")
def carried_dtype(x: Vector, out: Result):
    total = I.zeros((), I.f16)
    for i in I.domain(0, 4):
        total = total + x[i]  # here


@case(r"'state.total' enters the loop .* as f32\[2\] but becomes f32")
def carried_shape(x: Vector, out: Result):
    state = I.record(total=x[:2])
    while x[0] > 0:
        state = I.record(total=state.total.sum())  # here


@case(r"'y' is f32 on one side .* and i32 on the other")
def branch_types(x: Vector, out: Result):
    y = I.cast(1, I.i32)
    if x[0] > 0:
        y = x[1]
    out[0] = y  # here


@case("'y' is set on only one side")
def one_sided(x: Vector, out: Result):
    if x[0] > 0:
        y = x[1]
    out[0] = y  # here


@case("'y' is set only inside the loop")
def after_a_loop_that_may_not_run(x: Vector, out: Result):
    for i in range(I.cast(x[0], I.i32)):
        y = x[i]
    out[0] = y  # here


@case("the result is f32 on one side .* and None")
def missing_return(x: Vector, out: Result):
    def positive(value):
        if value > 0:  # here
            return value

    out[0] = positive(x[0])


@case("'total' cannot be carried from one iteration to the next of the parallel loop")
def across_parallel(x: Vector, out: Result):
    total = 0.0
    for i in I.parallel(4):
        total += x[i]  # here
        out[i] = total


@case("'count' cannot be carried from one iteration to the next")
def python_counter_across_parallel(x: Vector, out: Result):
    count = 0
    for i in I.parallel(4):
        out[i] = count  # here
        count = count + 2


@case("'last' cannot be carried out of the parallel loop")
def out_of_parallel(x: Vector, out: Result):
    for i in I.parallel(4):
        last = x[i]
    out[0] = last  # here


@case("cannot break")
def break_from_parallel(x: Vector, out: Result):
    for i in I.parallel(4):
        if x[i] > 0:
            break  # here


@case("cannot return")
def return_from_parallel(x: Vector, out: Result):
    for i in I.parallel(4):
        for _ in I.domain(0, i):
            return  # here


@case("the list 'found' is changed inside this runtime loop")
def mutated_list(x: Vector, out: Result):
    found = []
    for i in I.domain(0, 4):  # here
        found.append(x[i])


@case("the attribute 'count' cannot be set in a loop")
def mutated_object(x: Vector, out: Result):
    for _ in I.domain(0, 4):
        mutated_object.count = 1  # here


@case("the global 'LAST' cannot be set in a branch")
def mutated_global(x: Vector, out: Result):
    global LAST
    if x[0] > 0:
        LAST = 1  # here


@case("`except` cannot catch")
def runtime_exception(x: Vector, out: Result):
    try:  # here
        out[0] = x[I.cast(x[0], I.i32)]
    except IndexError:
        out[0] = 0.0


@case("never ends")
def endless(x: Vector, out: Result):
    y = x[0]
    while x.ndim:  # here
        y = y + 1


@case("no single truth value: use I.select")
def vector_condition(x: Vector, out: Result):
    if x > 0:  # here
        out[0] = 1.0


@case("cannot raise on a runtime condition")
def runtime_raise(x: Vector, out: Result):
    if x[0] < 0:
        raise ValueError("negative")  # here


@case("`assert` takes only compile-time conditions")
def runtime_assert(x: Vector, out: Result):
    assert x[0] > 0  # here


@case("use I.cast and the functions of intent.language")
def python_math(x: Vector, out: Result):
    out[0] = math.exp(x[0])  # here


@case("use the functions of intent.language")
def numpy_function(x: Vector, out: Result):
    out[...] = np.exp(x)  # here


@case("use the functions of intent.language")
def jax_function(x: Vector, out: Result):
    out[...] = jnp.exp(x)  # here


@case("use an I.Constexpr")
def runtime_list_index(x: Vector, out: Result):
    for i in I.domain(0, 2):
        out[i] = [1.0, 2.0][i]  # here


@case("did you mean I.reduce.sum")
def unknown_function(x: Vector, out: Result):
    out[0] = I.sum(x)  # here


@case("no attribute 'exp': use I.exp")
def unknown_method(x: Vector, out: Result):
    out[...] = x.exp()  # here


@case("unexpected keyword argument 'dim'")
def wrong_keyword(x: Vector, out: Result):
    out[0] = I.reduce.sum(x, dim=0)  # here


@case("'x' is declared I.In")
def write_to_input(x: Vector, out: Result):
    x[0] = 1.0  # here


@case(r"write out\[...\] = value")
def rebound_output(x: Vector, out: Result):
    out = x * 2  # noqa: F841 # here


@case("values are immutable")
def write_to_value(x: Vector, out: Result):
    y = x * 2
    y[0] = 1.0  # here


@case("'out' holds f32, but the value is f16")
def store_dtype(x: Vector, out: Result):
    out[...] = I.cast(x, I.f16)  # here


@case(r"shape \[3\] does not fit the indexed shape \[4\]")
def store_shape(x: Vector, out: Result):
    out[...] = x[:3]  # here


@case("do not broadcast")
def broadcasting(x: Vector, out: Result):
    out[...] = x + x[:3]  # here


@case("index 4 is out of bounds for axis 0 of 'x'")
def static_bounds(x: Vector, out: Result):
    out[...] = x[I.domain(1, 5)]  # here


@case("out of bounds")
def bounds_in_every_iteration(x: Vector, out: Result):
    for i in I.parallel(4):
        out[i] = x[i + 4]  # here


@case("cannot capture an array")
def captured_array(x: Vector, out: Result):
    out[...] = x * X  # here


@case("a kernel returns nothing")
def returns_a_value(x: Vector, out: Result):
    return x[0]  # here


@case(r"combine returns field 'total' as f16, but identity declares f32")
def summary_type(x: Vector, out: Result):
    def combine(a, b):
        return I.record(total=I.cast(a.total + b.total, I.f16))  # here

    I.region_fold(x, 0, lambda chunk: I.record(total=chunk.sum()), combine, I.record(total=I.zeros((), I.f32)))


@case("a chunk's length")
def chunk_length(x: Vector, out: Result):
    def summarize(chunk):
        return chunk.sum() / len(chunk)  # here

    I.region_fold(x, 0, summarize, lambda a, b: a + b, 0.0)


@case("summarize cannot store to 'out'")
def impure_summary(x: Vector, out: Result):
    def summarize(chunk):
        out[0] = 1.0  # here

    I.region_fold(x, 0, summarize, lambda a, b: a + b, 0.0)


@case("no field 'totl'; did you mean 'total'")
def misspelt_field(x: Vector, out: Result):
    out[0] = I.record(total=x[0]).totl  # here


@case("chain of more than 4000 operations")
def too_long(x: Vector, out: Result):
    y = x[0]
    for step in [1.0] * 10**6:
        y = y + step  # here


@case("helpers call each other more than")
def endless_recursion(x: Vector, out: Result):
    def again(y):
        return again(y)  # here

    again(x)


@case("nest more than 64 deep")
def runtime_recursion(x: Vector, out: Result):
    def halve(y):
        return halve(y / 2) if y > 1 else y  # here

    halve(x[0])


@pytest.mark.parametrize(("function", "words"), CASES)
def test_refused(function, words, refused):
    refused(function, X, match=words)


def test_too_many_operations(refused, monkeypatch):
    def kernel(x: Vector, out: Result):
        return [x[0] for _ in range(10**9)]  # here

    monkeypatch.setattr("intent.tracing.tensor.MAX_OPERATIONS", 500)
    refused(kernel, X, match="more than 500 operations")


def test_a_static_raise_passes_through(reference):
    def kernel(x: Vector, out: Result):
        for i in I.parallel(4):
            if x[i] > 0:
                out[i] = 1.0
                if x.ndim == 1:
                    raise ValueError("rank")

    with pytest.raises(ValueError, match="rank"):
        reference(kernel, X)


@pytest.mark.parametrize("mistake", [lambda y: y[None][5], lambda y: {}[0]], ids=["ours", "python's"])
def test_tracebacks_hold_only_the_users_frames(mistake):
    @intent.fn
    def helper(y):
        return mistake(y)

    @intent.kernel
    def kernel(x: Vector, out: Result):
        for i in I.parallel(4):
            if x[i] > 0:
                out[i] = helper(x[i])

    with pytest.raises((intent.IntentError, KeyError)) as caught:
        kernel(X)
    frames = traceback.extract_tb(caught.value.__traceback__)[1:]
    assert [frame.name for frame in frames] == ["kernel", "helper", "<lambda>"]
    assert frames[0].line == "out[i] = helper(x[i])"


def test_the_language_needs_a_kernel():
    with pytest.raises(intent.IntentError, match="only inside a kernel"):
        I.zeros((2,), I.f32)
