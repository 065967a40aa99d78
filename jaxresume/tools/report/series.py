"""Charts with several lines. Each line has a colour, a pattern of dashes and a shape of its own."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxresume.tools.report import drawing
from jaxresume.tools.report.drawing import LEFT, RIGHT, Axis
from jaxresume.tools.report.markup import Markup, tag

_COLOURS = 7  # --line0 to --line6 in style.css
_DASHES = ("none", "7 3", "2 2", "9 3 2 3")
# Their number has no factor in common with that of the colours, so 35 runs have 35 pairs.
_SHAPES = (
    "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "M-3.6-3.6h7.2v7.2h-7.2z",
    "M0-5L5 4H-5z",
    "M0-5.2L5.2 0L0 5.2L-5.2 0z",
    "M0 5L5-4H-5z",
)
_CROSS = "M-4-4L4 4M-4 4L4-4"
_TOP = 14
_MOST_SHAPES = 15
_MOST_CHARTS = 48
# A run that blew up must not flatten the others. These metrics have no bound that prevents it.
_UNBOUNDED = ("loss", "perplexity", "bits_per_byte")


@dataclass(frozen=True)
class Series:
    name: str
    number: int  # picks the line's colour, dashes and shape
    values: Sequence[tuple[float, float | None]]  # None is not finite

    @property
    def finite(self) -> list[float]:
        return [value for _, value in self.values if value is not None]

    def since(self, start: float) -> "Series":
        return replace(self, values=[pair for pair in self.values if pair[0] >= start])


def chart(
    metric: str, lines: Sequence[Series], unit: str, end: float, height: int, start: float = 0
) -> Markup:
    """`unit` says what is counted along the bottom, from `start` to `end`."""
    whole, lines = lines, [one.since(start) for one in lines]
    values = [value for one in lines for value in one.finite]
    ceiling = min(_ceiling(whole), _ceiling(lines)) if metric.endswith(_UNBOUNDED) else math.inf
    below = [value for value in values if value <= ceiling]
    # A loss that has risen a little, as by overfitting, is drawn as it is.
    shown = below if below and max(values) > 3 * ceiling else values
    bottom = height - 22
    x = Axis(start, max(start + 1, end), LEFT, RIGHT)
    y = drawing.value_axis(shown, _TOP, bottom)
    marks = [
        *(drawing.value_grid(y) if shown else ()),
        *drawing.count_labels(x, bottom + 17),
        drawing.rule("axis", LEFT, bottom, RIGHT, bottom),
        *(_styled(one.number, tag("title", one.name), *_marks(one, unit, x, y)) for one in lines),
    ]
    notes = []
    if len(shown) < len(values):
        notes.append(f"Values above the chart, up to {max(values):.3g}, are drawn at its top.")
    if any(len(one.finite) < len(one.values) for one in lines):
        notes.append("A cross marks a value that is not finite.")
    drawn = drawing.chart(f"{metric} by {unit}", height, marks)
    return tag("div", drawn, tag("p", " ".join(notes)) if notes else None)


def small_charts(by_metric: Mapping[str, Sequence[Series]], unit: str, end: float) -> Markup:
    charts = (
        tag("div", tag("h3", metric), chart(metric, lines, unit, end, 200))
        for metric, lines in itertools.islice(by_metric.items(), _MOST_CHARTS)
    )
    more = len(by_metric) - _MOST_CHARTS
    note = tag("p", f"{more} more metrics are not drawn. `jaxresume history` has them all.")
    return tag("div", *charts, note if more > 0 else None, class_="small")


def legend(names: Iterable[tuple[int, str]]) -> Markup:
    items = (tag("li", key(number), name, data_picks=number, tabindex=0) for number, name in names)
    return tag("ul", *items, class_="legend")


def key(number: int) -> Markup:
    """A piece of the line, as a legend shows it."""
    stroke = drawing.rule("key-line", 0, 5, 800, 5)
    end = drawing.shape("point", _SHAPES[number % len(_SHAPES)], 880, 5, "")
    return tag("svg", _styled(number, stroke, end), class_="key", aria_hidden="true")


def style_for_picking(count: int) -> str:
    """Pointing at a name in the legend, or tapping it, fades the other lines."""
    picked = (
        f'section:has([data-picks="{n}"]:is(:hover, :focus)) .series[data-look="{n}"]'
        for n in range(count)
    )
    return "".join(f"{selector} {{ opacity: 1; }}\n" for selector in picked)


def _styled(number: int, *marks: Markup) -> Markup:
    dashes = _DASHES[number // _COLOURS % len(_DASHES)]
    style = f"color:var(--line{number % _COLOURS});--dashes:{dashes}"
    return tag("g", *marks, class_="series", data_look=number, style=style)


def _ceiling(lines: Sequence[Series]) -> float:
    """The highest value worth drawing: above each line's start, or far above most lines' peaks."""
    finite = [values for one in lines if (values := one.finite)]
    if len(finite) < 2 or min(map(min, finite)) <= 0:
        return math.inf
    began = max(values[0] for values in finite)
    return min(1.5 * began, 1000 * statistics.median_low(map(max, finite)))


def _marks(series: Series, unit: str, x: Axis, y: Axis) -> Iterator[Markup]:
    """The line and its points. It has a gap and a cross where its values are not finite."""
    outline = _SHAPES[series.number % len(_SHAPES)]

    def place(at: float, value: float) -> drawing.Place:
        return x(at), y(value) if value <= y.high else _TOP

    for is_finite, group in itertools.groupby(series.values, lambda pair: pair[1] is not None):
        stretch = list(group)
        if not is_finite:
            hint = f"{series.name}: not finite at {unit} {stretch[0][0]:,.0f}"
            yield drawing.shape("cross", _CROSS, x(stretch[0][0]), _TOP - 8, hint)
            continue
        points = [(at, value) for at, value in stretch if value is not None]
        yield drawing.line("values", itertools.starmap(place, points))
        for at, value in points if len(series.values) <= _MOST_SHAPES else points[-1:]:
            hint = f"{series.name}: {value:.5g} at {unit} {at:,.0f}"
            yield drawing.shape("point", outline, *place(at, value), hint)
