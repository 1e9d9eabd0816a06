import pytest

from lowering.ir import build, flow
from lowering.ir.table import OPS, Kind, define
from lowering.ir.types import F32, Type


def test_an_op_without_its_rules_cannot_be_defined():
    with pytest.raises(TypeError, match="the op median lacks the rules: flow, padding"):
        define("median", Kind.REDUCE, lambda args, attrs: args[0].type, (1, 1), array=lambda xp, x: xp.median(x))
    assert "median" not in OPS


@pytest.mark.parametrize(
    ("make", "flows"),
    [
        (lambda x: build.reduce(x, "add", [1]), [[0], [2]]),
        (lambda x: build.emit("cumulate", x, combine="add", axis=1, reverse=False), [[0], None, [2]]),
        (lambda x: build.emit("reshape", x, shape=(6, 4)), [None, [2]]),
        (lambda x: x + build.param(Type(F32, (2, 1, 4))), [[0, 0], [1, None], [2, 2]]),
    ],
)
def test_how_each_axis_of_a_result_flows(make, flows):
    node = make(build.param(Type(F32, (2, 3, 4))))
    assert [flow.operand_axes(node, axis) for axis in range(node.rank)] == flows
