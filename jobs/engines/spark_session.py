"""Starts a SparkSession: on this machine, on `--master`, where `spark-submit` says, or remote."""

import logging
import os
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from pyspark.errors import AnalysisException, PySparkException, PySparkRuntimeError
from pyspark.sql import SparkSession

from ctxunits.jobs.process import ALLOCATORS
from ctxunits.pipelines.sources import READERS, find_files
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError

_log = logging.getLogger(__name__)

BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
SETTINGS = {
    # A cached row is a whole Arrow batch, which is compressed already.
    "spark.sql.inMemoryColumnarStorage.batchSize": "1",
    "spark.sql.inMemoryColumnarStorage.compressed": "false",
    "spark.sql.inMemoryColumnarStorage.enableVectorizedReader": "false",
    # Mapping a batch has a fixed cost, which 10,000 rows do not hide.
    BATCH_ROWS: "262144",
    "spark.sql.unionOutputPartitioning": "false",
    "spark.sql.adaptive.enabled": "false",
}
"""Set while the engine runs, and put back afterwards on a session that is not its own."""

LIGHT_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
"""For a JVM that only passes blocks on, optimising its code costs more than it gains."""
_ONE_THREAD = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def session_builder(master: str | None = None, *, delta: bool = False) -> SparkSession.Builder:
    """With `delta`, Spark fetches delta-spark's jars from Maven, unless it was submitted."""
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    builder = SparkSession.Builder().appName("ctxunits")
    for name, value in (dict.fromkeys(_ONE_THREAD, "1") | ALLOCATORS).items():
        builder.config(f"spark.executorEnv.{name}", value)
    builder.config("spark.shuffle.compress", "false")  # Blocks are compressed already.
    if master:
        builder.master(master)
    if is_submitted:
        return builder
    if master is None or master.startswith("local"):
        # Else Spark's workers would run whichever Python comes first on the path.
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        builder.config("spark.ui.enabled", "false")
        if not delta:
            builder.config("spark.driver.extraJavaOptions", LIGHT_JVM)
    builder.config("spark.ui.showConsoleProgress", "false").config("spark.log.level", "ERROR")
    if delta:
        from delta import configure_spark_with_delta_pip

        builder.config("spark.sql.extensions", "io.delta.sql.DeltaSparkSessionExtension")
        builder.config(
            "spark.sql.catalog.spark_catalog", "org.apache.spark.sql.delta.catalog.DeltaCatalog"
        )
        configure_spark_with_delta_pip(builder)
    return builder


def start_session(config: Config | None, master: str | None) -> SparkSession:
    address = master or os.environ.get("SPARK_REMOTE", "")
    if address.startswith("sc://"):
        return _connect(address)
    files = (file for name in config.sources for file in find_files(config, name)) if config else ()
    delta = any(READERS[file.format].is_scanned_by_spark for file in files)
    try:
        return session_builder(master, delta=delta).getOrCreate()
    except PySparkRuntimeError as error:
        needs = "Java 17 or later" + (", delta-spark's jars from Maven," if delta else "")
        raise ConfigError(
            f"--engine spark: Spark did not start; it needs {needs} and a valid master"
        ) from error


def warn_of_memory_limit(session: SparkSession) -> None:
    """Under this limit a worker dies as it loads its libraries, with no word of the cause."""
    with suppress(AnalysisException):  # A serverless cluster does not tell.
        if limit := session.conf.get("spark.executor.pyspark.memory", None):
            _log.warning(
                "spark.executor.pyspark.memory=%s limits each task's address space, of which even "
                "a small task reserves gigabytes; use spark.executor.memoryOverhead instead",
                limit,
            )


def _connect(address: str) -> SparkSession:
    """Opens a session on a Spark Connect server, whose jars and executors are set up already."""
    server = urlsplit(address).netloc.partition(";")[0]  # What follows may hold a token.
    _log.info("connecting to Spark at %s", server)
    try:
        session = SparkSession.Builder().remote(address).getOrCreate()
        _log.info("connected to Spark %s", session.version)
    except ImportError as error:
        raise ConfigError(f"--engine spark: {error}; install ctxunits[connect]") from error
    except PySparkException as error:
        raise ConfigError(
            f"--engine spark: no session with Spark Connect at {server} ({type(error).__name__}); "
            "check the address, and that the server is up"
        ) from None
    return session
