"""The results as Markdown, JSON and a chart."""

from __future__ import annotations

import dataclasses
import html
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.growth import UNIT
from benchmarks.harness import INTENT, ROUNDED, Figure, Timing
from benchmarks.suite import KINDS
from benchmarks.suite.entry import LEAST_RATIO
from benchmarks.tables import number, table

_WHOLE, _OTHERS = "the whole suite", "without attention"
_GOALS = {_WHOLE: 1.6, _OTHERS: 1.4}
RACE_HEADER = ("group", "work", "Intent, ms", "peers, ms", "ratio", "goal", "of the limit")
FIGURE_HEADER = ("group", "measurement", "value", "goal", "from")


@dataclass(frozen=True)
class Result:
    group: str
    name: str
    outcome: Timing | Figure


@dataclass(frozen=True)
class Machine:
    description: str
    gflops: Mapping[str, float]
    """By the type of the products."""
    bandwidth_gbs: float

    def __str__(self) -> str:
        products = ", ".join(f"{limit:.0f} in {name}" for name, limit in self.gflops.items())
        return f"{self.description}. Limits: {self.bandwidth_gbs:.0f} GB/s; GFLOP/s {products}."

    def at_best(self, other: Machine) -> Machine:
        gflops = {name: max(limit, other.gflops[name]) for name, limit in self.gflops.items()}
        return Machine(self.description, gflops, max(self.bandwidth_gbs, other.bandwidth_gbs))

    def share(self, timing: Timing) -> tuple[float, str] | None:
        """Of the limit that binds: the one of which it is the greater."""
        gigas = timing.seconds[INTENT] * 1e9
        share, limit = max(
            (timing.traffic / gigas / self.bandwidth_gbs, "bandwidth"),
            (timing.flops / gigas / self.gflops[timing.products], timing.products),
        )
        return (share, limit) if share else None


def cells(result: Result, machine: Machine) -> tuple[str, ...]:
    outcome = result.outcome
    if isinstance(outcome, Figure):
        bounds = ((">=", outcome.least), ("<=", outcome.most))
        goal = " ".join(f"{sign} {number(bound)}" for sign, bound in bounds if bound is not None)
        details = "; ".join(f"{name} {number(value)}" for name, value in outcome.details.items())
        value = f"{number(outcome.value)} {outcome.unit}"
        return result.group, result.name, value, goal + ("" if outcome.met else " missed"), details
    ranked = sorted((seconds, name) for name, seconds in outcome.seconds.items() if name != INTENT)
    share, goal = machine.share(outcome), outcome.share_goal
    missed = f", {goal:.0%} missed" if share and goal and share[0] < goal else ""
    return (
        result.group,
        result.name,
        number(outcome.seconds[INTENT] * 1e3),
        "; ".join(f"{name} {number(seconds * 1e3)}" for seconds, name in ranked),
        f"{outcome.ratio:.2f}x",
        f"{outcome.goal:g}x" + ("" if outcome.ratio >= outcome.goal else " missed"),
        f"{share[0]:.0%} {share[1]}{missed}" if share else "",
    )


def _suite_races(results: Sequence[Result]) -> list[tuple[str, str, float]]:
    return [
        (own.group, own.name, own.outcome.ratio)
        for own in results
        if own.group in KINDS and isinstance(own.outcome, Timing)
    ]


def _ratios(results: Sequence[Result]) -> dict[str, list[float]]:
    """By kind. A mean over several kinds is given only if all of them ran."""
    races = _suite_races(results)
    ran = dict.fromkeys(kind for kind, _, _ in races)
    sets = {_WHOLE: set(KINDS), _OTHERS: set(KINDS) - {"attention"}, **{kind: {kind} for kind in ran}}
    return {
        name: [ratio for kind, _, ratio in races if kind in kinds] for name, kinds in sets.items() if kinds <= set(ran)
    }


def geometric_means(results: Sequence[Result]) -> dict[str, float]:
    return {name: statistics.geometric_mean(own) for name, own in _ratios(results).items()}


