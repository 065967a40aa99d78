"""The loss curve and the timeline of attempts, as SVG."""

import math
from collections.abc import Iterable, Iterator, Sequence

from jaxresume import messages
from jaxresume.run.directory.goodput import PARTS, Span
from jaxresume.run.directory.summaries import Summary
from jaxresume.tools.report import drawing
from jaxresume.tools.report.curve import Curve, Point
from jaxresume.tools.report.drawing import LEFT, RIGHT, WIDTH, Axis, dot, rule, share
from jaxresume.tools.report.markup import Markup, tag

_TOP, _BOTTOM = 22, 250
_LANE = 22
_MOST_DOTS = 60
_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def loss_chart(
    curve: Curve,
    last_step: int,
    saved: Iterable[int],
    kept: Iterable[int],
    restarts: Sequence[Summary],
) -> Markup:
    x = Axis(0, max(1, last_step), LEFT, RIGHT)
    losses = [point.loss for point in (*curve.extremes, *curve.evaluations)]
    y = drawing.value_axis(losses, _TOP, _BOTTOM)
    thinned = curve.steps_per_column > 1
    marks = [
        *drawing.value_grid(y),
        *drawing.count_labels(x, _BOTTOM + 34),
        rule("axis", LEFT, _BOTTOM, RIGHT, _BOTTOM),
        *_restarts(restarts, x),
        _line("range" if thinned else "loss", curve.extremes, x, y),
        _line("loss", curve.means, x, y) if thinned else None,
        *_evaluations(curve.evaluations, x, y),
        *(dot("bad", x(step), _TOP, f"step {step}: not finite") for step in curve.not_finite),
        *(rule("save", at, _BOTTOM + 5, at, _BOTTOM + 15) for at in {round(x(s)) for s in saved}),
        *(dot("kept", x(s), _BOTTOM + 10, f"checkpoint {s}") for s in kept if s <= last_step),
    ]
    return drawing.chart("Loss by step", _BOTTOM + 42, marks)


def timeline_chart(spans: Sequence[Span], attempts: Sequence[Summary]) -> Markup:
    wall, bottom = spans[-1].end, _LANE * len(attempts) + 4
    x = Axis(0, wall, LEFT, RIGHT)
    name, unit = next((pair for pair in _TIME_UNITS if wall >= 3 * pair[1]), _TIME_UNITS[-1])
    marks = [
        *(rule("grid", x(tick), 0, x(tick), bottom) for tick in x.ticks(unit)),
        *drawing.tick_labels(x, x.ticks(unit), bottom + 15, lambda at: f"{at / unit:g}{name}"),
        *(
            drawing.side_label(f"#{attempt.number}", _LANE * lane + 16)
            for lane, attempt in enumerate(attempts)
        ),
    ]
    for span in _visible(spans, least=wall / WIDTH):
        inset = 6 if span.part == "downtime" else 0
        marks.append(
            tag(
                "rect",
                tag("title", f"{PARTS[span.part]}: {messages.duration(span.end - span.start)}"),
                class_=span.part,
                x=share(x(span.start)),
                y=_LANE * span.attempt + 4 + inset,
                width=share(max(0.5, x(span.end) - x(span.start))),
                height=16 - 2 * inset,
            )
        )
    return drawing.chart("Attempts over time", bottom + 22, marks)


def _visible(spans: Sequence[Span], least: float) -> list[Span]:
    """Merge each save that is too short to see into the span before it."""
    merged: list[Span] = []
    for span in spans:
        last = merged[-1] if merged and merged[-1].attempt == span.attempt else None
        unseen = span.part == "saves" and span.end - span.start < least
        if last and (unseen or last.part == span.part):
            merged[-1] = Span(last.attempt, last.part, last.start, span.end)
        else:
            merged.append(span)
    return merged


def _restarts(restarts: Sequence[Summary], x: Axis) -> Iterator[Markup]:
    labelled = labelled_when_narrow = -math.inf
    for attempt in sorted(restarts, key=lambda attempt: (attempt.from_step, -attempt.number)):
        at = x(attempt.from_step)
        if at > RIGHT:  # The run has since fallen back to an earlier checkpoint.
            return
        hint = f"attempt {attempt.number} began after step {attempt.from_step}"
        yield rule("restart", at, _TOP - 4, at, _BOTTOM, hint)
        if at - labelled > 45:
            minor, labelled = at - labelled_when_narrow < 130, at
            labelled_when_narrow = labelled_when_narrow if minor else at
            yield drawing.label(f"#{attempt.number}", at, _TOP - 9, minor=minor)


def _evaluations(points: Sequence[Point], x: Axis, y: Axis) -> Iterator[Markup]:
    if len(points) > _MOST_DOTS:
        yield _line("scores", points, x, y)
        return
    for step, loss in points:
        yield dot("score", x(step), y(loss), f"step {step}: evaluation loss {loss:.5g}")


def _line(kind: str, points: Sequence[Point], x: Axis, y: Axis) -> Markup:
    return drawing.line(kind, ((x(step), y(loss)) for step, loss in points))
