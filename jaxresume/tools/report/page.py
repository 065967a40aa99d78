"""The report's sections, from values that have been read already."""

import importlib.resources
import time
from collections.abc import Mapping, Sequence

from jaxresume import messages
from jaxresume.run.directory import goodput
from jaxresume.run.directory.goodput import PARTS, Goodput
from jaxresume.run.directory.rows import Speed
from jaxresume.run.directory.step_record import CodeCheck
from jaxresume.run.directory.summaries import AttemptSummary, Summary
from jaxresume.tools.report import charts
from jaxresume.tools.report.curve import Curve
from jaxresume.tools.report.markup import Markup, tag
from jaxresume.tools.status import Status, own

# The policy has the browser refuse scripts and the network, whatever the page should hold.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def page(
    name: str, status: Status, surveyed: Sequence[AttemptSummary], curve: Curve, kept: Sequence[int]
) -> str:
    style = Markup((importlib.resources.files(__package__) / "style.css").read_text())
    head = tag("head", _HEAD, tag("title", f"{name}: {status.state}"), tag("style", style))
    body = tag(
        "body",
        _header(name, status),
        _figures(status, curve.usual_speed()),
        _loss(status, surveyed, curve, kept),
        _time(status.goodput, own(surveyed)),
        _recoveries(status),
        _attempts(status.attempts),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _header(name: str, status: Status) -> Markup:
    note = f"as of {_date(time.time())} UTC"
    if fork := status.forked_from:
        note = f"forked from {fork.get('run')} at step {fork.get('step')}; {note}"
    return tag("header", tag("h1", name), _badge(status.state), tag("p", note))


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
        return _section("Loss", tag("p", "No finite loss has been logged."))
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
    return _section("Loss", chart, _legend(keys, note))


def _time(spent: Goodput, surveyed: Sequence[AttemptSummary]) -> Markup | None:
    spans = goodput.timeline([one.times for one in surveyed])
    if not spans:
        return None
    parts = {part: getattr(spent, part) for part in PARTS}
    bar = (tag("i", class_=part, style=f"width:{x / spent.wall:.3%}") for part, x in parts.items())
    keys = {
        part: f"{PARTS[part]} {messages.duration(seconds)} ({seconds / spent.wall:.1%})"
        for part, seconds in parts.items()
    }
    return _section(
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
    return _section("Recoveries", tag("ol", *(tag("li", x.text) for x in status.recoveries)))


def _attempts(attempts: Sequence[Summary]) -> Markup:
    names = ("#", "Launched (UTC)", "Ran for", "Devices", "Steps", "Ending", "Checks")
    head = tag("tr", *(tag("th", name) for name in names))
    return _section("Attempts", tag("table", head, *map(_attempt, attempts)))


def _attempt(attempt: Summary) -> Markup:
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
    return tag(
        "tr",
        tag("td", attempt.number),
        tag("td", _date(attempt.launched)),
        tag("td", messages.duration(attempt.seconds)),
        tag("td", attempt.devices),
        tag("td", steps, tag("small", lost)),
        tag("td", _badge(attempt.outcome), tag("small", attempt.reason), class_="prose"),
        tag("td", _code_check(attempt.code), *checks, class_="prose"),
    )


def _code_check(check: CodeCheck | None) -> Markup | None:
    if check is None:
        return None
    return tag("div", str(check), class_="same" if check.verdict == "same" else "other")


def _section(title: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), *content)


def _legend(keys: Mapping[str, str | None], note: Markup | None = None) -> Markup:
    items = (tag("li", tag("i", class_=kind), text) for kind, text in keys.items() if text)
    return tag("ul", *items, note)


def _badge(word: str) -> Markup:
    return tag("span", word, class_="badge", data_is=word)


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))
