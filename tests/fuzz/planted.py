"""Whether the random programs reach: faults of known kinds are put in one at a time, and each must be found."""

import itertools
import time
from unittest import mock

from fuzz import campaign
from fuzz.programs import Program

from lowering import build, ops
from lowering.analysis import invariance
from lowering.passes import ties, vectorize

MOST_SECONDS = 300


def dividing(self, x, change, transposed):
    """The derivative of a running product by division. It is right at zeros, but its own derivative is not."""

    def cumulated(x, combine=ops.ADD, backwards=False):
        return build.cumulate(x, combine, self.axis, self.reverse != backwards)

    one, zero = build.const(1, x.dtype), build.equal(x, 0)
    safe, seen = build.select(zero, one, x), cumulated(build.select(zero, one, 0))
    others, total = cumulated(safe, ops.MUL), build.const(0, x.dtype)
    for out, own in ((build.equal(seen, 0), ~zero), (build.equal(seen, 1), zero & build.equal(seen, 1))):
        if transposed:
            later = cumulated(build.select(out, change * others, 0), backwards=True)
            total = total + build.select(own, later / safe, 0)
        else:
            total = total + build.select(out, cumulated(build.select(own, change / safe, 0)) * others, 0)
    return total


def copying(is_tensor):
    """A vectoriser that reads again, in its loop, the scalars or the tensors that were read before it."""

    class Copying(vectorize.Batcher):
        def rebuilds(self, effect):
            return super().rebuilds(effect) or (isinstance(effect.op, ops.Load) and bool(effect.shape) == is_tensor)

    return mock.patch.object(vectorize, "Batcher", Copying)


FAULTS = {
    "a scalar is read again after a store": copying(is_tensor=False),
    "a tensor is read again in each tile": copying(is_tensor=True),
    "a sum is computed twice and compared": mock.patch.object(ties, "compared_sums", lambda program: []),
    "a floor is taken never to bind": mock.patch.object(
        invariance._Winner, "adds_one", lambda self, total: isinstance(total.op, ops.Reduce)
    ),
    "a running product is differentiated by dividing": mock.patch.object(ops.Cumulate, "of_product", dividing),
}


def search(first):
    """For each fault, a line that says how soon it was found. Returns those that were not."""
    missed = []
    for name, patch in FAULTS.items():
        begun = time.perf_counter()
        for seed in itertools.count(first):
            case = Program(seed).case
            with patch:
                kind, _ = campaign.verdict(case, "passes")
            seconds = time.perf_counter() - begun
            if kind.startswith("wrong") and campaign.verdict(case, "passes")[0] == campaign.AGREED:
                print(f"{name}: found by program {seed - first + 1}, in {seconds:.0f} s ({kind})", flush=True)
                break
            if seconds > MOST_SECONDS:
                missed.append(f"{name}: not found in {MOST_SECONDS} s")
                break
    return missed


if __name__ == "__main__":
    campaign.collect_seldom()
    raise SystemExit("\n".join(search(0)) or 0)
