"""Commands that run the model of a checkpoint. They run the task's code."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from jaxresume.cli.commands.checkpoints import StepOption
from jaxresume.cli.options import Json, MovedPaths, RunPath, printable, show
from jaxresume.messages import log, show_by_default

if TYPE_CHECKING:
    from jaxresume.tools.trying.evaluate import Evaluated

app = typer.Typer()


@app.command("eval")
def evaluate(
    run: RunPath,
    overrides: MovedPaths = None,
    step: StepOption = "latest",
    data: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Use this data, not the run's evaluation data."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Evaluate a checkpoint. This runs the task's code."""
    # Turn SIGTERM into an exception, so that the processes that simulate hosts are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with _running_the_task():
        from jaxresume.tools.trying.like_the_run import evaluate_like_the_run

        result = evaluate_like_the_run(run, step, data, overrides or [])
    for warning in result.warnings:
        log.warning(warning)
    show(result, as_json, _evaluated)


def _evaluated(result: "Evaluated") -> Iterator[str]:
    width = max(map(len, ["step", *result.metrics]))
    for name, value in {"step": result.step, **result.metrics}.items():
        yield printable(f"{name:{width}}  {'not finite' if value is None else value}")


@app.command()
def sample(
    run: RunPath,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    overrides: MovedPaths = None,
    step: StepOption = "latest",
    chat: Annotated[
        bool,
        typer.Option("--chat", help="Put the prompt in the chat template, as a user's message."),
    ] = False,
    temperature: Annotated[
        float | None,
        typer.Option(metavar="T", help="0 is greedy. By default 0.8, or 0 with --chat."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The limit on new tokens; by default 256.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The random seed; by default 0.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Needed if the run's data has no tokenizer or no chat template."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Generate text from a checkpoint. This runs the task's code."""
    with _running_the_task():
        from jaxresume.tools.trying.sample import Options, sample

        options = Options(chat or None, temperature, max_tokens, seed, tokenizer)
        result = sample(run, prompt, step, overrides or [], options)
    show(result, as_json, lambda result: [printable(result.text)])


@contextlib.contextmanager
def _running_the_task() -> Iterator[None]:
    show_by_default(first_host=True)
    # JAX would ask for most of a GPU's memory, which a live run may hold.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with contextlib.redirect_stdout(sys.stderr):  # What a task prints must not mix with the result.
        yield
