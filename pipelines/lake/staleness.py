"""Which days' units and examples no longer follow from the logs and the config, and why."""

from collections.abc import Collection, Mapping
from datetime import date, timedelta
from functools import cached_property
from math import ceil

from ctxunits.pipelines.features import counts_reach, timeline_reach
from ctxunits.pipelines.lake import fingerprints
from ctxunits.pipelines.lake.records import DayRecord, Inputs, Records, stamp_baseline
from ctxunits.pipelines.lake.survey import Survey
from ctxunits.pipelines.lake.table_days import without_exports
from ctxunits.pipelines.lake.units_table import UnitsFile
from ctxunits.pipelines.quality.baseline import choose_baseline
from ctxunits.pipelines.shards.manifest import Pointer
from ctxunits.pipelines.stages.days import days_between, describe_days
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY, HOUR
from ctxunits.schemas.errors import ConfigError

_SAME_MEANING = "; if only the layout of the logs changed, say so with --same-meaning"
_NEW_BASELINE = "the days that the gate compares it with have changed"


def is_of_source(key: str) -> bool:
    return key.startswith("sources.")


def history_days(config: Config, day: date) -> list[date]:
    """The days whose units can reach this day's examples, itself included."""
    waits = max(config.units.max_span, config.matching.known_delay)
    reach = max(timeline_reach(config) + waits, counts_reach(config)) + HOUR
    return days_between(day - timedelta(min(ceil(reach / DAY), day.toordinal() - 400)), day)


def provenance(config: Config, records: Records, day: date) -> dict[str, str]:
    """What a day's examples would be made from now. A pointer stores what they were made from."""
    history = (records.served.get(earlier) for earlier in history_days(config, day))
    return {
        "units": records.served[day].version,
        "shape": fingerprints.shape(config),
        "features": fingerprints.fingerprint(config.features),
        "history": fingerprints.fingerprint([record.version for record in history if record]),
    }


class Staleness:
    """It reads nothing itself. Make a new one when the survey or the table has changed."""

    def __init__(
        self, survey: Survey, records: Records, files: Mapping[date, list[UnitsFile]]
    ) -> None:
        self._survey, self._records, self._files = survey, records, files
        self._config, self._coverage = survey.config, survey.coverage
        self.days = survey.days | records.served.keys()
        """The days that have rows in the logs, or units in the table."""

    def changed_inputs(self, record: DayRecord) -> str | None:
        then, now = record.inputs, self._survey.inputs(record.day, self._coverage)
        if record is self._records.served.get(record.day):
            then, now = (without_exports(inputs, record, self._config) for inputs in (then, now))
        return _describe_change(then, now)

    def is_frozen(self, day: date) -> bool:
        """An old day is, once its labels have closed or its logs have begun to expire."""
        record = self._records.served.get(day)
        if record is None or (self._newest - day).days * DAY <= self._config.lake.freeze_after:
            return False
        return not record.open_labels or bool(self.expired_logs(day))

    def expired_logs(self, day: date) -> list[str]:
        """The files that a day in the table was built from, and that are there no more."""
        return sorted(self._records.served[day].inputs.files.keys() - self._survey.scans.keys())

    def units(self, day: date, *, follows_change: bool = False) -> str | None:
        """Why the day's units must be built, if they must.

        A stopped day has kept no units, so it is built whenever its verdict might change: also if
        it `follows_change`, an earlier day that is about to be judged.
        """
        stopped = self._records.stopped.get(day)
        record = stopped or self._records.served.get(day)
        if record is None:
            return "not built yet"
        is_frozen = self.is_frozen(day)
        is_torn = not stopped and {f.path for f in self._files.get(day, ())} != {*record.units}
        if is_frozen and self.expired_logs(day):
            return None
        if is_torn:
            return "the units table differs from the day's record"
        if stopped and stopped.verdict.feeds_history and stopped.targets:
            return "its shards failed their check"
        if is_frozen:
            return None
        if change := self.changed_inputs(record):
            return change
        if stopped and (follows_change or not self._has_baseline(stopped)):
            return _NEW_BASELINE
        return None

    def verdict(self, day: date, *, is_published: bool) -> str | None:
        """Why a day that passed must be judged again, from the metrics that it has, if it must."""
        record = self._records.served.get(day)
        if record is None or day in self._records.stopped:
            return None
        if self.is_frozen(day) and (is_published or self.expired_logs(day)):
            return None
        return None if self._has_baseline(record) else _NEW_BASELINE

    def examples(self, day: date, pointer: Pointer | None) -> str | None:
        """Why the day must be packed from its present units, if it must."""
        record = self._records.served.get(day)
        if record is None or not record.targets:
            return None
        is_stopped = day in self._records.stopped
        if pointer is None:
            return None if is_stopped else "not published yet"
        # Readers refuse days of different shapes, so even a stopped day's earlier version follows.
        reasons = {"shape": "the config of examples changed"}
        if not is_stopped:
            reasons |= {"units": "its units changed"}
        if not is_stopped and not self.is_frozen(day):
            reasons |= {"features": "the features changed", "history": "its history changed"}
        now = provenance(self._config, self._records, day)
        return next(
            (why for key, why in reasons.items() if pointer.build.get(key) != now[key]), None
        )

    def changed_meaning(self, day: date) -> list[str]:
        """The config keys that had another value when the day's units were built."""
        record = self._records.served.get(day)
        return record.inputs.conflicts(self._survey.meaning) if record and record.units else []

    def refuse_mixed_meanings(self, rebuilt: Collection[date]) -> None:
        changed = {day: self.changed_meaning(day) for day in self._records.served}
        changed = {day: keys for day, keys in changed.items() if keys}
        if changed.keys() - set(rebuilt):
            keys = sorted({key for keys in changed.values() for key in keys})
            raise ConfigError(
                f"{self._config.file}: {', '.join(keys)}: this changes the meaning of "
                f"{describe_days(changed)}; build those days together with --rebuild, or choose "
                "another output" + (_SAME_MEANING if all(map(is_of_source, keys)) else "")
            )

    def refuse_losing_days(self, rebuilt: Collection[date]) -> None:
        lost = [day for day in sorted(rebuilt) if self.is_frozen(day) and self.expired_logs(day)]
        if lost:
            raise ConfigError(
                f"--rebuild: logs of {describe_days(lost)} are gone, such as "
                f"{self.expired_logs(lost[0])[0]}; if they have only moved, add --override"
            )

    @cached_property
    def _newest(self) -> date:
        return max(self.days)

    def _has_baseline(self, record: DayRecord) -> bool:
        """Whether the day was judged against the days that it would be now."""
        latest = self._records.latest
        if record.verdict.compared_with is None:
            # A verdict of release 0.1.0 stands for as long as the days that it names do.
            named = record.baseline.items()
            return all(day in latest and latest[day].version == version for day, version in named)
        baseline = choose_baseline(record.day, latest, self._config.quality)
        return record.baseline == stamp_baseline(baseline, latest)


def _describe_change(then: Inputs, now: Inputs) -> str | None:
    if (then.meaning, then.settings) != (now.meaning, now.settings):
        return "the config changed"
    files = {
        "is new": now.files.keys() - then.files.keys(),
        "is gone": then.files.keys() - now.files.keys(),
        "changed": {key for key in then.files if then.files[key] != now.files.get(key)},
    }
    for verb, keys in files.items():
        if keys:
            return f"{min(keys)} {verb}" + (f", and {len(keys) - 1} more" if len(keys) > 1 else "")
    if then.gaps != now.gaps:
        return "the time that its logs of actions cover has changed"
    return "its label windows have moved on" if then.watermarks != now.watermarks else None
