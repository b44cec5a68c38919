"""What runs inside the Airflow process. Airflow reads its settings on import and takes over
logging, so it stays out of the process of the other tests."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import cache_from_source
from pathlib import Path

DAG_FILE = """
import json
from dataclasses import asdict
from datetime import date

from ctxunits.dags import airflow_dags


def notify(failure):
    with open({failures!r}, "a") as file:
        print(json.dumps(asdict(failure), default=str), file=file)
    if failure.severity == "warning":
        raise ConnectionError("the chat is down")


daily, training, maintenance = airflow_dags(
    {config!r}, start=date(2026, 3, 1), name={name!r}, notify=notify, **{options!r}
)
"""


@dataclass
class Run:
    state: str
    tasks: dict[str, str]
    tries: dict[str, int]
    failures: list[dict]
    asset_events: list[dict]
    """Of this run."""


def start(home):
    os.environ.update(
        AIRFLOW_HOME=home,
        AIRFLOW__CORE__LOAD_EXAMPLES="false",
        AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT="0",  # None: 30 s may not do on a busy machine.
        AIRFLOW__LOGGING__LOGGING_LEVEL="WARNING",
    )
    Path(home, "dags").mkdir()
    from airflow.utils.db import initdb

    initdb()


def load(config, **options):
    """The DAGs by kind, parsed from a file as a user would write it."""
    from airflow.dag_processing.bundles.manager import DagBundlesManager

    try:
        from airflow.dag_processing.dagbag import DagBag, sync_bag_to_db
    except ImportError:  # Airflow 3.1
        from airflow.models.dagbag import DagBag, sync_bag_to_db

    name, failures = config.parent.name, config.with_name("failures.jsonl")
    failures.write_text("")
    file = Path(os.environ["AIRFLOW_HOME"], "dags", "pipeline.py")
    paths = {"config": str(config), "failures": str(failures)}
    file.write_text(DAG_FILE.format(name=name, options=options, **paths))
    # Python would take a file of the same size, written in the same second, for the last one.
    Path(cache_from_source(file)).unlink(missing_ok=True)
    bag = DagBag(file)
    assert not bag.import_errors, bag.import_errors
    DagBundlesManager().sync_bundles_to_db()
    sync_bag_to_db(bag, "dags-folder", None)
    return {key.removeprefix(f"{name}_"): dag for key, dag in bag.dags.items()}


def run(config, kind, logical_date=None, options=None, **params):
    from airflow.models.asset import AssetEvent
    from airflow.utils.session import create_session

    dag = load(config, **options or {})[kind]
    done = dag.test(logical_date=logical_date, run_conf=params)
    with create_session() as session:
        tasks = done.get_task_instances(session=session)
        events = session.query(AssetEvent).filter_by(
            source_dag_id=dag.dag_id, source_run_id=done.run_id
        )
        return Run(
            str(done.state),
            {task.task_id: str(task.state) for task in tasks},
            {task.task_id: task.try_number for task in tasks},
            list(map(json.loads, config.with_name("failures.jsonl").read_text().splitlines())),
            [event.extra for event in events],
        )


def describe(config):
    dags = load(config)
    heavy = {"polars", "torch", "deltalake", "great_expectations", "numba", "pyspark"}
    return {
        "imported": heavy & sys.modules.keys(),
        "tasks": {
            kind: [task.task_id for task in dag.topological_sort()] for kind, dag in dags.items()
        },
        "queue": dags["training"].get_task("train").queue,
        "emits": [asset.name for asset in dags["daily"].get_task("publish").outlets],
        "awaits": [asset.name for asset in dags["training"].schedule],
    }


def scheduled_days(config, first, count):
    """For each interval that a scheduler or a backfill would make: its day and its hours."""
    from airflow.timetables.base import TimeRestriction
    from pendulum import instance

    from ctxunits.jobs.config import load_config
    from ctxunits.jobs.schedule import day_of_run

    timetable = load(config)["daily"].timetable
    with suppress(ImportError):  # In Airflow 3.1 it is the scheduler's own already.
        from airflow.serialization.encoders import coerce_to_core_timetable

        timetable = coerce_to_core_timetable(timetable)
    interval, days = None, []
    for _ in range(count):
        interval = timetable.next_dagrun_info(
            last_automated_data_interval=interval,
            restriction=TimeRestriction(instance(first), None, catchup=True),
        ).data_interval
        day = day_of_run(load_config(config), None, interval.start, interval.end)
        days.append((str(day), (interval.end.timestamp() - interval.start.timestamp()) / 3600))
    return days
