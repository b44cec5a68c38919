"""Answers for programs. With `--json`, standard output holds one JSON object whatever happens."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ctxunits.schemas.errors import ConfigError, CtxunitsError

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, also on failure.")]


class JsonCommand(TyperCommand):
    """A command that takes `--json`, and then answers a wrong option in JSON too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if as_json and hasattr(error, "format_message"):
                _print({}, ConfigError(error.format_message()))
            raise


@contextmanager
def answering(as_json: bool) -> Iterator[dict[str, Any]]:
    """Yields a dict to fill. With `as_json`, it is printed at the end, along with any error."""
    answer: dict[str, Any] = {}
    if not as_json:
        yield answer
        return
    try:
        with output_to_stderr():
            yield answer
    except Exception as error:
        _print(answer, error)
        raise
    _print(answer, None)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keeps standard output clear of what libraries print, and children such as Spark's JVM."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _print(answer: dict[str, Any], error: Exception | None) -> None:
    from pydantic_core import to_jsonable_python

    failure = None
    if isinstance(error, CtxunitsError):
        failure = {"message": str(error), "exit_code": error.exit_code}
    elif error is not None:
        failure = {"message": repr(error), "exit_code": CtxunitsError.exit_code}
    plain = to_jsonable_python(answer | {"error": failure}, inf_nan_mode="null", bytes_mode="hex")
    print(json.dumps(plain, indent=1))
