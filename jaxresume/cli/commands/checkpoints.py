"""Commands for any Orbax checkpoint."""

import typer

app = typer.Typer()
