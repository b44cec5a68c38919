"""The daily DAG: wait for the logs, build units, pack, validate, publish, load the store."""

import logging
from contextlib import suppress
from datetime import date
from typing import Any

from airflow.sdk import DAG, Context, Param, PokeReturnValue, get_current_context, task

from ctxunits.dags.pipeline import Pipeline, cause_of, no_vain_retries
from ctxunits.dags.sdk import CronDataIntervalTimetable
from ctxunits.jobs import schedule
from ctxunits.jobs.schedule import DayRun, Outcome

_log = logging.getLogger(__name__)


def daily_dag(pipeline: Pipeline) -> DAG:
    config = pipeline.config

    def tell_what_is_missing(context: Context) -> None:
        day, cause = pipeline.day_of(context), cause_of(context)
        with suppress(Exception):  # looking for the logs may be what failed
            if missing := schedule.waiting_for(config, day):
                cause = f"{day} gave up waiting for {', '.join(missing)}"
        pipeline.tell(context, day, cause)

    def tell_of_warnings(outcome: Outcome) -> None:
        for name, warnings in outcome["warnings"].items():
            if (day := date.fromisoformat(name)) >= pipeline.start:
                cause = f"{day} passed with warnings: {'; '.join(warnings)}"
                pipeline.tell(get_current_context(), day, cause, "warning")

    @task.sensor(
        mode="reschedule",
        poke_interval=config.airflow.poll / 1000,
        timeout=config.airflow.wait / 1000,
        on_failure_callback=tell_what_is_missing,
    )
    def wait_for_logs() -> PokeReturnValue:
        with no_vain_retries():
            missing = schedule.waiting_for(config, pipeline.day_of(get_current_context()))
        for awaited in missing:
            _log.info("waiting for %s", awaited)
        return PokeReturnValue(not missing)

    @task(multiple_outputs=False)
    def build_units() -> DayRun:
        context = get_current_context()
        day, override = pipeline.day_of(context), context["params"]["override"]
        with no_vain_retries():
            run = schedule.plan_run(config, day, pipeline.start, override)
            outcome = schedule.build_until(config, run, "units")
        tell_of_warnings(outcome)
        for other, cause in outcome["stopped"].items():
            # A day that is being caught up on is listed by every run, and is news only when built.
            if other != run["day"] and (other in outcome["built"] or other not in run["days"]):
                pipeline.tell(context, date.fromisoformat(other), f"{other} was stopped: {cause}")
        with no_vain_retries():
            schedule.require_files(run, outcome)
        return run

    @task(multiple_outputs=False)
    def pack(run: DayRun) -> Outcome:
        with no_vain_retries():
            packed = schedule.build_until(config, run, "pack")
        tell_of_warnings(packed)
        return packed

    @task
    def validate(run: DayRun, packed: Outcome) -> None:
        with no_vain_retries():
            schedule.require_passed(run, packed)

    @task(outlets=[pipeline.asset])
    def publish(run: DayRun, packed: Outcome) -> None:
        with no_vain_retries():
            days = schedule.publish(config, run, packed)
        get_current_context()["outlet_events"][pipeline.asset].extra = {"days": [*days]}

    @task
    def load_store() -> int:
        with no_vain_retries():
            return schedule.load_store(config)

    with pipeline.dag(
        "daily",
        "Builds, checks and publishes the day that has just ended.",
        # A plain cron string would give intervals of no length, which name no day.
        schedule=CronDataIntervalTimetable("0 0 * * *", config.timezone),
        params={
            "day": Param(None, "The day to build.", type=["null", "string"], format="date"),
            "override": Param(None, "Why to publish it despite the gate.", type=["null", "string"]),
        },
    ) as dag:
        # Here a task returns a placeholder for its result, which Airflow fills in when it runs.
        run: Any = wait_for_logs() >> build_units()
        packed: Any = pack(run)
        validate(run, packed) >> publish(run, packed) >> load_store()
    return dag
