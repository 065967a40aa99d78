"""The page of many runs, from values that have been read already."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from jaxresume.tools.report import parts, series
from jaxresume.tools.report.markup import Markup, tag
from jaxresume.tools.report.parts import section
from jaxresume.tools.report.series import Series
from jaxresume.tools.report.traces import Sample, Trace
from jaxresume.tools.runs import table
from jaxresume.tools.runs.reading import RunRow
from jaxresume.tools.runs.table import Column

Runs = Sequence[tuple[RunRow, Trace]]
Unit = Literal["step", "example"]

# Examples a step differ a little between runs of one batch size, by an epoch's short last batch.
_OTHER_BATCH = 1.2
_FEWEST_FOR_A_CLOSER_LOOK = 20
_PROSE = 20


def page(runs: Runs) -> str:
    rows = [row for row, _ in runs]
    title = f"{len(rows)} runs" if len(rows) > 1 else "1 run"
    units: list[Unit] = ["step", "example"] if _batches_differ(runs) else ["step"]
    notes = [tag("p", note) for note in table.notes(rows)]
    return parts.document(
        title,
        tag("header", tag("h1", title), tag("p", parts.as_of_now())),
        _problems(rows),
        _switch() if len(units) > 1 else None,
        *(tag("div", *_charts(runs, unit), class_=f"by-{unit}") for unit in units),
        section("Runs", _table(rows, table.results(rows))),
        section("Settings that differ", _table(rows, table.settings(rows)), *notes),
        section("Last evaluation", _table(rows, table.last_metrics(rows))),
        more_style=series.style_for_picking(len(rows)),
    )


def _batches_differ(runs: Runs) -> bool:
    sizes = [trace.examples / row.step for row, trace in runs if row.step and trace.examples]
    is_a_setting = any(key.startswith("data.batch_") for row, _ in runs for key in row.settings)
    return bool(sizes) and (is_a_setting or max(sizes) > _OTHER_BATCH * min(sizes))


def _switch() -> Markup:
    choices = (
        Markup(f'<label><input type="radio" name="unit" id="{unit}"{more}> {unit}s</label>')
        for unit, more in (("step", " checked"), ("example", ""))
    )
    return tag("fieldset", "Compare by", *choices)


def _problems(rows: Sequence[RunRow]) -> Markup | None:
    items = [tag("li", f"{row.name}: {text}") for row in rows for text in row.problems]
    return section("Problems", tag("ol", *items)) if items else None


def _charts(runs: Runs, unit: Unit) -> Iterator[Markup]:
    end = max((row.step or 0) if unit == "step" else trace.examples for row, trace in runs)
    if losses := _lines(runs, None, unit):
        width = max(trace.steps_per_column for _, trace in runs)
        yield section(
            f"Training loss by {unit}",
            _legend(losses),
            series.chart("loss", losses, unit, end, 300),
            *_closer_look(losses, unit, end),
            tag("p", f"Each point is the mean of up to {width:,} steps.") if width > 1 else None,
        )
    else:
        yield section("Training loss", tag("p", "No loss has been logged."))
    names = sorted({name for _, trace in runs for name in trace.metrics}, key=table.metric_order)
    if by_metric := {name: _lines(runs, name, unit) for name in names}:
        legend = _legend([one for lines in by_metric.values() for one in lines])
        yield section(f"Evaluations by {unit}", legend, series.small_charts(by_metric, unit, end))


def _closer_look(lines: Sequence[Series], unit: Unit, end: float) -> Iterator[Markup]:
    """A second chart, of the last three quarters of training."""
    # The early fall takes most of the first chart's height, but runs are compared by their ends.
    start = end // 4
    if max(len(one.since(start).finite) for one in lines) >= _FEWEST_FOR_A_CLOSER_LOOK:
        yield tag("h3", f"From {unit} {start:,.0f} on")
        yield series.chart("loss", lines, unit, end, 260, start)


def _lines(runs: Runs, metric: str | None, unit: Unit) -> list[Series]:
    """A line for each run that has the metric. None stands for the training loss."""
    samples = {
        row.run: trace.losses if metric is None else trace.metrics.get(metric, [])
        for row, trace in runs
    }
    lines = []
    for number, (row, _) in enumerate(runs):
        own, fork = samples[row.run], row.forked_from or {}
        if old := samples.get(str(fork.get("run"))):
            own = _since_it_parted(own, old, fork.get("step", 0))
        if own:
            lines.append(Series(row.name, number, [(getattr(x, unit), x.value) for x in own]))
    return lines


def _since_it_parted(fork: list[Sample], old: Sequence[Sample], step: int) -> list[Sample]:
    """A fork's samples from the fork's step on, so that its line does not hide the old run's."""
    if old[-1].step < step:  # That run has since gone back, or was started anew.
        return fork
    return fork[max(0, sum(sample.step <= step for sample in fork) - 1) :]


def _legend(lines: Sequence[Series]) -> Markup:
    return series.legend(sorted({(one.number, one.name) for one in lines}))


def _table(rows: Sequence[RunRow], columns: Sequence[Column]) -> Markup:
    if not columns:
        return tag("p", "None.")
    body = (
        [_name(row, number), *(_cell(column, number) for column in columns)]
        for number, row in enumerate(rows)
    )
    return parts.table(["run", *(_breakable(column.title) for column in columns)], body)


def _name(row: RunRow, number: int) -> Markup:
    name = tag("span", series.key(number), row.name, class_="named", title=row.run)
    return parts.cell("", name, prose=len(row.name) > _PROSE)


def _cell(column: Column, index: int) -> Markup:
    text = column.cells[index]
    if column.title == "state":
        return parts.cell(column.title, parts.badge(text))
    return parts.cell(column.title, text, prose=len(text) > _PROSE)


def _breakable(title: str) -> Markup:
    pieces = re.split("(?<=[./])", title)
    return tag("span", *(x for piece in pieces for x in (piece, Markup("<wbr>"))))
