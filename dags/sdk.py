"""The names that Airflow 3.1 keeps in its core, and later versions in their SDK."""

from typing import TYPE_CHECKING

import airflow.sdk

if TYPE_CHECKING or hasattr(airflow.sdk, "CronTriggerTimetable"):
    from airflow.sdk import CronDataIntervalTimetable, CronTriggerTimetable
    from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
else:
    from airflow.exceptions import AirflowFailException, AirflowSkipException
    from airflow.timetables.interval import CronDataIntervalTimetable
    from airflow.timetables.trigger import CronTriggerTimetable

__all__ = [
    "AirflowFailException",
    "AirflowSkipException",
    "CronDataIntervalTimetable",
    "CronTriggerTimetable",
]
