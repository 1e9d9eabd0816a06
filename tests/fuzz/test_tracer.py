"""Random control flow against Python itself: the back ends share the tracer, so they cannot expose its faults."""

import os
import random

import numpy as np
import pytest
from fuzz.kernels import define

COUNT = int(os.environ.get("INTENT_FUZZ_COUNT", "40"))
KERNEL = """
import intent
import intent.language as I

@intent.kernel
def kernel(x: I.In[I.i32, (8,)], out: I.Out[I.i32, (8,)]):
    for k in I.parallel(8):
        out[k] = I.cast(function(x, x[k]), I.i32)
"""


def function_text(seed):
    rng = random.Random(seed)

    def number(names):
        a, b = rng.choices([*names, *names, "1", "3"], k=2)
        return rng.choice([a, f"({a} * 3 + {b}) % 11", f"x[{a} % 8]", f"({a} if {b} > 4 else 2)", f"({a} or {b})"])

    def test(names):
        a, b = number(names), number(names)
        return rng.choice([f"{a} > {b}", f"{a} % 2", f"2 < {a} <= {b}", f"{a} < 6 and not {b} > 3", "True", "False"])

    def block(names, depth, in_loop):
        lines = []
        for _ in range(rng.randint(1, 3)):
            kind = rng.choice(["set", "set", "if", "if", "for", "while"] if depth else ["set"])
            counter = f"i{depth}"
            if kind == "set":
                lines.append(f"{rng.choice('abc')} = I32({number(names)})")
                continue
            if kind == "if":
                lines += [f"if {test(names)}:", *block(names, depth - 1, in_loop)]
            elif kind == "for":
                length = rng.choice(["0", "2", "9", f"{number(names)} % 4"])
                lines += [f"for {counter} in range({length}):", *block([*names, f"I32({counter})"], depth - 1, True)]
            else:
                limit = rng.choice(["True", f"{counter} < 3", f"{counter} < 40 and {test(names)}"])
                lines += [f"{counter} = 0", f"while {limit}:", f"    {counter} += 1"]
                lines += [f"    if {counter} > {number(names)}:", f"        {rng.choice(['break', 'return a'])}"]
                lines += block([*names, counter], depth - 1, True)
            if rng.random() < 0.3:
                lines += ["else:", *block(names, depth - 1, in_loop)]
        if depth < 3 and rng.random() < 0.35:
            lines.append(rng.choice([f"return I32({number(names)})", *["break", "continue"] * 2 * in_loop]))
        return ["    " + line for line in lines]

    body = "\n".join(block(["a", "b", "c"], 3, False))
    return (
        "def I32(value):\n    return value if isinstance(value, int) else value.astype(I.i32)\n\n"
        f"def function(x, a):\n    b, c = 1, 2\n{body}\n    return (a * 100 + b) * 100 + c\n"
    )


@pytest.mark.parametrize("seed", range(COUNT))
@pytest.mark.slow
def test_control_flow_agrees_with_python(seed):
    text, x, names = function_text(seed), [3, 0, 9, 4, 1, 6, 10, 5], {}
    exec(text, names)
    found = define(text + KERNEL).options(backend="reference")(np.array(x, np.int32))
    assert found.tolist() == [names["function"](x, a) for a in x], text
