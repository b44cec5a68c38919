"""Commands that build and maintain the lake."""

import typer

commands = typer.Typer()
