"""Whether the random programs reach: faults of known kinds are put in one at a time, and each must be found."""

import __future__

import inspect
import itertools
import math
import os
import signal
import sys
import textwrap
import time
from unittest import mock

import jax
from fusing import test_primitives
from fuzz import campaign, plain
from fuzz.programs import Program
from proofs import derived, test_ops

from intent.fusing import nesting, rewritten
from intent.importing import arithmetic, custom
from intent.importing import primitives as importing
from lowering import build, ops
from lowering.analysis import invariance, motion
from lowering.ir import degree
from lowering.passes.canonical import unmerge
from lowering.passes.tiling import headroom, ties, vectorize
from lowering.transforms.monoids import cancellation, masks, terms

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


def by_value():
    """A maximum is taken to cancel in the derivative if it does in the value."""
    return mock.patch.object(cancellation, "motions", lambda roots, moving, slightly: motion.motions(roots, moving))


def casts_commute():
    return mock.patch.object(ops.Cast, "degree", lambda self, node, *degrees: degree.common(node, *degrees))


class Edited:
    """A patch of one phrase in a module's source, in every function and method that has it."""

    def __init__(self, module, old, new):
        owners = [module, *(own for own in vars(module).values() if inspect.isclass(own))]
        functions = (own for owner in owners for own in vars(owner).values() if inspect.isfunction(own))
        sources = {own: inspect.getsource(own) for own in functions if own.__code__.co_filename == module.__file__}
        self.codes = {own: self.compiled(own, text.replace(old, new)) for own, text in sources.items() if old in text}
        assert self.codes, f"{module.__name__} no longer says {old!r}"

    def compiled(self, function, source):
        code = compile(textwrap.dedent(source), "<planted>", "exec", __future__.annotations.compiler_flag)
        return next(own for own in code.co_consts if getattr(own, "co_name", "") == function.__name__)

    def __enter__(self, *_):
        for function, code in self.codes.items():
            function.__code__, self.codes[function] = code, function.__code__

    __exit__ = __enter__


def plain_with(*phrases):
    """The random functions whose text has all the phrases: compiling every one would take too long."""
    return lambda seed: all(own in plain.generate(seed) for own in phrases) and plain.check(seed)


def primitives(seed):
    test_primitives.test_primitive_is_jaxs("integer_pow")


def kernels(seed):
    kind, _ = campaign.verdict(Program(seed).case, "passes")
    assert not kind.startswith("wrong"), kind


def facts(seed):
    test_ops.test_a_degree_predicts_the_value_and_the_derivative()


def in_time(seed):
    """The limit's own watch would end this process."""

    def stop(*_):
        raise AssertionError("it does not end")

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS / 10)
    try:
        plain.check(seed)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


FAULTS = {
    "a scalar is read again after a store": (kernels, copying(is_tensor=False)),
    "a tensor is read again in each tile": (kernels, copying(is_tensor=True)),
    "a sum is computed twice and compared": (kernels, mock.patch.object(ties, "compared_sums", lambda program: [])),
    "a floor is taken never to bind": (
        kernels,
        mock.patch.object(invariance._Winner, "adds_one", lambda self, total: isinstance(total.op, ops.Reduce)),
    ),
    "a running product is differentiated by dividing": (
        kernels,
        mock.patch.object(ops.Cumulate, "of_product", dividing),
    ),
    "a maximum cancels through stop_gradient": (derived.check, by_value()),
    "a cast to integers commutes with a shift": (facts, casts_commute()),
    "a sum overflows before its division": (
        derived.check,
        mock.patch.object(headroom, "_may_overflow", lambda x: False),
    ),
    "a masked score overflows a sum": (derived.check, mock.patch.object(terms, "may_be_huge", lambda x: False)),
    "a finite fill is taken for -inf": (
        derived.check,
        mock.patch.object(masks, "infinity", lambda x: -(masks._offsets(x)[0] == -math.inf)),
    ),
    "masks are sought along every path": (in_time, mock.patch.object(masks, "_offsets", masks._offsets.__wrapped__)),
    "x ** -n is 1 / x ** n": (
        primitives,
        Edited(arithmetic, "_integer_power(1 / widened(x), -y)", "1 / _integer_power(x, -y)"),
    ),
    "a strong zero hides a NaN from nanmean": (
        plain_with("nanmean"),
        Edited(importing, "result in self.watched.anywhere", "False"),
    ),
    "pairs that are read backwards are summed anew": (
        plain_with("s == s.max", "::-1"),
        Edited(importing, "if sums and not", "if False and not"),
    ),
    "a diagonal is summed anew": (
        plain_with("== jnp.diagonal"),
        Edited(rewritten, "parting_groups(self.ties, groups, users.keys())", "set()"),
    ),
    "a custom rule is taken to be linear": (
        plain_with("clipped("),
        Edited(custom, "not node.op.is_linear(flags) or not adds_nothing", "False"),
    ),
    "a mapped loop has one predicate": (
        plain_with("repeated("),
        Edited(nesting, 'not equation.params["cond_jaxpr"].out_avals[0].shape', "True"),
    ),
    "every part of a concatenation starts at 0": (
        plain_with("gated(jnp"),
        Edited(unmerge, "build.span(a, b - a)", "build.span(0, b - a)"),
    ),
}
"""Each with the check that must find it, which takes a seed."""


def failure(check, seed):
    try:
        check(seed)
    except Exception as error:
        return " ".join(str(error).split())[:60] or type(error).__name__


def search(names):
    """For each fault, a line that says how soon it was found. Returns those that were not."""
    os.environ["INTENT_CACHE_PLANS"] = "0"  # no key sees a planted fault
    missed = []
    for name in names:
        (check, patch), begun = FAULTS[name], time.process_time()
        for seed in itertools.count():
            with patch:
                message = failure(check, seed)
            seconds = time.process_time() - begun
            if message and (jax.clear_caches() or not failure(check, seed)):
                print(f"{name}: found by program {seed + 1}, in {seconds:.0f} s ({message})", flush=True)
                break
            if seconds > MOST_SECONDS:
                missed.append(f"{name}: not found in {MOST_SECONDS} s")
                break
    return missed


if __name__ == "__main__":
    campaign.collect_seldom()
    raise SystemExit("\n".join(search(name for name in FAULTS if "".join(sys.argv[1:]) in name)) or 0)
