"""The report's sections, from values that have been read already."""

from collections.abc import Mapping, Sequence

from jaxresume import messages
from jaxresume.run.directory import goodput
from jaxresume.run.directory.goodput import PARTS, Goodput
from jaxresume.run.directory.rows import Speed
from jaxresume.run.directory.step_record import CodeCheck
from jaxresume.run.directory.summaries import AttemptSummary, Summary
from jaxresume.tools.report import charts, parts, series
from jaxresume.tools.report.curve import Curve
from jaxresume.tools.report.markup import Markup, tag
from jaxresume.tools.report.parts import badge, cell, date, section
from jaxresume.tools.report.series import Series
from jaxresume.tools.report.traces import Sample
from jaxresume.tools.runs.table import metric_order
from jaxresume.tools.status import Status, own


def page(
    name: str,
    status: Status,
    surveyed: Sequence[AttemptSummary],
    curve: Curve,
    kept: Sequence[int],
    metrics: Mapping[str, Sequence[Sample]],
) -> str:
    return parts.document(
        f"{name}: {status.state}",
        _header(name, status),
        _figures(status, curve.usual_speed()),
        _loss(status, surveyed, curve, kept),
        _evaluations(metrics, status.step),
        _time(status.goodput, own(surveyed)),
        _recoveries(status),
        _attempts(status.attempts),
        more_style=series.style_for_picking(len(metrics)),
    )


def _header(name: str, status: Status) -> Markup:
    note = parts.as_of_now()
    if fork := status.forked_from:
        note = f"forked from {fork.get('run')} at step {fork.get('step')}; {note}"
    return tag("header", tag("h1", name), badge(status.state), tag("p", note))


def _figures(status: Status, speed: Speed | None) -> Markup:
    fraction, newest = status.goodput.fraction, status.checkpoint_step
    checks = [check for attempt in status.attempts for check in attempt.replays]
    replayed = sum(check.last - check.first + 1 for check in checks)
    same = sum(check.last - check.first + 1 for check in checks if check.verdict == "identical")
    limit = "" if status.last_step is None else f" of {status.last_step:,}"
    figures = {
        "Step": f"{status.step:,}{limit}",
        "Last loss": "none" if status.loss is None else f"{status.loss:.5g}",
        "Newest checkpoint": "none" if newest is None else f"step {newest:,}",
        "Goodput": "none yet" if fraction is None else f"{fraction:.1%}",
        "Replayed steps identical": f"{same:,} of {replayed:,}" if checks else "none replayed",
    }
    edits = [x for x in status.attempts if x.code and x.code.is_change and not _is_undone(x)]
    if edits:
        steps = sorted({attempt.from_step for attempt in edits})
        figures["Code changed"] = "after step " + ", ".join(f"{step:,}" for step in steps)
    if speed:
        figures["Speed (median)"] = messages.speed(*speed)
    return tag("dl", *(tag("div", tag("dt", key), tag("dd", x)) for key, x in figures.items()))


def _loss(
    status: Status, surveyed: Sequence[AttemptSummary], curve: Curve, kept: Sequence[int]
) -> Markup:
    if not curve.extremes and not curve.evaluations:
        return section("Loss", tag("p", "No finite loss has been logged."))
    saved = [step for one in surveyed for step in one.saved_steps]
    width = curve.steps_per_column
    keys = {
        "loss": f"mean of {width:,} steps" if width > 1 else "training",
        "range": "lowest to highest" if width > 1 else None,
        "score": "evaluation" if curve.evaluations else None,
        "bad": "not finite" if curve.not_finite else None,
        "save": "saved",
        "kept": "checkpoint kept",
        "restart": "restart" if len(surveyed) > 1 else None,
    }
    chart = charts.loss_chart(curve, status.step, saved, kept, status.attempts[1:])
    peak = max(curve.extremes, key=lambda point: point.loss, default=None)
    note = tag("li", f"highest: {peak.loss:.5g} at step {peak.step:,}") if peak else None
    return section("Loss", chart, _legend(keys, note))


