"""Contenders take turns, so that a machine's changing mood falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """One round more is run first, to warm up."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def spread(values: Sequence[float]) -> str:
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    digits = ",.0f" if middle >= 100 else ".3g"
    return f"{middle:{digits}} ({low:{digits}} to {high:{digits}})"


def report(title: str, unit: str, results: Mapping[str, list[float]], *targets: str) -> None:
    """The first contender over each of the others, round by round. Targets go in their order."""
    (name, ours), *others = results.items()
    print(f"\n{title}\n  {name:34}{spread(ours)} {unit}")
    wanted = list(targets) + [""] * len(others)
    for (name, theirs), target in zip(others, wanted, strict=False):
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(f"  {name:34}{spread(theirs)} {unit}")
        print(
            f"  {'  ratio':34}{spread(ratios)}{_verdict(statistics.median(ratios), target)}",
            flush=True,
        )


def _verdict(ratio: float, target: str) -> str:
    if not target:
        return ""
    sign, bound = target.split()
    holds = ratio >= float(bound) if sign == ">=" else ratio <= float(bound)
    return f"  target {target}: {'holds' if holds else 'MISSED'}"
