"""The results as Markdown, JSON and a chart."""

from __future__ import annotations

import dataclasses
import html
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.harness import INTENT, WITH_GRADIENTS, Figure, Timing

SUITE = ("attention", "masks", "gradients", "decoding", "layers")
"""The groups of the headline figure, in which each weighs the same."""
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
    fma_gflops: float
    bandwidth_gbs: float

    def __str__(self) -> str:
        return f"{self.description}. Limits: {self.fma_gflops:.0f} GFLOP/s in f32, {self.bandwidth_gbs:.0f} GB/s."

    def share(self, timing: Timing) -> tuple[float, str] | None:
        gigas = timing.seconds[INTENT] * 1e9
        if timing.traffic:
            return timing.traffic / gigas / self.bandwidth_gbs, "bandwidth"
        return (timing.flops / gigas / self.fma_gflops, "FMA") if timing.flops else None


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cells(result: Result, machine: Machine) -> tuple[str, ...]:
    outcome = result.outcome
    if isinstance(outcome, Figure):
        bounds = ((">=", outcome.least), ("<=", outcome.most))
        goal = " ".join(f"{sign} {number(bound)}" for sign, bound in bounds if bound is not None)
        details = "; ".join(f"{name} {number(value)}" for name, value in outcome.details.items())
        value = f"{number(outcome.value)} {outcome.unit}"
        return result.group, result.name, value, goal + ("" if outcome.met else " missed"), details
    ranked = sorted((seconds, name) for name, seconds in outcome.seconds.items() if name != INTENT)
    share = machine.share(outcome)
    return (
        result.group,
        result.name,
        number(outcome.seconds[INTENT] * 1e3),
        "; ".join(f"{name} {number(seconds * 1e3)}" for seconds, name in ranked),
        f"{outcome.ratio:.2f}x",
        f"{outcome.goal:g}x" + ("" if outcome.ratio >= outcome.goal else " missed"),
        f"{share[0]:.0%} {share[1]}" if share else "",
    )


def geometric_means(results: Sequence[Result]) -> dict[str, float]:
    """Of each group of the suite that ran, and of these means if all did."""
    races = [(result.group, result.outcome.ratio) for result in results if isinstance(result.outcome, Timing)]
    ratios = {group: [ratio for own, ratio in races if own == group] for group in SUITE}
    means = {group: statistics.geometric_mean(own) for group, own in ratios.items() if own}
    return {**means, "suite": statistics.geometric_mean(means.values())} if len(means) == len(SUITE) else means


def headline(results: Sequence[Result]) -> str:
    """A mean alone can rest on a few rows, so the median and the worst stand beside it."""
    rows = [(own.outcome.ratio, own.name) for own in results if own.group in SUITE and isinstance(own.outcome, Timing)]
    means = ", ".join(f"{group} {mean:.2f}x" for group, mean in geometric_means(results).items())
    median, (least, name) = statistics.median(ratio for ratio, _ in rows), min(rows)
    return (
        f"Geometric mean of the ratio to the best peer: {means}. "
        f"Of these {len(rows)} rows, the median is {median:.2f}x, and the worst {least:.2f}x ({name})."
    )


def field_summary(results: Sequence[Result]) -> str:
    rows = [
        (own.outcome.ratio, own.name) for own in results if own.group == "field" and isinstance(own.outcome, Timing)
    ]
    ratios = [ratio for ratio, _ in rows]
    gradients = [ratio for ratio, name in rows if name.endswith(WITH_GRADIENTS)]
    text = f"The field's {len(rows)} rows have a geometric mean of {statistics.geometric_mean(ratios):.2f}x"
    if gradients:
        text += f", and the {len(gradients)} with gradients one of {statistics.geometric_mean(gradients):.2f}x"
    least, name = min(rows)
    return f"{text}. The median is {statistics.median(ratios):.2f}x, and the worst {least:.2f}x ({name})."


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def as_markdown(results: Sequence[Result], machine: Machine) -> str:
    parts = [str(machine)]
    if geometric_means(results):
        parts.append(headline(results))
    if any(result.group == "field" for result in results):
        parts.append(field_summary(results))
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
