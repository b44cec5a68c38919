"""Great Expectations, in a worker process.

Its import takes seconds of pure Python. In a worker it overlaps with a build and never holds the
build's interpreter lock. The worker serves every later build of its parent, and ends with it.
"""

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from multiprocessing.util import Finalize
from typing import Any

from ctxunits.pipelines.quality.imports import sparing_imports
from ctxunits.schemas.errors import CtxunitsError

Json = dict[str, Any]

# Back ends that Great Expectations imports if it finds them. Only its pandas one is used.
_UNUSED = ("pyspark", "sqlalchemy", "boto3", "botocore", "google", "azure", "IPython", "grpc")
# A third of the import, which only a few expectations ever call.
_SELDOM_USED = ("scipy.stats",)
# Above that of the executor's queues, which must still be open to tell the worker to end.
_EXIT_PRIORITY = 20

_loading = threading.Lock()


class ExpectationError(Exception):
    """An expectation is unknown or cannot run. The arguments are its `meta` and the cause."""


class Validator:
    """Validates tables in a worker, which starts to load at once, or else in this process."""

    def __init__(self, *, in_worker: bool = True) -> None:
        self.is_broken = False
        self._worker = _start_worker() if in_worker else None

    def validate(
        self, name: str, table: Any, expectations: list[Json], list_rows: bool = False
    ) -> Json:
        """Returns the standard result of a suite on `table`: a dict of columns, or an Arrow table.

        Results are stored, so they list the rows that fail only with `list_rows`.
        """
        arguments = name, table, expectations, list_rows
        try:
            if self._worker is None:
                return _validate(*arguments)
            return self._worker.submit(_validate, *arguments).result()
        except ExpectationError:
            raise
        except Exception as error:
            self.is_broken = isinstance(error, BrokenExecutor)
            raise CtxunitsError(f"Great Expectations could not run: {error!r}") from error


def shared_validator() -> Validator:
    """Returns this process's validator. The first call starts it, and does not wait for it."""
    if _validator_of(os.getpid()).is_broken:
        _validator_of.cache_clear()
    return _validator_of(os.getpid())


@cache
def _validator_of(process: int) -> Validator:
    # A daemon, such as the worker of a pool, may have no children.
    return Validator(in_worker=not multiprocessing.current_process().daemon)


def _start_worker() -> ProcessPoolExecutor:
    """Spawns the worker, since a fork would inherit the lake's lock and others' threads."""
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_worker)
    with _leaving_main_alone():
        worker.submit(int)  # The first task starts the process.
    # A process that multiprocessing started waits for its children before it ends its executors.
    Finalize(None, worker.shutdown, exitpriority=_EXIT_PRIORITY)
    return worker


@contextmanager
def _leaving_main_alone() -> Iterator[None]:
    """Keeps a process that is spawned inside this from running the user's script again.

    That script may have no `__main__` guard. A main module whose spec has this name is skipped.
    """
    import __main__

    spec, __main__.__spec__ = getattr(__main__, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        __main__.__spec__ = spec


def _prepare_worker() -> None:
    """Starts loading in a thread, so that a parent with nothing to judge need not wait."""
    os.environ.update(GX_ANALYTICS_ENABLED="false", OPENBLAS_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    atexit.register(os._exit, 0)  # There is nothing to save, and unloading is slow.
    _loading.acquire()
    for task in (_load, _end_with_parent):
        threading.Thread(target=task, daemon=True).start()


def _load() -> None:
    gc.disable()  # Collecting during the import takes a fifth of its time, and frees nothing.
    # An error comes again in the first validation, which can report it.
    with suppress(Exception), sparing_imports(_UNUSED, _SELDOM_USED):
        _batches()
    gc.freeze()
    gc.enable()
    _loading.release()


def _end_with_parent() -> None:
    """Ends this process when its parent ends, since a killed one cannot shut it down."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


@cache
def _batches() -> Any:
    import great_expectations as gx
    from great_expectations.data_context.types import base

    settings = base.DataContextConfig(
        store_backend_defaults=base.InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        analytics_enabled=False,
        progress_bars=base.ProgressBarsConfig(globally=False),
    )
    context: Any = gx.get_context(settings, mode="ephemeral")
    asset = context.data_sources.add_pandas("ctxunits").add_dataframe_asset("day")
    return asset.add_batch_definition_whole_dataframe("whole")


def _validate(name: str, table: Any, expectations: list[Json], list_rows: bool) -> Json:
    with _loading:
        batches = _batches()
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
    detail = {
        "result_format": "COMPLETE" if list_rows else "BASIC",
        "partial_unexpected_count": 0,
        "return_unexpected_index_query": False,
    }
    batch = batches.get_batch({"dataframe": frame})
    result: Json = batch.validate(ExpectationSuite(name, made), result_format=detail).to_json_dict()
    for outcome in result["results"]:
        raised = outcome["exception_info"]
        for info in [raised] if "raised_exception" in raised else raised.values():
            if info["raised_exception"]:
                meta = outcome["expectation_config"]["meta"]
                raise ExpectationError(meta, info["exception_message"])
    return result
