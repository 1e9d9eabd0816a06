"""The machine code of LLVM text, for reading."""

from lowering.backends.native import engine


def assembly(text, cpu):
    """The instructions that `text` becomes. The host need not be able to run them."""
    machine = engine._machine(cpu)
    return str(machine.emit_assembly(engine._optimized(text, machine)))
