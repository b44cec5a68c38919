"""Great Expectations, in a child process.

Its import takes seconds of pure Python. In a child it overlaps with a build and never holds the
build's interpreter lock. The child serves every later build of its parent, and ends with it.
"""

import atexit
import gc
import importlib.util
import os
import pickle
import subprocess
import sys
import threading
from functools import cache
from typing import IO, Any, cast

from ctxunits.schemas.errors import CtxunitsError

Json = dict[str, Any]

# Back ends that Great Expectations imports if it finds them. Only its pandas one is used.
_UNUSED = ("pyspark", "sqlalchemy", "boto3", "botocore", "google", "azure", "IPython", "grpc")


class ExpectationError(Exception):
    """An expectation is unknown or cannot run. The arguments are its `meta` and the cause."""


class Validator:
    def __init__(self) -> None:
        environment = {
            "GX_ANALYTICS_ENABLED": "false",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | environment,
        )
        self._lock = threading.Lock()
        atexit.register(self.close)

    def validate(
        self, name: str, table: Any, expectations: list[Json], list_rows: bool = False
    ) -> Json:
        """The standard result of a suite on `table`: a dict of columns, or an Arrow table."""
        with self._lock:
            try:
                _send(cast(IO[bytes], self._child.stdin), (name, table, expectations, list_rows))
                kind, answer = pickle.load(cast(IO[bytes], self._child.stdout))
            except (EOFError, BrokenPipeError):
                kind, answer = "failed", f"its process ended with status {self._child.wait()}"
            except BaseException:
                self.close()  # or the next question would get this one's answer
                raise
        if kind == "refused":
            raise ExpectationError(*answer)
        if kind == "failed":
            raise CtxunitsError(f"Great Expectations could not run: {answer}")
        return cast(Json, answer)

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def close(self) -> None:
        self._child.kill()
        self._child.wait()


def shared_validator() -> Validator:
    """This process's validator. The first call starts it, and does not wait for it."""
    if not _validator_of(os.getpid()).running:
        _validator_of.cache_clear()
    return _validator_of(os.getpid())


@cache
def _validator_of(process: int) -> Validator:
    return Validator()


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _defer_statistics() -> None:
    """`scipy.stats` is a third of the import, and only a few expectations ever call it."""
    import scipy  # type: ignore[import-untyped]

    spec: Any = importlib.util.find_spec("scipy.stats")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    scipy.stats = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scipy.stats)


@cache
def _batches() -> Any:
    _defer_statistics()
    import great_expectations as gx

    context: Any = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    asset = context.data_sources.add_pandas("ctxunits").add_dataframe_asset("day")
    return asset.add_batch_definition_whole_dataframe("whole")


def _validate(name: str, table: Any, expectations: list[Json], list_rows: bool) -> Json:
    import pandas  # type: ignore[import-untyped]
    from great_expectations.core import ExpectationSuite
    from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

    made = []
    for written in expectations:
        try:
            made.append(ExpectationConfiguration(**written).to_domain_obj())
        except Exception as error:
            raise ExpectationError(written["meta"], str(error.__cause__ or error)) from None
    frame = pandas.DataFrame(table) if isinstance(table, dict) else table.to_pandas()
    # Results are stored, so they quote no values from the logs.
    brief = {"result_format": "COMPLETE" if list_rows else "BASIC", "partial_unexpected_count": 0}
    batch = _batches().get_batch({"dataframe": frame})
    result: Json = batch.validate(ExpectationSuite(name, made), result_format=brief).to_json_dict()
    for outcome in result["results"]:
        raised = outcome["exception_info"]
        for info in [raised] if "raised_exception" in raised else raised.values():
            if info["raised_exception"]:
                meta = outcome["expectation_config"]["meta"]
                raise ExpectationError(meta, info["exception_message"])
    return result


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's stray print must not reach the parent as an answer
    sys.modules.update(dict.fromkeys(_UNUSED))  # type: ignore[arg-type]
    gc.disable()  # collecting during the import takes a fifth of its time, and frees nothing
    try:
        _batches()
    except Exception as error:
        sys.stdin.buffer.read(1)
        _send(answers, ("failed", repr(error)))
        return
    gc.freeze()
    gc.enable()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            _send(answers, ("result", _validate(*pickle.load(sys.stdin.buffer))))
        except ExpectationError as error:
            _send(answers, ("refused", error.args))
        except Exception as error:
            _send(answers, ("failed", repr(error)))


if __name__ == "__main__":
    _serve()
