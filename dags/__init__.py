"""Airflow DAGs over the jobs. A DAG file needs one call:

daily, training, maintenance = airflow_dags("/srv/shop/pipeline.yaml", start=date(2026, 3, 1))

Airflow skips a file that lacks the words "airflow" and "dag", so the factory's name has both.
"""

import os
from datetime import date
from pathlib import Path
from typing import NamedTuple

from airflow.sdk import DAG

from ctxunits.dags.daily import daily_dag
from ctxunits.dags.maintenance import maintenance_dag
from ctxunits.dags.pipeline import Failure, Notify, Pipeline
from ctxunits.dags.training import training_dag
from ctxunits.jobs.config import load_config

__all__ = ["Dags", "Failure", "airflow_dags"]


class Dags(NamedTuple):
    daily: DAG
    training: DAG
    maintenance: DAG


def airflow_dags(
    config: str | os.PathLike[str],
    *,
    start: date,
    name: str = "ctxunits",
    notify: Notify | None = None,
    notify_warnings: bool = False,
) -> Dags:
    """The DAGs `NAME_daily`, `NAME_training` and `NAME_maintenance`.

    `start` is the first day that is built. `notify` is called with each `Failure`, and with
    `notify_warnings` also when the gate lets a day pass with new findings.
    """
    pipeline = Pipeline(load_config(Path(config).absolute()), name, start, notify, notify_warnings)
    return Dags(daily_dag(pipeline), training_dag(pipeline), maintenance_dag(pipeline))
