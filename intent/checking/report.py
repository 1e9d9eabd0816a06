"""What `intent.check` found."""

from __future__ import annotations

from dataclasses import dataclass, field

from lowering.errors import Source


@dataclass(frozen=True)
class Failure:
    law: str
    """One of identity, associativity, summarize, emit, chunking, execution, back end and gradient."""
    claim: str
    """What does not hold."""
    field: str = ""
    """The summary's field, or the parameter, in which it shows."""
    source: Source | None = None
    counterexample: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.law}: {self.claim}" + (f", in '{self.field}'" if self.field else "")]
        if self.source is not None:
            lines.append(f"{self.source}: {self.source.text}".removesuffix(": "))
        return "\n    ".join([*lines, *self.counterexample])


@dataclass(repr=False)
class Report:
    """What `intent.check` found. Print it, or read the lists `failures`, `passed` and `skipped`."""

    kernel: str
    failures: list[Failure] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Checks that could not be made, each with its reason."""

    @property
    def ok(self) -> bool:
        """Whether every check that could be made has passed. The report itself is then true."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            lines = [f"{self.kernel}: ok", *(f"  passed {what}" for what in self.passed)]
        else:
            laws = dict.fromkeys(failure.law for failure in self.failures)
            lines = [f"{self.kernel}: FAILED {', '.join(laws)}", *(f"  {failure}" for failure in self.failures)]
        return "\n".join([*lines, *(f"  not checked: {what}" for what in self.skipped)])

    __repr__ = __str__
