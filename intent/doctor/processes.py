"""Running jobs in processes of their own, so that a kernel that hangs or aborts costs only its own row."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

Job = Callable[[], Callable[[], Any]]
"""It prepares, which may overlap with other jobs, and gives the work that remains. It must be picklable."""


@dataclass(frozen=True)
class JobFailure:
    reason: str

    @staticmethod
    def of(error: Exception) -> JobFailure:
        return JobFailure(f"{type(error).__name__}: {' '.join(str(error).split())[:160]}")


OUT_OF_TIME = JobFailure("not run, for lack of time")


def _serve(job: Job, parent: Connection) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the device
    try:
        work = job()
        parent.send(None)
        parent.recv()
        parent.send(work())
    except Exception as error:  # finding these is the purpose
        parent.send(JobFailure.of(error))


class _Process:
    def __init__(self, job: Job, seconds: float, deadline: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs))
        self.seconds, self.deadline = seconds, deadline
        self.process.start()
        theirs.close()
        self.failure = self.answer()

    def answer(self) -> Any:
        left = self.deadline - time.monotonic()
        if not self.pipe.poll(max(min(self.seconds, left), 0)):
            return OUT_OF_TIME if left < self.seconds else JobFailure(f"no answer in {self.seconds:.0f} s")
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
            return JobFailure(f"the process ended with the code {self.process.exitcode}")

    def result(self) -> Any:
        try:
            if self.failure:
                return self.failure
            self.pipe.send(None)
            return self.answer()
        finally:
            self.process.kill()
            self.process.join()


@dataclass(frozen=True)
class Runner:
    at_once: int
    seconds: float
    """For a job to prepare, and again for its work."""
    deadline: float
    """On the monotonic clock. No job runs past it."""

    def started(self, job: Job) -> _Process | None:
        return _Process(job, self.seconds, self.deadline) if time.monotonic() < self.deadline else None

    def together(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Each job's result, or its `JobFailure`, in order."""
        with ThreadPoolExecutor(self.at_once) as pool:
            yield from pool.map(lambda job: _result(self.started(job)), jobs)

    def undisturbed(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """The same, but nothing else runs during a job's work."""
        for first in range(0, len(jobs), self.at_once):
            with ThreadPoolExecutor(self.at_once) as pool:
                prepared = list(pool.map(self.started, jobs[first : first + self.at_once]))
            yield from [_result(process) for process in prepared]


def _result(process: _Process | None) -> Any:
    return OUT_OF_TIME if process is None else process.result()