def _evaluations(metrics: Mapping[str, Sequence[Sample]], last_step: int) -> Markup | None:
    """A chart for each metric, with a line for each set. `code/loss` is the loss of a set."""
    if metrics.keys() <= {"loss"}:  # That one is drawn with the training loss.
        return None
    names = [metric.rpartition("/") for metric in sorted(metrics, key=metric_order)]
    sets = list(dict.fromkeys(named_set for named_set, _, _ in names))
    labels = [named_set or "evaluation data" for named_set in sets]
    by_metric: dict[str, list[Series]] = {}
    for named_set, slash, metric in names:
        number = sets.index(named_set)
        values = [(one.step, one.value) for one in metrics[named_set + slash + metric]]
        by_metric.setdefault(metric, []).append(Series(labels[number], number, values))
    legend = series.legend(enumerate(labels)) if sets != [""] else None
    return section("Evaluations", legend, series.small_charts(by_metric, "step", last_step))


def _time(spent: Goodput, surveyed: Sequence[AttemptSummary]) -> Markup | None:
    spans = goodput.timeline([one.times for one in surveyed])
    if not spans:
        return None
    times = {part: getattr(spent, part) for part in PARTS}
    bar = (tag("i", class_=part, style=f"width:{x / spent.wall:.3%}") for part, x in times.items())
    keys = {
        part: f"{PARTS[part]} {messages.duration(seconds)} ({seconds / spent.wall:.1%})"
        for part, seconds in times.items()
    }
    return section(
        f"Where {messages.duration(spent.wall)} went",
        charts.timeline_chart(spans, [one.summary for one in surveyed]),
        tag("div", *bar, class_="bar"),
        _legend(keys),
    )


def _is_undone(attempt: Summary) -> bool:
    """Whether later attempts have made all of its steps again."""
    return 0 < attempt.superseded_steps == attempt.to_step - attempt.from_step


def _recoveries(status: Status) -> Markup | None:
    if not status.recoveries:
        return None
    return section("Recoveries", tag("ol", *(tag("li", x.text) for x in status.recoveries)))


def _attempts(attempts: Sequence[Summary]) -> Markup:
    titles = ("#", "Launched (UTC)", "Ran for", "Devices", "Steps", "Ending", "Checks")
    rows = (
        [
            cell(title, *content, prose=title in ("Ending", "Checks"))
            for title, content in zip(titles, _attempt(attempt), strict=True)
        ]
        for attempt in attempts
    )
    return section("Attempts", parts.table(titles, rows))


def _attempt(attempt: Summary) -> list[list[object]]:
    ran = attempt.to_step > attempt.from_step
    lost = f"{attempt.superseded_steps:,} superseded" if attempt.superseded_steps else ""
    checks = (
        tag(
            "div",
            f"{messages.steps(check.first, check.last)}: {check.verdict}",
            class_="same" if check.verdict == "identical" else "other",
        )
        for check in attempt.replays
    )
    steps = f"{attempt.from_step + 1:,}-{attempt.to_step:,}" if ran else "none"
    return [
        [attempt.number],
        [date(attempt.launched)],
        [messages.duration(attempt.seconds)],
        [attempt.devices],
        [steps, tag("small", lost)],
        [badge(attempt.outcome), tag("small", attempt.reason)],
        [_code_check(attempt.code), *checks],
    ]


def _code_check(check: CodeCheck | None) -> Markup | None:
    if check is None:
        return None
    return tag("div", str(check), class_="same" if check.verdict == "same" else "other")


def _legend(keys: Mapping[str, str | None], note: Markup | None = None) -> Markup:
    items = (tag("li", tag("i", class_=kind), text) for kind, text in keys.items() if text)
    return tag("ul", *items, note)
