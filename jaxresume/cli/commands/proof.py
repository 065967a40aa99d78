"""Commands that show whether a resume is exact, and that go back in a run."""

import typer

app = typer.Typer()
