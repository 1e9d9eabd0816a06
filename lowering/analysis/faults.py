"""Which wrong values would be noticed: how far a NaN or an infinity is certain to travel."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from lowering.ir.nodes import Node, Region, postorder
from lowering.ir.op import Fault
from lowering.ops import control


class FaultFlow:
    """How values reach each other in the body of a stage that only stores, through its loops and branches too."""

    def __init__(self, body: Region) -> None:
        self.stores = body.effects
        self.controls = [node for node in body.reached if node.regions]
        self.carriers = control.carriers(self.controls)

    def sources(self, node: Node) -> list[tuple[Node, Fault]]:
        """What a value is made of, each with the worst fault that it passes on."""
        if field := control.field_of(node, self.carriers):
            return [(value, Fault.NOT_FINITE) for value in control.sources(*field)]
        return [
            (arg, node.op.passes_on(position) if node.dtype.is_float and arg.dtype.is_float else Fault.NONE)
            for position, arg in enumerate(node.args)
        ]

    def tolerances(self, watched: Collection[Node] = ()) -> dict[Node, Fault]:
        """For each value, the worst fault that is sure to show in a stored float, or in one of the `watched` values."""
        pending = [(value, Fault.NOT_FINITE) for value in watched]
        for store in self.stores:
            value, *place = store.args
            pending.append((value, Fault.NOT_FINITE if value.dtype.is_float else Fault.NONE))
            pending += [(part, Fault.NONE) for part in place]
        pending += [(bound, Fault.NONE) for owner in self.controls for bound in control.steering(owner)]
        found: dict[Node, Fault] = {}
        while pending:
            node, most = pending.pop()
            most = Fault.NOT_FINITE if node in watched else most
            if node not in found or most < found[node]:
                found[node] = most
                pending += [(source, min(most, passed)) for source, passed in self.sources(node)]
        return found

    def fault_in(self, value: Node, causes: Mapping[Node, Fault], watched: Collection[Node] = ()) -> Fault:
        """The worst that the `causes` can make of a value, unless it has shown in a `watched` one before."""

        def earlier(node: Node) -> Iterable[Node]:
            return (source for source, _ in self.sources(node) if source not in watched)

        return max(causes.get(node, Fault.NONE) for node in postorder([value], earlier))
