"""Commands that report on quality."""

import typer

commands = typer.Typer()
