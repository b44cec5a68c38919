"""The log files as they are now, and which of them each day depends on."""

import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import date, timedelta

from ctxunits.pipelines.lake import fingerprints
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.inventory import FileFacts, read_inventory, write_inventory
from ctxunits.pipelines.lake.records import Inputs, read_forgotten
from ctxunits.pipelines.lake.scan import Scan
from ctxunits.pipelines.sources import find_files
from ctxunits.pipelines.stages.coverage import Coverage, Log, find_coverage
from ctxunits.pipelines.stages.days import (
    day_end,
    day_of,
    day_start,
    days_between,
    label_reach,
    margin_days,
)
from ctxunits.pipelines.stages.traffic import add_traffic, rows_by_hour
from ctxunits.schemas.config import Config, Source

_STRAY = timedelta(1)
"""A file that is named for one day, perhaps in another zone, may hold rows of the next or last."""


class Survey:
    def __init__(self, config: Config, lake: Lake, as_of: int) -> None:
        self.config, self.as_of, self._lake = config, as_of, lake
        self.meaning, self._settings = fingerprints.meaning(config), fingerprints.settings(config)
        self.forgotten = read_forgotten(lake)
        self.scans: dict[str, Scan] = {}
        """Of every file, by source and path."""
        for name in config.sources:
            for file in find_files(config, name):
                if file.format == "catalog":
                    # Only reading it shows whether such a table has changed.
                    file = replace(file, version=uuid.uuid4().hex)
                scan = Scan(config, name, file, len(self.scans), as_of, self.forgotten)
                self.scans[f"{name}: {file.path}"] = scan
        self.stored = read_inventory(lake)
        self.facts: dict[str, FileFacts] = {}
        """Of the files that need not be read to know what they hold."""
        self._by_day: dict[date | None, list[FileFacts]] = defaultdict(list)
        mappings = {name: fingerprints.mapping(config, name) for name in config.sources}
        self.learn(
            facts
            for key, facts in self.stored.items()
            if key in self.scans
            and (facts.version, facts.mapping)
            == (self.scans[key].file.version, mappings[facts.source])
            and facts.holds_at(as_of)
            and (facts.traffic is not None or self._source(facts).is_table)
        )

    def learn(self, batches: Iterable[FileFacts]) -> None:
        by_file = defaultdict(list)
        for batch in batches:
            by_file[batch.key].append(batch)
        self.facts |= {key: FileFacts.of_batches(found) for key, found in by_file.items()}
        self._by_day.clear()
        for _, facts in sorted(self.facts.items()):
            anywhere = facts.is_undated or self._source(facts).is_table
            counted = (day for day, _, _ in facts.counted if day)
            for day in [None] if anywhere else {*facts.days, *counted}:
                self._by_day[day].append(facts)

    def save(self) -> None:
        if self.facts != self.stored:
            write_inventory(self._lake, self.facts.values())

    def file_days(self, span: tuple[date, date]) -> tuple[date, date]:
        """The first and last day whose files are looked at for a span of days."""
        first, last = margin_days(self.config, span[0])[0], margin_days(self.config, span[1])[1]
        return first - _STRAY, last + _STRAY

    def unread(self, span: tuple[date, date] | None) -> list[Scan]:
        """The new and changed files that may bear on a span of days, or on any day."""
        today = day_of(self.as_of, self.config.timezone)
        first, last = date.min, today + _STRAY
        if span is not None:
            first, latest = self.file_days(span)
            last = min(last, latest)
        near = {
            key: scan
            for key, scan in self.scans.items()
            if (day := scan.file.day) is None
            or (day <= last and (day >= first or self.config.sources[scan.source].is_table))
        }
        # A rare action's log may skip days. Its next file shows that it has not stalled.
        for name in self.config.sources_of("actions"):
            later = {
                key: scan.file.day
                for key, scan in self.scans.items()
                if scan.source == name and scan.file.day and last < scan.file.day <= today
            }
            near |= {key: self.scans[key] for key in later if later[key] == min(later.values())}
        # A table's static features reach back from its first file, however late that is.
        for name, source in self.config.sources.items():
            own = {k: s for k, s in self.scans.items() if s.source == name and source.static}
            oldest = min((scan.file.day for scan in own.values() if scan.file.day), default=None)
            near |= {key: scan for key, scan in own.items() if scan.file.day == oldest}
        return [scan for key, scan in near.items() if key not in self.facts]

    @property
    def days(self) -> set[date]:
        """The days that have rows."""
        return {day for facts in self.facts.values() for day in facts.days}

    def files_near(self, day: date) -> list[FileFacts]:
        first, last = margin_days(self.config, day)
        near = {
            f.key: f for other in days_between(first, last) for f in self._by_day.get(other, ())
        }
        undated = (f for f in self._by_day.get(None, ()) if (f.path_day or last) <= last)
        return [*near.values(), *undated]

    def logs_near(self, days: Collection[date]) -> list[FileFacts]:
        near = {facts.key: facts for day in days for facts in self.files_near(day)}
        return [facts for facts in near.values() if not self._source(facts).is_table]

    @property
    def coverage(self) -> Coverage:
        return coverage_of(self.config, self.facts.values(), self.as_of)

    def log_metrics(self, day: date, coverage: Coverage) -> dict[str, dict[str, dict[str, float]]]:
        """The metrics of a day that come from its logs and not its units, each by hour."""
        zone, logs = self.config.timezone, logs_of(self.config, self.files_near(day))
        logged = {name: rows_by_hour(log.traffic, day, zone) for name, log in logs.items()}
        return {"logged": logged, "uncovered": coverage.uncovered_hours(day, zone, self.as_of)}

    def inputs(self, day: date, coverage: Coverage) -> Inputs:
        zone = self.config.timezone
        margin_end = day_end(margin_days(self.config, day)[1], zone)
        closes = day_end(day, zone) + label_reach(self.config)
        files = {
            # The as-of time matters only where it cuts the file short within the day's margin.
            facts.key: f"{facts.version} {facts.upcoming}"
            if facts.upcoming is not None and facts.upcoming < margin_end
            else facts.version
            for facts in self.files_near(day)
            if not is_timeless(self._source(facts))
        }
        own = coverage.within(day_start(day, zone), closes)
        return Inputs(
            meaning=self.meaning,
            settings=self._settings,
            files=files,
            watermarks=dict(own.watermarks),
            gaps=own.gaps,
        )

    def _source(self, facts: FileFacts) -> Source:
        return self.config.sources[facts.source]


def coverage_of(config: Config, files: Iterable[FileFacts], as_of: int) -> Coverage:
    """The time that the logs of actions cover, as these files show it."""
    return find_coverage(config, logs_of(config, files), as_of)


def logs_of(config: Config, files: Iterable[FileFacts]) -> dict[str, Log]:
    """What these files hold of each source that is no table."""
    by_source = defaultdict(list)
    for facts in files:
        if facts.newest_kept is not None:
            by_source[facts.source].append(facts)
    return {
        name: Log(
            add_traffic(facts.traffic or () for facts in own),
            max((facts.newest_kept or 0 for facts in own), default=Log.newest),
            {facts.path_day for facts in own if facts.path_day},
        )
        for name, source in config.sources.items()
        if not source.is_table
        for own in [by_source[name]]
    }


def is_timeless(source: Source) -> bool:
    """Whether it is a table with no dates, so that a new export makes no built day stale."""
    is_daily = any("{day}" in path for path in source.path)
    return source.is_table and not is_daily and not {"time", "available_time"} & {*source.columns}
