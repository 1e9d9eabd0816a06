"""Runtime control flow. The oracle is Python itself: each function also runs, unrewritten, on NumPy values."""

from itertools import pairwise

import numpy as np
import pytest

import intent
import intent.language as I

X = np.array([3, -1, 4, 1, -5, 9, 2, -6, 5, 3, 0, 8], np.int32)
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def elif_chain(x, n):
    if n < 2:
        y = x[0]
    elif n < 5:
        y = x[1] * 2
    else:
        y = 7
    return y


@program
def one_armed_if(x, n):
    y = 1
    if n % 2:
        y += x[n]
    return y


@program
def early_returns(x, n):
    if n == 0:
        return -1
    y = x[n]
    if y < 0:
        if n > 4:
            return 100
        y = -y
    return y + 1


@program
def guarded_access(x, n):
    return 1 if n + 6 < len(x) and x[n + 6] > 0 else 2 if n < 1 or x[n - 1] > 2 else 3


@program
def chained_comparison(x, n):
    return x[n - 3] if 3 <= n < 9 != x[n - 3] else (not n) + 20


@program
def number_as_truth(x, n):
    return (x[n] or 77) + (n and 5) + (1000 if n and x[n] > 2 else 0)


@program
def membership(x, n):
    return (n in (1, 4)) * 1 + (n not in range(3, 8)) * 2


@program
def runtime_range(x, n):
    total = 0
    for i in range(n):
        total += x[i]
    return total


@program
def strided_ranges(x, n):
    total = 0
    for i in range(n, 0, -3):
        total = total * 2 + x[i]
    for i in range(1, 11, n + 1):
        total += x[i]
    for i in reversed(range(1, n, 2)):
        total = total * 3 - x[i]
    return total


@program
def long_static_range(x, n):
    total = 0
    for i in range(12):
        if i == n:
            continue
        if x[i] > n + 2:
            break
        total += x[i] * i
    return total


@program
def short_static_range(x, n):
    total = 0
    for i in range(4):
        if x[i] >= n:
            break
        total += (1, 10, 100, 1000)[i]
    return total


@program
def runtime_range_with_break(x, n):
    total = 0
    for i in range(n, n + 1_000_000_000):
        if i >= len(x) or x[i] < 0:
            break
        total += x[i]
    return total


@program
def collatz(x, n):
    n, steps = n + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@program
def binary_search(x, n):
    low, high = 0, 40
    while low < high:
        middle = (low + high) // 2
        if middle * middle < n * 50:
            low = middle + 1
        else:
            high = middle
    return low


@program
def while_true(x, n):
    i = n
    while True:
        value = x[i % 12]
        if value < 0:
            found = value * i
            break
        i += 1
    return found + value


@program
def break_skips_the_test(x, n):
    i = n
    while x[i] != 100:
        i += 1
        if i == len(x):
            break
    return i


@program
def return_from_endless_loop(x, n):
    while True:
        n += 3
        if n % 5 == 0:
            return n


@program
def return_from_nested_loops(x, n):
    for i in range(n):
        for j in range(i):
            if x[i] + x[j] == 3:
                return (i * 100 + j) * 1
    return -1


@program
def loop_else(x, n):
    for i in range(n):
        if x[i] > 4:
            result = x[i]
            break
    else:
        result = -1
    while n > 6:
        n -= 4
        if n == 3:
            break
    else:
        result += 100
    return result


@program
def inner_break_stays_inside(x, n):
    total = 0
    for i in range(n):
        j = 0
        while j < 12:
            j += 1
            if j % 2:
                continue
            if j > i:
                break
            total += x[j - 1]
        total += 1000
    return total


@program
def swapped_tuple(x, n):
    pair, label = (0, 1), "kept"
    for _ in range(n):
        pair, label = (pair[1], pair[0] + pair[1]), "kept"
    return pair[0] + len(label)


@program
def assignment_in_test(x, n):
    total = 0
    while (value := x[n]) > 0 * n:
        total += value
        n = (n + 1) % 12
    return total + value


@program
def shared_variable(x, n):
    total = 0

    def add(value):
        nonlocal total
        if value > 0:
            total += value

    for i in range(n):
        add(x[i])
    return total


@program
def two_lambdas_on_a_line(x, n):
    first, second = lambda v: 1 if v > 0 else 2, lambda v: (lambda w: 30 if w > 2 else 40)(v) if v > 0 else 50
    return first(x[n]) + second(x[n])


@program
def builtins_on_values(x, n):
    return max(x[n], 0, n - 7) + min([x[n], 2]) + abs(x[n]) + sum(x[k] for k in range(3)) + divmod(n, 4)[1] + max(x)


@program
def rows_of_a_tensor(x, n):
    total = 0
    for value in x:
        total = total * 2 % 1000 + value * n
    for k, weight in enumerate([5, 7]):
        total += weight * x[k]
    return total


