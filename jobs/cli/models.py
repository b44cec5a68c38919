"""Commands that train and judge models."""

import typer

commands = typer.Typer()
