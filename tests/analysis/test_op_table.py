import pytest

from lowering import build, ops
from lowering.ir.shapes import operand_axes
from lowering.ir.types import F32, Type


def test_an_op_without_its_rules_cannot_be_defined():
    with pytest.raises(TypeError, match=r"the op median lacks the rules: batched, flow, padding, tangent, transposed$"):

        class Median(ops.Op):
            name, arity = "median", (1, 1)

            def type_of(self, args):
                return Type(args[0].dtype)

            def evaluate(self, xp, x):
                return xp.median(x)

    with pytest.raises(TypeError, match="the op cbrt lacks the rules: derivative"):
        ops.Function("cbrt", 1, ("float",), lambda xp, x: xp.cbrt(x))
    with pytest.raises(TypeError, match="the op cbrt has unknown rules: rising"):
        ops.Function("cbrt", 1, ("float",), lambda xp, x: xp.cbrt(x), derivative=lambda y, x: (1,), rising=True)
    assert "cbrt" not in ops.FUNCTIONS


@pytest.mark.parametrize(
    ("make", "flows"),
    [
        (lambda x: build.reduce(x, ops.ADD, [1]), [[0], [2]]),
        (lambda x: build.cumulate(x, ops.ADD, 1), [[0], None, [2]]),
        (lambda x: build.reshape(x, (6, 4)), [None, [2]]),
        (lambda x: x + build.param(Type(F32, (2, 1, 4))), [[0, 0], [1, None], [2, 2]]),
    ],
)
def test_how_each_axis_of_a_result_flows(make, flows):
    node = make(build.param(Type(F32, (2, 3, 4))))
    assert [operand_axes(node, axis) for axis in range(node.rank)] == flows
