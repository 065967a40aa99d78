"""Axes and marks in SVG.

A chart is as wide as the page, while its text and its dots keep their size. So x is in thousandths
of the width, and y is in pixels.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxresume.tools.report.markup import Markup, tag

WIDTH, LEFT, RIGHT = 1000, 2, 998
# Values further apart than this factor get a logarithmic axis.
_WIDE_RANGE = 30
_MOST_LABELS_WHEN_NARROW = 5

Place = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float  # where `low` is drawn
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        scale = math.log10 if self.logarithmic else float
        low, high = scale(self.low), scale(self.high)
        return self.start + (self.end - self.start) * ((scale(value) - low) / (high - low))

    def ticks(self, unit: float = 1, finest: float = 0) -> list[float]:
        """Round multiples of `unit`."""
        if self.logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            leads = (1, 3) if len(powers) < 5 else (1,)
            ticks = [n * 10.0**p for p in powers[:: math.ceil(len(powers) / 7)] for n in leads]
            return [tick for tick in ticks if self.low <= tick <= self.high]
        rough = max(finest, (self.high - self.low) / unit / 8)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = unit * next(n * power for n in (1, 2, 5, 10) if n * power >= rough)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def value_axis(values: Sequence[float], top: float, bottom: float) -> Axis:
    low, high = min(values, default=0.0), max(values, default=1.0)
    if low > 0 and high > low * _WIDE_RANGE:
        return Axis(low, high, bottom - 8, top + 8, logarithmic=True)
    margin = (high - low) * 0.05 or abs(high) * 0.05 or 1.0
    return Axis(low - margin, high + margin, bottom, top)


def value_grid(y: Axis) -> Iterator[Markup]:
    for tick in y.ticks():
        yield rule("grid", LEFT, y(tick), RIGHT, y(tick))
        yield side_label(f"{tick:.6g}", y(tick) + 4)


def tick_labels(
    x: Axis, ticks: Sequence[float], y: float, text: Callable[[float], str]
) -> Iterator[Markup]:
    every = math.ceil(len(ticks) / _MOST_LABELS_WHEN_NARROW)
    for index, tick in enumerate(ticks):
        yield label(text(tick), x(tick), y, minor=index % every > 0)


def count_labels(x: Axis, y: float) -> Iterator[Markup]:
    """For steps or examples."""
    units = (("G", 1e9), ("M", 1e6), ("k", 1e3))
    name, unit = next((pair for pair in units if x.high >= max(pair[1], 10_000)), ("", 1))
    return tick_labels(x, x.ticks(finest=1), y, lambda n: f"{n / unit:,g}{name if n else ''}")


def line(kind: str, places: Iterable[Place]) -> Markup:
    points = [f"{x:.1f},{y:.1f}" for x, y in places]
    # The last one twice, so that a single point is drawn too.
    polyline = tag("polyline", class_=kind, points=" ".join(points + points[-1:]))
    # A polyline takes no percentages, so its own frame is stretched sideways.
    return tag("svg", polyline, viewBox=f"0 0 {WIDTH} 1", height=1, preserveAspectRatio="none")


def rule(kind: str, x1: float, y1: float, x2: float, y2: float, hint: str = "") -> Markup:
    title = tag("title", hint) if hint else None
    return tag("line", title, class_=kind, x1=share(x1), y1=y1, x2=share(x2), y2=y2)


def dot(kind: str, x: float, y: float, hint: str) -> Markup:
    return tag("circle", tag("title", hint), class_=kind, cx=share(x), cy=y, r=4)


def shape(kind: str, outline: str, x: float, y: float, hint: str) -> Markup:
    return tag("svg", tag("path", tag("title", hint), class_=kind, d=outline), x=share(x), y=y)


def label(text: str, x: float, y: float, *, minor: bool = False) -> Markup:
    """A narrow screen leaves out the `minor` ones."""
    return tag("text", text, class_="minor" if minor else "major", x=share(x), y=y)


def side_label(text: str, y: float) -> Markup:
    return tag("text", text, class_="side", x=-6, y=y)


def chart(name: str, height: int, marks: Iterable[Markup | None]) -> Markup:
    return tag("svg", *marks, class_="chart", height=height, role="img", aria_label=name)


def share(x: float) -> str:
    return f"{x / WIDTH:.2%}"
