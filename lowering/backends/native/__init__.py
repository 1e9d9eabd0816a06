"""The CPU back end: a plan becomes vector code through LLVM, and runs inside XLA as a custom call."""

import llvmlite.binding

if llvmlite.binding.llvm_version_info >= (22,):
    # LLVM looks for a checksum in any loop that carries a `select`, as a maximum does. It walks every path to that
    # value, and a hash or any other chain that uses each step twice has exponentially many.
    llvmlite.binding.set_option("intent", "-disable-loop-idiom-hashrecognize")
