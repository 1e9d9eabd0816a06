"""Random kernels against an oracle that shares nothing with the compiler. Run with PYTHONPATH=.:tests."""

import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from fuzz import campaign, plain

BATCH = {"quick": 250, "slow": 20, "plain": 20}
"""Programs for each process. Compiled code is never unloaded, so processes must not live long."""


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("tier", choices=BATCH, help="every pass in NumPy, the back ends, or intent.fuse")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--backend", action="append", choices=campaign.BACKENDS, help="by default, all for slow")
    parser.add_argument("--dynamic", action="store_true", help="make the lengths of each kernel's arrays dynamic")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--no-shrink", action="store_true", help="name the seeds that fail, and print no reproducer")
    args = parser.parse_args()
    os.environ["INTENT_TRACEBACK"] = "full"  # faults are told apart by the pass that raised
    os.environ["INTENT_CACHE_PLANS"] = "0"  # the checks change thresholds, which no key sees
    checks = ["passes"] if args.tier == "quick" else args.backend or campaign.BACKENDS
    checks = [f"dynamic {check}" for check in checks] if args.dynamic else checks
    seeds, size = range(args.first, args.first + args.count), min(BATCH[args.tier], -(-args.count // args.jobs))
    counts, begun = {check: Counter() for check in checks}, time.perf_counter()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
        if args.tier == "plain":
            total = sum(pool.map(partial(plain.run, backends=args.backend or [None]), batches), Counter())
            print("; ".join(f"{count} {kind}" for kind, count in total.most_common()))
            is_undecided = total[campaign.UNDECIDED] > campaign.MOST_UNDECIDED * total.total()
            has_failed = total["differ"] or is_undecided or (total["refused"] and not args.backend)
            return "some functions differ or are refused, or many are undecided" if has_failed else 0
        for found in pool.map(partial(campaign.run, checks=checks, shrinks=not args.no_shrink), batches):
            counts = {check: counts[check] + found[check] for check in checks}
    for check, own in counts.items():
        print(f"{check}: " + ", ".join(f"{count} {kind}" for kind, count in own.most_common()))
    print(f"{args.count} programs in {time.perf_counter() - begun:.0f} s")
    return "\n".join(campaign.complaints(counts)) or 0


if __name__ == "__main__":
    sys.exit(main())
