"""What the DAGs of one pipeline share: its config, its asset, retries, and the word of failure."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any, Literal
from zoneinfo import ZoneInfo

from airflow.sdk import DAG, Asset, Context, get_current_context

from ctxunits.dags.sdk import AirflowFailException
from ctxunits.jobs import schedule
from ctxunits.jobs.schedule import Config

Severity = Literal["error", "warning"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    """A task that failed for good, an earlier day that a run saw stopped, or a day's warnings."""

    dag: str
    task: str
    day: date | None
    cause: str
    report: str
    """The address of the day's report or, if there is none, of the index."""
    severity: Severity = "error"

    def __str__(self) -> str:
        return f"{self.dag}.{self.task}: {self.cause}\nReport: {self.report}"


Notify = Callable[[Failure], object]


@dataclass(frozen=True)
class Pipeline:
    config: Config
    name: str
    start: date
    notify: Notify | None
    notify_warnings: bool

    @property
    def asset(self) -> Asset:
        return Asset(f"{self.name}_examples", extra={"lake": self.config.output})

    def dag(self, kind: str, description: str, **options: Any) -> DAG:
        settings = self.config.airflow
        return DAG(
            f"{self.name}_{kind}",
            description=description,
            start_date=datetime.combine(self.start, time(), ZoneInfo(self.config.timezone)),
            catchup=False,
            max_active_runs=1,
            tags={"ctxunits"},
            default_args={
                "retries": settings.retries,
                "retry_delay": timedelta(milliseconds=settings.retry_delay),
                "on_failure_callback": self._on_failure,
            },
            **options,
        )

    def day_of(self, context: Context) -> date:
        asked, run = context["params"].get("day"), context["dag_run"]
        return schedule.day_of_run(self.config, asked, run.data_interval_start, run.run_after)

    def tell(
        self, context: Context, day: date | None, cause: str, severity: Severity = "error"
    ) -> None:
        """Logs the news and hands it to `notify`, whose own failure must not fail a build."""
        task, link = context["ti"], schedule.report_link(self.config, day)
        failure = Failure(task.dag_id, task.task_id, day, cause, link, severity)
        _log.log(logging.ERROR if severity == "error" else logging.WARNING, "%s", failure)
        if self.notify and (severity == "error" or self.notify_warnings):
            try:
                self.notify(failure)
            except Exception:
                _log.exception("notify failed")

    def _on_failure(self, context: Context) -> None:
        day = self.day_of(context) if "day" in context["params"] else None
        self.tell(context, day, cause_of(context))


def cause_of(context: Context) -> str:
    return str(context.get("exception") or "the task was ended from outside")


@contextmanager
def no_vain_retries() -> Iterator[None]:
    """Fails the task for good on an error that would only repeat, and keeps any for `notify`."""
    try:
        yield
    except Exception as error:
        get_current_context()["exception"] = error  # Airflow 3.1 hands a callback none.
        if isinstance(error, schedule.FINAL_ERRORS):
            raise AirflowFailException(str(error)) from error
        raise
