"""Intent beside its peers, and beside the machine's limits: `python -m benchmarks --help`."""
