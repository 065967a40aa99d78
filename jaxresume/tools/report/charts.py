"""The loss curve and the timeline of attempts, as SVG."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxresume import messages
from jaxresume.run.directory.goodput import PARTS, Span
from jaxresume.run.directory.summaries import Summary
from jaxresume.tools.report.curve import Curve, Point
from jaxresume.tools.report.markup import Markup, tag

_WIDTH, _LEFT, _RIGHT = 1000, 60, 964
_TOP, _BOTTOM = 22, 250
_LANE = 22
# Losses further apart than this factor get a logarithmic axis.
_WIDE_RANGE = 30
_MOST_DOTS = 60
_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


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


def loss_chart(
    curve: Curve,
    last_step: int,
    saved: Iterable[int],
    kept: Iterable[int],
    restarts: Sequence[Summary],
) -> Markup:
    x = Axis(0, max(1, last_step), _LEFT, _RIGHT)
    y = _loss_axis([point.loss for point in (*curve.extremes, *curve.evaluations)])
    thinned = curve.steps_per_column > 1
    marks = [
        *(_rule("grid", _LEFT, y(tick), _RIGHT, y(tick)) for tick in y.ticks()),
        *(_label(f"{tick:.6g}", _LEFT - 8, y(tick) + 4, "end") for tick in y.ticks()),
        *(_label(f"{tick:,.0f}", x(tick), _BOTTOM + 34) for tick in x.ticks(finest=1)),
        _rule("axis", _LEFT, _BOTTOM, _RIGHT, _BOTTOM),
        *_restarts(restarts, x),
        _line("range" if thinned else "loss", curve.extremes, x, y),
        _line("loss", curve.means, x, y) if thinned else None,
        *_evaluations(curve.evaluations, x, y),
        *(_dot("bad", x(step), _TOP, f"step {step}: not finite") for step in curve.not_finite),
        *(_rule("save", at, _BOTTOM + 5, at, _BOTTOM + 15) for at in {round(x(s)) for s in saved}),
        *(_dot("kept", x(s), _BOTTOM + 10, f"checkpoint {s}") for s in kept if s <= last_step),
    ]
    return _svg("Loss by step", _BOTTOM + 42, marks)


def timeline_chart(spans: Sequence[Span], attempts: Sequence[Summary]) -> Markup:
    wall, bottom = spans[-1].end, _LANE * len(attempts) + 4
    x = Axis(0, wall, _LEFT, _RIGHT)
    name, unit = next((pair for pair in _TIME_UNITS if wall >= 3 * pair[1]), _TIME_UNITS[-1])
    marks = [
        *(_rule("grid", x(tick), 0, x(tick), bottom) for tick in x.ticks(unit)),
        *(_label(f"{tick / unit:g}{name}", x(tick), bottom + 15) for tick in x.ticks(unit)),
        *(
            _label(f"#{attempt.number}", _LEFT - 8, _LANE * lane + 16, "end")
            for lane, attempt in enumerate(attempts)
        ),
    ]
    for span in _visible(spans, least=wall / _WIDTH):
        inset = 6 if span.part == "downtime" else 0
        marks.append(
            tag(
                "rect",
                tag("title", f"{PARTS[span.part]}: {messages.duration(span.end - span.start)}"),
                class_=span.part,
                x=x(span.start),
                y=_LANE * span.attempt + 4 + inset,
                width=max(0.5, x(span.end) - x(span.start)),
                height=16 - 2 * inset,
            )
        )
    return _svg("Attempts over time", bottom + 22, marks)


def _visible(spans: Sequence[Span], least: float) -> list[Span]:
    """A save too short to see joins the span around it. A long run has thousands."""
    merged: list[Span] = []
    for span in spans:
        last = merged[-1] if merged and merged[-1].attempt == span.attempt else None
        unseen = span.part == "saves" and span.end - span.start < least
        if last and (unseen or last.part == span.part):
            merged[-1] = Span(last.attempt, last.part, last.start, span.end)
        else:
            merged.append(span)
    return merged


def _loss_axis(losses: Sequence[float]) -> Axis:
    low, high = min(losses, default=0.0), max(losses, default=1.0)
    if low > 0 and high > low * _WIDE_RANGE:
        return Axis(low, high, _BOTTOM - 8, _TOP + 8, logarithmic=True)
    margin = (high - low) * 0.05 or abs(high) * 0.05 or 1.0
    return Axis(low - margin, high + margin, _BOTTOM, _TOP)


def _restarts(restarts: Sequence[Summary], x: Axis) -> Iterator[Markup]:
    labelled = -math.inf
    for attempt in sorted(restarts, key=lambda attempt: (attempt.from_step, -attempt.number)):
        at = x(attempt.from_step)
        if at > _RIGHT:  # The run has since fallen back to an earlier checkpoint.
            return
        hint = tag("title", f"attempt {attempt.number} began after step {attempt.from_step}")
        yield tag("line", hint, class_="restart", x1=at, y1=_TOP - 4, x2=at, y2=_BOTTOM)
        if at - labelled > 28:
            labelled = at
            yield _label(f"#{attempt.number}", at, _TOP - 9)


def _evaluations(points: Sequence[Point], x: Axis, y: Axis) -> Iterator[Markup]:
    if len(points) > _MOST_DOTS:
        yield _line("scores", points, x, y)
        return
    for step, loss in points:
        yield _dot("score", x(step), y(loss), f"step {step}: evaluation loss {loss:.5g}")


def _line(kind: str, points: Sequence[Point], x: Axis, y: Axis) -> Markup:
    places = [f"{x(step):.1f},{y(loss):.1f}" for step, loss in points]
    # The last one twice, so that a single point is drawn too.
    return tag("polyline", class_=kind, points=" ".join(places + places[-1:]))


def _rule(kind: str, x1: float, y1: float, x2: float, y2: float) -> Markup:
    return tag("line", class_=kind, x1=x1, y1=y1, x2=x2, y2=y2)


def _dot(kind: str, x: float, y: float, hint: str) -> Markup:
    return tag("circle", tag("title", hint), class_=kind, cx=x, cy=y, r=4)


def _label(text: str, x: float, y: float, anchor: str = "middle") -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def _svg(name: str, height: int, marks: Iterable[Markup | None]) -> Markup:
    return tag("svg", *marks, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=name)
