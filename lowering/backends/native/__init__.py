"""The CPU back end: a plan becomes vector code through LLVM, and runs inside XLA as a custom call."""
