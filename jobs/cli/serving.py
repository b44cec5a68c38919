"""Commands that export and score."""

import typer

commands = typer.Typer()
