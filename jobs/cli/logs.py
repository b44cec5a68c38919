"""Commands that map logs."""

import typer

commands = typer.Typer()
