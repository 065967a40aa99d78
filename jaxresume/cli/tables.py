"""What `status`, `history`, `save` and `stop` print."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxresume import messages
from jaxresume.cli.options import printable
from jaxresume.run.directory.goodput import PARTS, Goodput
from jaxresume.run.directory.summaries import Summary
from jaxresume.tools.requests import Answer
from jaxresume.tools.status import Status


def history(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield f"{'step':>8} {'epoch':>5} {'examples':>11}  {'batch':16} {'loss':>11}"
    for row in rows:
        notes = ["skipped"] if row["skipped"] else []
        if "speed" in row:
            notes.append(messages.speed(**row["speed"]))
        if "epoch_loss" in row:
            notes.append(f"epoch mean {row['epoch_loss']:.5g}")
        if "eval" in row:
            notes.append(f"evaluation: {printable(messages.metrics(row['eval']))}")
        loss = "-" if row["loss"] is None else f"{row['loss']:.6g}"
        line = f"{row['step']:8} {row['epoch']:5} {row['examples']:11}  {row['batch']} {loss:>11}"
        yield f"{line}  {'; '.join(notes)}".rstrip()


def answer(given: Answer) -> Iterator[str]:
    if given.step is None and given.outcome is None:
        yield f"asked attempt {given.attempt}"
        return
    saved = "nothing was saved yet" if given.step is None else f"saved step {given.step}"
    yield f"{given.outcome}; {saved}" if given.outcome else saved


def status(run: Status) -> Iterator[str]:
    facts = [("run", run.run), ("state", _state(run)), ("progress", _progress(run))]
    if fork := run.forked_from:
        facts.insert(1, ("forked from", f"{fork.get('run')} at step {fork.get('step')}"))
    if latest := run.evaluation:
        facts.append(("evaluation", f"step {latest.step}: {messages.metrics(latest.metrics)}"))
    facts.append(("checkpoint", _checkpoint(run)))
    if every := run.interval:
        chosen = " (auto)" if every.auto else ""
        facts.append(("interval", f"{messages.duration(every.seconds)}{chosen}: {every.why}"))
    facts.append(("goodput", _goodput(run.goodput)))
    yield from columns(facts)
    if run.attempts:
        yield ""
        head = ("attempt", "launched", "ran for", "devices", "steps", "ending")
        yield from columns([head, *map(_attempt, run.attempts)])
    for attempt in run.attempts:
        if attempt.code and attempt.code.verdict != "same":
            resumed = f"attempt {attempt.number} resumed from step {attempt.from_step}"
            yield printable(f"{resumed}; {attempt.code}")
        for check in attempt.replays:
            steps = messages.steps(check.first, check.last)
            yield printable(f"attempt {attempt.number} ran {steps} again: {check.verdict}")
    for number, recovery in enumerate(run.recoveries, 1):
        yield printable(f"recovery {number}: {recovery.text}")


def columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _state(run: Status) -> str:
    if run.state == "alive":
        return f"alive ({run.holder if run.outcome == 'alive' else 'starting'})"
    return run.state if run.outcome in (None, run.state) else f"{run.state} ({run.outcome})"


def _progress(run: Status) -> str:
    limit = f" of {run.last_step} ({100 * run.step // run.last_step}%)" if run.last_step else ""
    epoch = "" if run.epoch is None else f", epoch {run.epoch}"
    loss = "" if run.loss is None else f", loss {run.loss:.5g}"
    return f"step {run.step}{limit}{epoch}{loss}"


def _checkpoint(run: Status) -> str:
    if run.checkpoint_step is None:
        return "none"
    age = "" if run.checkpoint_age is None else f", {messages.duration(run.checkpoint_age)} old"
    behind = run.step - run.checkpoint_step
    unsaved = f"; {messages.steps(run.checkpoint_step + 1, run.step)} unsaved" if behind > 0 else ""
    return f"step {run.checkpoint_step}{age}{unsaved}"


def _goodput(spent: Goodput) -> str:
    if spent.fraction is None:
        return "no time spent yet"
    parts = (f"{name} {messages.duration(getattr(spent, part))}" for part, name in PARTS.items())
    return f"{spent.fraction:.1%} of {messages.duration(spent.wall)}: {', '.join(parts)}"


def _attempt(attempt: Summary) -> tuple[str, ...]:
    ran = attempt.to_step > attempt.from_step
    lost = f" ({attempt.superseded_steps} superseded)" if attempt.superseded_steps else ""
    return (
        str(attempt.number),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.launched)),
        messages.duration(attempt.seconds),
        attempt.devices,
        f"{attempt.from_step + 1}-{attempt.to_step}{lost}" if ran else "none",
        f"{attempt.outcome}: {attempt.reason}" if attempt.reason else attempt.outcome,
    )
