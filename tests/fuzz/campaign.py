"""Runs many random kernels, counts what becomes of them, and shrinks those that disagree with the oracle."""

import functools
import gc
import traceback
from collections import Counter

from fuzz import dynamic, quick, slow
from fuzz.limit import limited
from fuzz.oracle import Undecided
from fuzz.programs import Program

from lowering.errors import Unsupported
from lowering.limits import with_room_for_frames

BACKENDS = ("reference", "xla", "native", "gpu", "tpu")
CHECKS = {"passes": quick.check, **{name: functools.partial(slow.check, backend=name) for name in BACKENDS}}
CHECKS |= {f"dynamic {name}": functools.partial(check, is_dynamic=True) for name, check in CHECKS.items()}
AGREED, UNDECIDED, REFUSED, FIXED = "agreed", "undecided", "refused", "fixed"
MOST_REFUSED = {"passes": 0.05, "reference": 0, "xla": 0.05, "native": 0.05, "gpu": 0.1, "tpu": 0.4}
"""One program in seven uses a 64-bit type, which a TPU does not have."""
MOST_UNDECIDED, MOST_FIXED = 0.15, 0.35


def verdict(case, check):
    """What became of the case: one of the four above, or the kind of its fault. And the whole message."""
    try:
        CHECKS[check](case)
    except Undecided:
        return UNDECIDED, ""
    except dynamic.Fixed:
        return FIXED, ""
    except Unsupported as error:
        return REFUSED, error.message
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "lowering" in frame.filename]
        frames = [frame for frame in frames if "/ir/" not in frame.filename] or frames
        place = f" in {frames[-1].name} ({frames[-1].filename.rpartition('lowering')[2]})" if frames else ""
        kind = str(error).partition(":")[0] if str(error).startswith("wrong") else type(error).__name__ + place
        return kind, " ".join(str(error).split())[:300]
    return AGREED, ""


def reproducer(program, check):
    """A file that shows the same kind of fault, with every subtree pruned that does not matter."""
    kind, message = verdict(program.case, check)
    tried = set()
    while path := next((path for path in sorted(program.paths, key=len) if path not in tried), None):
        tried.add(path)
        smaller = Program(program.seed, program.pruned | {path})
        if (found := verdict(smaller.case, check))[0] == kind:
            program, message = smaller, found[1]
    case = program.case
    call = f"Case(open(__file__).read(), {case.seed}, {case.order!r}, {case.tied}, {case.options})"
    return (
        f"# {check}: {message}\n# Run with PYTHONPATH=.:tests\n{case.text}\n\n"
        'if __name__ == "__main__":\n    from fuzz.campaign import CHECKS\n    from fuzz.oracle import Case\n\n'
        f"    CHECKS[{check!r}]({call})\n"
    )


def collect_seldom():
    """The passes make many objects, and each of the collections that they set off would walk all of JAX."""
    gc.freeze()
    gc.set_threshold(100_000)


@with_room_for_frames
def run(seeds, checks, shrinks=True):
    """Counts the verdicts of each check, and prints each fault."""
    counts = {check: Counter() for check in checks}
    collect_seldom()
    for seed in seeds:
        program = Program(seed)
        case = program.case
        for check in checks:
            with limited(f"seed {seed}, {check}"):
                kind, message = verdict(case, check)
            counts[check][kind] += 1
            if kind not in (AGREED, UNDECIDED, FIXED):
                print(f"# seed {seed}, {check}: {kind}: {message}", flush=True)
            if kind not in (AGREED, UNDECIDED, FIXED, REFUSED) and counts[check][kind] == 1 and shrinks:
                print(reproducer(program, check), flush=True)
    return counts


def complaints(counts):
    """Why a campaign fails. A refusal is no pass, and nor is a program that the oracle cannot decide."""
    for check, own in counts.items():
        for kind, count in own.items():
            refused = MOST_REFUSED[check.removeprefix("dynamic ")]
            most = {AGREED: 1, UNDECIDED: MOST_UNDECIDED, FIXED: MOST_FIXED, REFUSED: refused}.get(kind, 0)
            if count > most * own.total():
                yield f"{check}: {kind}: {count} of {own.total()} programs, and at most {most:.0%} may be"
