"""A history of any length, thinned to what a chart can show without losing a spike."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from jaxresume.run.directory.rows import Row, Speed

COLUMNS = 800


class Point(NamedTuple):
    step: float
    loss: float


@dataclass(frozen=True)
class Curve:
    steps_per_column: int
    extremes: list[Point]  # each column's lowest and highest loss, in step order
    means: list[Point]
    evaluations: list[Point]  # thinned like the extremes
    not_finite: list[int]  # each column's first step that was skipped or has no loss
    speeds: list[Speed]  # each column's last

    def usual_speed(self) -> Speed | None:
        """The median speed, so that a slow start does not count."""
        by_rate = sorted(self.speeds, key=lambda speed: speed.examples_per_second)
        return by_rate[len(by_rate) // 2] if by_rate else None


def thin(rows: Iterable[Row], last_step: int, columns: int = COLUMNS) -> Curve:
    width = max(1, math.ceil(last_step / columns))
    curve = Curve(width, [], [], [], [], [])
    for _, column in itertools.groupby(rows, key=lambda row: (row.step - 1) // width):
        _add_column(curve, column)
    if not curve.extremes:  # A loop that logs no loss must not be marked as not finite.
        curve.not_finite.clear()
    return curve


def _add_column(curve: Curve, rows: Iterable[Row]) -> None:
    # One pass that keeps no row: a list of rows makes Python's garbage collector slow.
    losses, scores, bad_steps, speed = [], [], [], None
    for row in rows:
        if row.loss is not None:
            losses.append((row.loss, row.step))
        if row.skipped or row.loss is None:
            bad_steps.append(row.step)
        if row.evaluation and (score := row.evaluation.metrics.get("loss")) is not None:
            scores.append((score, row.step))
        speed = row.speed or speed
    curve.extremes.extend(_extremes(losses))
    curve.evaluations.extend(_extremes(scores))
    curve.not_finite.extend(bad_steps[:1])
    if losses:
        mean = sum(loss / len(losses) for loss, _ in losses)
        curve.means.append(Point((losses[0][1] + losses[-1][1]) / 2, mean))
    if speed:
        curve.speeds.append(speed)


def _extremes(losses: list[tuple[float, int]]) -> list[Point]:
    ends = {min(losses), max(losses)} if losses else set()
    return sorted(Point(step, loss) for loss, step in ends)
