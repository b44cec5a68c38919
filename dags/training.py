"""The training DAG, which runs whenever the daily one has published."""

from typing import Any

from airflow.sdk import DAG, task

from ctxunits.dags.pipeline import Pipeline, no_vain_retries
from ctxunits.dags.sdk import AirflowSkipException
from ctxunits.jobs import schedule


def training_dag(pipeline: Pipeline) -> DAG:
    config = pipeline.config
    on_queue: dict[str, Any] = (
        {"queue": config.airflow.train_queue} if config.airflow.train_queue else {}
    )

    @task(multiple_outputs=False, **on_queue)
    def train() -> dict[str, Any]:
        with no_vain_retries():
            comparison = schedule.retrain(config)
        if comparison is None:
            raise AirflowSkipException("no day has matured since the last run")
        return comparison

    description = "Continues the last model on newly mature days, and makes it current if no worse."
    with pipeline.dag("training", description, schedule=[pipeline.asset]) as dag:
        train()
    return dag
