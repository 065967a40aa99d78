"""Reports as plain columns."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxresume import messages


def history(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield f"{'step':>8} {'epoch':>5} {'examples':>11}  {'batch':16} {'loss':>11}"
    for row in rows:
        notes = ["skipped"] * row["skipped"]
        if "epoch_loss" in row:
            notes.append(f"epoch mean {row['epoch_loss']:.5g}")
        if "eval" in row:
            notes.append(f"evaluation: {messages.metrics(row['eval'])}")
        loss = "-" if row["loss"] is None else f"{row['loss']:.6g}"
        line = f"{row['step']:8} {row['epoch']:5} {row['examples']:11}  {row['batch']} {loss:>11}"
        yield f"{line}  {'; '.join(notes)}".rstrip()
