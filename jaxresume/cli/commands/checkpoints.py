"""Commands for any Orbax checkpoint."""

from typing import Annotated

import typer

from jaxresume.cli import checkpoint_tables as tables
from jaxresume.cli.options import Json, show, stay_on_cpu
from jaxresume.errors import Refused

app = typer.Typer()

_PATH = "A run, a folder of steps or one step."
_STEP = "A number, latest, best, min:METRIC or max:METRIC."

Place = Annotated[str, typer.Argument(metavar="PATH", help=_PATH)]
StepOption = Annotated[str, typer.Option("--step", metavar="STEP", help=_STEP)]
Only = Annotated[
    list[str] | None, typer.Option(metavar="SUBTREE", help="Such as params. May be repeated.")
]


@app.command()
def checkpoints(path: Place, as_json: Json = False) -> None:
    """List checkpoints, with why each was saved and is kept."""
    stay_on_cpu()
    from jaxresume.run.checkpoints import checkpoints

    show(checkpoints(path), as_json, tables.checkpoints)


@app.command()
def inspect(
    path: Place,
    step: StepOption = "latest",
    only: Only = None,
    stats: Annotated[bool, typer.Option("--stats", help="Also read the values.")] = False,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's tree and its iterator state."""
    stay_on_cpu()
    from jaxresume.tools.inspect import inspect

    show(inspect(path, step, only=only, statistics=stats), as_json, tables.inspection)


@app.command()
def verify(
    path: Place,
    step: Annotated[
        str | None, typer.Option("--step", metavar="STEP", help=f"{_STEP} By default, all.")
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
    b: Annotated[str, typer.Argument(metavar="B", help="Another, or the same.")],
    step: Annotated[
        list[str] | None,
        typer.Option("--step", metavar="STEP", help=f"{_STEP} Once for both, or once for each."),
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
    path: Place,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="A .safetensors or .npz file, or an Orbax folder.")
    ],
    step: StepOption = "latest",
    only: Only = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Cast floats, say to bfloat16.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Write a gpt or a llama as a Hugging Face model.")
    ] = False,
    peft: Annotated[
        bool, typer.Option("--peft", help="Write only the LoRA adapters, for peft to load.")
    ] = False,
    task: Annotated[
        str | None,
        typer.Option("--task", metavar="FILE:NAME", help="Run your own task's export for either."),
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