def headline(results: Sequence[Result]) -> str:
    """A mean alone can rest on a few rows, so the median and the worst stand beside it."""
    rows = []
    for name, own in _ratios(results).items():
        figures = statistics.geometric_mean(own), statistics.median(own), min(own)
        goal = f"{_GOALS[name]}x" + " missed" * (figures[0] < _GOALS[name]) if name in _GOALS else ""
        rows.append((name, str(len(own)), *(f"{x:.2f}x" for x in figures), goal))
    behind = sorted((ratio, name) for _, name, ratio in _suite_races(results) if ratio < LEAST_RATIO)
    return "\n\n".join(
        [
            table(("kind", "rows", "geometric mean", "median", "worst", "goal"), rows),
            f"Rows under {LEAST_RATIO}x, of which there should be none: {len(behind)}.",
            "\n".join(f"- {ratio:.2f}x: {name}" for ratio, name in behind),
        ]
    ).strip()


def _growths(results: Sequence[Result]) -> list[tuple[float, str]]:
    figures = ((own.outcome, own.name) for own in results if isinstance(own.outcome, Figure))
    return sorted((figure.value, name) for figure, name in figures if figure.unit == UNIT)


def as_markdown(results: Sequence[Result], machine: Machine) -> str:
    parts = [str(machine)]
    if geometric_means(results):
        parts.append(headline(results))
    if growths := _growths(results):
        median, (most, name) = statistics.median(value for value, _ in growths), growths[-1]
        parts.append(f"Time grows {median:.2f} {UNIT} at the median, and {most:.2f} at the worst ({name}).")
    if any(
        name.endswith(ROUNDED) for own in results if isinstance(own.outcome, Timing) for name in own.outcome.seconds
    ):
        parts.append(f"A peer marked {ROUNDED} rounds activations to int8, and does not count.")
    for kind, header in ((Timing, RACE_HEADER), (Figure, FIGURE_HEADER)):
        rows = [cells(result, machine) for result in results if isinstance(result.outcome, kind)]
        if rows:
            parts.append(table(header, rows))
    return "\n\n".join(parts) + "\n"


def as_json(results: Sequence[Result], machine: Machine) -> str:
    def row(result: Result) -> Mapping[str, object]:
        own = result.outcome
        derived = {"ratio": own.ratio, "share": machine.share(own)} if isinstance(own, Timing) else {"met": own.met}
        return {"group": result.group, "name": result.name, **dataclasses.asdict(own), **derived}

    whole = {"machine": dataclasses.asdict(machine), "means": geometric_means(results), "rows": [*map(row, results)]}
    return json.dumps(whole, indent=1) + "\n"


def as_svg(results: Sequence[Result], machine: Machine) -> str:
    """A bar for each race, from 1x to its ratio, on a logarithmic axis."""
    races = [(result, result.outcome.ratio) for result in results if isinstance(result.outcome, Timing)]
    octaves = [math.log2(ratio) for _, ratio in races]
    low, high = math.floor(min([-1, *octaves])), math.ceil(max([2, *octaves]))
    left, width, top, pitch = 430, 400, 64, 18
    bottom = top + pitch * len(races)

    def place(octave: float) -> float:
        return round(left + width * (octave - low) / (high - low), 1)

    def text(x: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(words)}</text>'

    shapes = [text(10, 18, "Intent's speed over the best peer's"), text(10, 34, str(machine))]
    for octave in range(low, high + 1):
        x, shade = place(octave), "#333" if octave == 0 else "#ddd"
        shapes.append(f'<path d="M{x} {top - 4}V{bottom}" stroke="{shade}"/>')
        shapes.append(text(x, top - 9, f"{2**octave:g}x", "middle"))
    for row, ((result, ratio), height) in enumerate(zip(races, octaves)):
        y, (start, end) = top + pitch * row, sorted((place(0), place(height)))
        colour = "#2b6cb0" if ratio >= 1 else "#c05621"
        shapes.append(f'<rect x="{start}" y="{y + 2}" width="{end - start:.1f}" height="{pitch - 5}" fill="{colour}"/>')
        shapes.append(text(left - 8, y + 13, f"{result.group}: {result.name}", "end"))
        shapes.append(text(end + 4, y + 13, f"{ratio:.2f}"))
    size = f'width="{left + width + 50}" height="{bottom + 10}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
