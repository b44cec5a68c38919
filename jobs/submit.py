"""Runs a job as the driver of a Spark application, in client mode, and brings back its result."""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from ctxunits.schemas.errors import ConfigError, CtxunitsError

Result = TypeVar("Result")


def submit(command: Sequence[str], job: Callable[..., Result], *arguments: object) -> Result:
    """`command` is spark-submit with its options. An error meant for the user is raised here."""
    environment = {"PYSPARK_PYTHON": sys.executable, **os.environ}
    environment["PYSPARK_DRIVER_PYTHON"] = sys.executable
    # The spark-submit that pip installs lies beside the interpreter, which may not be on the path.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    with TemporaryDirectory() as name:
        folder = Path(name)
        driver = folder / "ctxunits_driver.py"
        driver.write_text(f"from {__name__} import drive\n\ndrive(__file__)\n")
        (folder / "call").write_bytes(pickle.dumps((job, arguments)))
        try:
            status = subprocess.run([*command, driver], env=environment, check=False).returncode
        except FileNotFoundError:
            raise ConfigError(f"airflow.spark_submit: {command[0]} was not found") from None
        if not (folder / "result").exists():
            raise CtxunitsError(f"{command[0]} ended with status {status}; its output is above")
        result: Result | CtxunitsError = pickle.loads((folder / "result").read_bytes())
    if isinstance(result, CtxunitsError):
        raise result
    return result


def drive(driver: str) -> None:
    """The driver's side."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ctxunits").setLevel(logging.INFO)
    job, arguments = pickle.loads(Path(driver).with_name("call").read_bytes())
    try:
        result = job(*arguments)
    except CtxunitsError as error:
        result = error
    Path(driver).with_name("result").write_bytes(pickle.dumps(result))
