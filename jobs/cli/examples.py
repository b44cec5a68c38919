"""Commands that show examples."""

import typer

commands = typer.Typer()