@program
def python_values_in_long_loops(x, n):
    terms, size, i = [], 1, 0
    for k in range(12):
        terms.append(x[k] * n)
    for k in range(20):
        size += k % 2
    while i < 40:
        n += (1, 2)[i % 2]
        i += 1
    for k in range(12):
        last = x[k] + n
    return sum(terms[:size]) + last


@program
def static_statements(x, n):
    try:
        scale = {}["missing"]
    except KeyError:
        scale = 2
    match scale:
        case 2:
            if n > 3:
                return x[n] * scale
    assert scale == 2
    return 0


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
@pytest.mark.slow
def test_agrees_with_python(function, run):
    def kernel(x: I.In[I.i32, ("N",)], ns: I.In[I.i32, ("M",)], out: I.Out[I.i32, ("M",)]):
        for k in I.parallel(I.domain(0, ns.shape[0])):
            out[k] = I.cast(function(x, ns[k]), I.i32)

    assert run(kernel, X, np.arange(12, dtype=np.int32)).tolist() == [function(X, n) for n in range(12)]


def test_ragged_rows(run):
    def kernel(x: I.In[I.f32, ("N", "D")], offsets: I.In[I.i32, (5,)], out: I.Out[I.f32, (4, "D")]):
        for b in I.parallel(I.domain(0, 4)):
            total, begin, end = 0.0, offsets[b], offsets[b + 1]
            for i in I.domain(begin, end):
                total += x[i]
            out[b] = total + I.ones((end - begin,)) @ x[begin:end]

    x, offsets = np.arange(21, dtype=np.float32).reshape(7, 3), np.array([0, 3, 3, 7, 5], np.int32)
    np.testing.assert_array_equal(run(kernel, x, offsets), [2 * x[a:b].sum(0) for a, b in pairwise(offsets)])


def test_stores_under_control_flow(run):
    def kernel(x: I.In[I.i32, ("N",)], limit: I.i32, kept: I.Out[I.i32, ("N",)], count: I.Out[I.i32, ()]):
        if limit < 0:
            return
        for i in I.domain(0, x.shape[0]):
            if x[i] <= limit:
                continue
            kept[count[()]] = x[i]
            count += 1

    kept, count = run(kernel, X, 2)
    assert count == 6 and kept.tolist() == [*X[X > 2], 0, 0, 0, 0, 0, 0]
    assert run(kernel, X, -1)[1] == 0


def test_records_and_domains_are_carried(run):
    def kernel(x: I.In[I.f32, ("N",)], flip: I.bool, out: I.Out[I.f32, (2,)]):
        state, part = I.record(top=-I.inf, total=I.zeros((), I.f32)), I.domain(0, 4)
        if flip:
            part = I.domain(0, x.shape[0])[4:]
        for i in part:
            state = I.record(total=state.total + x[i], top=I.maximum(state.top, x[i]))
        out[0], out[1] = state.top, state.total

    x = X.astype(np.float32)
    assert run(kernel, x, False).tolist() == [4, 7]
    assert run(kernel, x, True).tolist() == [9, 16]


def test_continue_in_a_parallel_loop(run):
    def kernel(x: I.In[I.i32, ("N",)], out: I.Out[I.i32, ("N",)]):
        for i in I.parallel(x.shape[0]):
            if i == 0 or x[i - 1] < 0:
                continue
            previous = x[i - 1]
            out[i] = previous

    np.testing.assert_array_equal(run(kernel, X), [0, *np.maximum(X[:-1], 0)])
    assert run(kernel, X[:1]).tolist() == [0]
    assert run(kernel, X[:0]).tolist() == []


def test_a_python_number_takes_the_carried_type(reference):
    def kernel(x: I.In[I.f16, ("N",)], out: I.Out[I.f16, ()]):
        total = 0
        for i in I.domain(0, x.shape[0]):
            total += x[i]
        out[()] = total

    assert reference(kernel, np.array([2048, 1, 1], np.float16)) == 2048


@pytest.mark.parametrize("steps", [I.domain(0, 5000), range(5000)], ids=["domain", "range"])
def test_long_loops_are_traced_once(steps, reference):
    traces = []

    def kernel(x: I.In[I.f32, ()], out: I.Out[I.f32, ()]):
        total = x[()]
        for _ in steps:
            traces.append(None)
            total += x
        out[()] = total

    assert reference(kernel, 1.0) == 5001
    assert len(traces) == 1


def test_a_long_static_while_is_not_unrolled(reference):
    def kernel(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, ()]):
        i, total = 0, 0.0
        while i < x.shape[0]:
            total += x[i]
            i += 1
        out[()] = total

    assert reference(kernel, np.ones(4100, np.float32)) == 4100


def test_a_helper_is_plain_python_outside_a_kernel():
    assert intent.fn(collatz)(None, 5) == 8
