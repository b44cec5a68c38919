"""An engine scans, shuffles and schedules. What happens to the rows is the stages' business."""

from collections.abc import Iterator
from contextlib import contextmanager

from ctxunits.jobs.engines.base import Dataset, Engine
from ctxunits.jobs.engines.embedded import EmbeddedEngine
from ctxunits.jobs.engines.spark_versions import supported_release
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError

__all__ = ["Dataset", "EmbeddedEngine", "Engine", "open_engine"]


@contextmanager
def open_engine(
    config: Config, engine: str | Engine, master: str | None = None
) -> Iterator[Engine]:
    """The engine named `local` or `spark`, or one that the caller made."""
    if master is not None and engine != "spark":
        raise ConfigError("--master needs --engine spark")
    if engine == "local":
        engine = EmbeddedEngine()
    elif engine == "spark":
        try:
            import pyspark

            supported_release(pyspark.__version__)
            from ctxunits.jobs.engines.spark import SparkEngine
        except ModuleNotFoundError as error:
            raise ConfigError(f"--engine spark: {error}; install ctxunits[spark]") from error
        engine = SparkEngine(config=config, master=master)
    elif isinstance(engine, str):
        raise ConfigError(f"--engine: {engine!r} is neither local nor spark")
    try:
        yield engine
    finally:
        engine.close()
