"""The table of runs as text, for a terminal and for a page alike."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxresume.tools.runs.reading import RunRow

NOTHING = "-"


class Column(NamedTuple):
    title: str
    cells: list[str]


def results(rows: Sequence[RunRow]) -> list[Column]:
    """How each run stands, and its best evaluation."""
    columns = [
        Column("state", [state(row) for row in rows]),
        Column("step", [_step(row) for row in rows]),
        Column("goodput", [_goodput(row) for row in rows]),
        Column("train loss", [NOTHING if x.loss is None else f"{x.loss:.5g}" for x in rows]),
    ]
    for metric in dict.fromkeys(row.best.metric for row in rows if row.best):
        bests = (row.best if row.best and row.best.metric == metric else None for row in rows)
        cells = [f"{best.value:.5g} at {best.step}" if best else NOTHING for best in bests]
        columns.append(Column(f"best {metric}", cells))
    return columns


def last_metrics(rows: Sequence[RunRow]) -> list[Column]:
    columns = []
    lasts = [row.last.metrics if row.last else {} for row in rows]
    for metric in sorted({name for last in lasts for name in last}, key=metric_order):
        cells = [_number(last[metric]) if metric in last else NOTHING for last in lasts]
        columns.append(Column(f"last {metric}", cells))
    return columns


def settings(rows: Sequence[RunRow]) -> list[Column]:
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    return [Column(key, [_setting(row.settings.get(key)) for row in rows]) for key in keys]


def notes(rows: Sequence[RunRow]) -> Iterator[str]:
    """The lines below the table: forks, and changes that were allowed at a resume."""
    names = {row.run: row.name for row in rows}
    for row in rows:
        if fork := row.forked_from:
            old = str(fork.get("run"))
            note = f"{row.name}: forked from {names.get(old, old)} at step {fork.get('step')}"
            skipped = ", ".join(f"{first}-{last}" for first, last in fork.get("skip_steps") or ())
            yield f"{note}, without the batches of steps {skipped}" if skipped else note
        for change in row.changes:
            before, now = _setting(change["before"]), _setting(change["now"])
            yield f"{row.name}: {change['key']} {before} -> {now} after step {change['step']}"


def state(row: RunRow) -> str:
    """The text of the state column, which is more exact than `row.state`."""
    word: str = row.state
    if row.state in ("stopped", "failed") and row.outcome:
        word = {"inherited": "forked", "recovering": "killed"}.get(row.outcome, row.outcome)
    elif row.state == "finished" and row.finished_early:
        word = "finished early"
    return f"{word}, damaged" if row.problems and row.state != "unreadable" else word


def metric_order(metric: str) -> tuple[str, bool, str]:
    """A sort key: `data.eval` before the named sets, and in each set the loss first."""
    named_set, _, name = metric.rpartition("/")
    return named_set, name != "loss", name


def _step(row: RunRow) -> str:
    if row.step is None:
        return NOTHING
    return str(row.step) if row.last_step in (None, row.step) else f"{row.step}/{row.last_step}"


def _goodput(row: RunRow) -> str:
    fraction = row.goodput.fraction if row.goodput else None
    return NOTHING if fraction is None else f"{fraction:.1%}"


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.5g}"


def _setting(value: object) -> str:
    return NOTHING if value is None else _as_in_a_config(value)


def _as_in_a_config(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{key}: {_as_in_a_config(x)}" for key, x in value.items() if x is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_in_a_config, value))}]"
    return value if isinstance(value, str) and value else json.dumps(value)
