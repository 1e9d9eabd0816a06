"""Intent beside its peers, and beside the machine's limits: `python -m benchmarks --help`."""

import os

# Intent puts large results on huge pages. PyTorch does so only if it is asked before it loads.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
