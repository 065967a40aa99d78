"""Commands for any Orbax checkpoint."""

from typing import Annotated

import typer

from jaxresume.cli import checkpoint_tables as tables
from jaxresume.cli.options import Json, show, stay_on_cpu
from jaxresume.errors import Refused

app = typer.Typer()

_PATH = "A run, a folder of steps or one step."
_STEP = "A number, latest, best, min:METRIC or max:METRIC."

CheckpointPath = Annotated[str, typer.Argument(metavar="PATH", help=_PATH)]
StepOption = Annotated[str, typer.Option("--step", metavar="STEP", help=_STEP)]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="SUBTREE", help="Use only this subtree, such as params. Repeatable."),
]


@app.command()
def checkpoints(path: CheckpointPath, as_json: Json = False) -> None:
    """List checkpoints, with why each was saved and is kept."""
    stay_on_cpu()
    from jaxresume.run.checkpoints import checkpoints

    show(checkpoints(path), as_json, tables.checkpoints)


@app.command()
def inspect(
    path: CheckpointPath,
    step: StepOption = "latest",
    only: Only = None,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the values, and show their statistics.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's tree and its iterator state."""
    stay_on_cpu()
    from jaxresume.tools.inspect import inspect

    show(inspect(path, step, only=only, statistics=stats), as_json, tables.inspection)


@app.command()
def verify(
    path: CheckpointPath,
    step: Annotated[
        str | None, typer.Option("--step", metavar="STEP", help=f"{_STEP} By default, all steps.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check checkpoints for damage. Exit 1 if there is any."""
    stay_on_cpu()
    from jaxresume.tools.verify import verify

    result = verify(path, step)
    show(result, as_json, tables.verification)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_PATH)],
    b: Annotated[
        str, typer.Argument(metavar="B", help="The path to compare with. It may be A again.")
    ],
    step: Annotated[
        list[str] | None,
        typer.Option(
            "--step", metavar="STEP", help=f"{_STEP} Give it twice for different steps of A and B."
        ),
    ] = None,
    only: Only = None,
    as_json: Json = False,
) -> None:
    """Show which leaves differ. Exit 1 if any do."""
    steps = step or ["latest"]
    if len(steps) > 2:
        raise Refused("Give --step once for both checkpoints, or once for each.")
    stay_on_cpu()
    from jaxresume.tools.diff import diff

    result = diff(a, b, steps[0], steps[-1], only=only)
    show(result, as_json, tables.diff)
    raise typer.Exit(1 if result.differences else 0)


@app.command()
def restore(
    path: CheckpointPath,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="A .safetensors or .npz file, or an Orbax folder.")
    ],
    step: StepOption = "latest",
    only: Only = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype", metavar="DTYPE", help="Cast floats to this type, such as bfloat16."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE if it exists.")
    ] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Write a gpt or a llama as a Hugging Face model.")
    ] = False,
    peft: Annotated[
        bool, typer.Option("--peft", help="Write only the LoRA adapters, for peft to load.")
    ] = False,
    task: Annotated[
        str | None,
        typer.Option(
            "--task",
            metavar="FILE:NAME",
            help="Your jr.Family, whose code writes --transformers or --peft.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint's state, or a part of it, to a file."""
    stay_on_cpu()
    from jaxresume.tools.export import export

    result = export(
        path,
        out,
        step,
        only=only,
        dtype=dtype,
        overwrite=overwrite,
        transformers=transformers,
        peft=peft,
        task=task,
    )
    show(result, as_json, tables.export)
