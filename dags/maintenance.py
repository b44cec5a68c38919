"""The maintenance DAG: compact the lake, then clean it."""

from airflow.sdk import DAG, task

from ctxunits.dags.pipeline import Pipeline, no_vain_retries
from ctxunits.dags.sdk import CronTriggerTimetable
from ctxunits.jobs import schedule


def maintenance_dag(pipeline: Pipeline) -> DAG:
    config = pipeline.config

    @task
    def compact() -> None:
        with no_vain_retries():
            schedule.compact(config)

    @task
    def clean() -> None:
        with no_vain_retries():
            schedule.clean(config)

    description = "Merges daily shard sets, and removes files that nothing refers to."
    timetable = CronTriggerTimetable(config.airflow.maintenance, timezone=config.timezone)
    with pipeline.dag("maintenance", description, schedule=timetable) as dag:
        compact() >> clean()
    return dag
