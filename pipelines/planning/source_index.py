"""The log files as they are now, and which of them each day depends on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from datetime import date, timedelta

from ctxunits.pipelines.lake.contents import Contents
from ctxunits.pipelines.lake.records import DayRecord, Inputs
from ctxunits.pipelines.planning import fingerprints
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.planning.strays import find_strays
from ctxunits.pipelines.sources import READERS, Arrivals
from ctxunits.pipelines.sources.files import day_of as day_in_path
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.table_parts import IS_PART, NeedsSpark
from ctxunits.pipelines.stages.coverage import Gap, Log, find_coverage
from ctxunits.pipelines.stages.days import (
    day_end,
    day_of,
    day_start,
    days_between,
    label_reach,
    margin_days,
)
from ctxunits.pipelines.stages.ledger import Origins
from ctxunits.pipelines.stages.silences import FOREVER
from ctxunits.pipelines.stages.traffic import add_traffic, rows_by_hour
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import KEPT

_SPILL = timedelta(1)
"""A file that is named for one day, perhaps in another zone, may hold rows of the next or last."""


class SourceIndex:
    """Lists the logs, and holds the facts of the files that this job or another has read."""

    def __init__(
        self, config: Config, contents: Contents, cached: Mapping[str, FileFacts], as_of: int
    ) -> None:
        self.config, self.as_of, self.cached = config, as_of, cached
        self.meaning, self._settings = fingerprints.meaning(config), fingerprints.settings(config)
        self._built = {day for day, record in contents.records.committed.items() if record.units}
        self._gaps = _recorded_gaps(config, contents.records.latest)
        ledgers = (record.metrics.ledger for record in contents.records.committed.values())
        self._seen = {name for ledger in ledgers for name in ledger if ledger[name].get(KEPT)}
        self.scans: dict[str, Scan] = {}
        """Of every file, by source and path."""
        self._arrivals = {name: Arrivals(config, name) for name in config.sources}
        self._unfinished = {
            (name, file.day)
            for name, arrivals in self._arrivals.items()
            for file in arrivals.unfinished
        }
        self.unfinished_days = {
            day for name, day in self._unfinished if day and not self._is_table(name)
        }
        """The days that have files of a log which its writer has not finished."""
        for name, arrivals in self._arrivals.items():
            layout = Layout.of(config, name)
            for file in (p for f in arrivals.files for p in READERS[f.format].parts(f, layout)):
                scan = Scan(
                    config, name, file, len(self.scans), as_of, contents.forgotten.user_hashes
                )
                self.scans[f"{name}: {file.path}"] = scan
        self.named = {(scan.source, scan.file.day) for scan in self.scans.values()}
        """Each source with each day that it has a file for."""
        self._static_from = {
            name: min((day for of, day in self.named if of == name and day), default=None)
            for name, source in config.sources.items()
            if source.static
        }
        """The day of a daily table's first file, whose static features reach every earlier day."""
        self.facts: dict[str, FileFacts] = {}
        """Of the files that need not be read to know what they hold."""
        self.unreadable: dict[str, FileFacts] = {}
        mappings = {name: fingerprints.mapping(config, name) for name in config.sources}
        self.learn(
            facts
            for key, facts in cached.items()
            if key in self.scans
            and self._describes(facts, mappings[facts.source])
            # Release 0.1.0 noted too little of a log, so that is read once more.
            and (facts.rows is not None or self._is_table(facts.source))
            and all(
                p in contents.files and p not in contents.damage
                for p in facts.snapshot + facts.rejected
            )
        )

    def learn(self, batches: Iterable[FileFacts]) -> None:
        """Takes in what reading some files, batch by batch, has shown."""
        by_file = defaultdict(list)
        for batch in batches:
            by_file[batch.key].append(batch)
        for key, found in by_file.items():
            facts = FileFacts.of_batches(found)
            (self.unreadable if facts.error else self.facts)[key] = facts

        self._strays, zone = find_strays(self.facts.values(), self._built), self.config.timezone
        self.files = [
            facts.without_days(self._strays[key], zone) if key in self._strays else facts
            for key, facts in sorted(self.facts.items())
        ]
        """The facts without any strays."""
        self.days = {day for facts in self.files for day in facts.days}
        """The days that have rows."""
        self._by_day: dict[date | None, list[FileFacts]] = defaultdict(list)
        self._rows: dict[date, Counter[str]] = defaultdict(Counter)
        for facts in self.files:
            counted = (day for day, _, _ in facts.counted if day)
            anywhere = facts.is_undated or self._is_table(facts.source)
            for day in [None] if anywhere else {*facts.days, *counted}:
                self._by_day[day].append(facts)
            for day, rows in (facts.rows or {}).items():
                self._rows[day][facts.source] += rows
        self._unread = {
            (scan.source, scan.file.day)
            for key, scan in self.scans.items()
            if key not in self.facts or self.facts[key].rows is None
        }
        self._logs = {
            name: replace(log, awaited=self._awaited_days(name))
            for name, log in logs_of(self.config, self.files).items()
        }
        self.coverage = find_coverage(self.config, self._logs, self.as_of, self._gaps, self._seen)

    def guess(self, scan: Scan) -> list[FileFacts]:
        """Returns a file's facts quickly, taking one that is named for a day at its word."""
        file, zone = scan.file, self.config.timezone
        if self.config.sources[scan.source].is_in_catalog:
            return [self.cached.get(scan.facts().key) or scan.facts()]
        if self._is_table(scan.source):
            return [scan.facts()]
        cached = self.cached.get(scan.facts().key)
        if cached and self._describes(cached, scan.facts().mapping):
            return [cached]
        if file.day is None:
            try:
                return [facts for _, facts in scan.read()]
            except NeedsSpark:  # It is taken to have changed on the days that it had.
                return [(cached or scan.facts()).model_copy(update={"version": file.version})]
        newest = min(self.as_of, day_end(file.day, zone))
        is_due = file.day <= day_of(self.as_of, zone)
        return [scan.facts(days=[file.day], newest_kept=newest)] * is_due

    def unread(self, days: Collection[date]) -> list[Scan]:
        """Returns the new and changed files that may bear on these days."""
        spans = (margin_days(self.config, day) for day in days)
        near = {day for first, last in spans for day in days_between(first - _SPILL, last + _SPILL)}
        today = day_of(self.as_of, self.config.timezone)
        last = min(today + _SPILL, max(near, default=today))
        chosen = {
            key: scan
            for key, scan in self.scans.items()
            if (day := scan.file.day) is None
            or (day <= last and (day in near or self._is_table(scan.source)))
            or day == self._static_from.get(scan.source)
        }
        # A rare action's log may skip days. Its next file shows that it has not stalled.
        for name in self.config.sources_of("actions"):
            later = {
                key: scan.file.day
                for key, scan in self.scans.items()
                if scan.source == name and scan.file.day and last < scan.file.day <= today
            }
            first = min(later.values(), default=None)
            chosen |= {key: self.scans[key] for key, day in later.items() if day == first}
        return [
            s for key, s in chosen.items() if key not in self.facts and key not in self.unreadable
        ]

    def files_near(self, day: date) -> list[FileFacts]:
        first, last = margin_days(self.config, day)
        near = {
            f.key: f for other in days_between(first, last) for f in self._by_day.get(other, ())
        }
        undated = (f for f in self._by_day.get(None, ()) if (f.path_day or last) <= last)
        return [*near.values(), *undated]

    def logs_near(self, days: Collection[date]) -> list[FileFacts]:
        near = {facts.key: facts for day in days for facts in self.files_near(day)}
        return [facts for facts in near.values() if not self._is_table(facts.source)]

    def unreadable_days(self) -> dict[date, str]:
        """Returns the days on which each unreadable log may have rows, with its error.

        It raises for a file that could hold any day.
        """
        found: dict[date, str] = {}
        for key, facts in self.unreadable.items():
            if facts.path_day is None:
                raise InputError(facts.error)
            if not self._is_table(facts.source):
                earlier = self.cached.get(key, facts)
                found |= dict.fromkeys([facts.path_day, *facts.days, *earlier.days], facts.error)
        return found

    def unreadable_table(self, day: date) -> str:
        """Returns the error of a daily table's file that the day would take versions from."""
        for facts in self.unreadable.values():
            last = max(day, self._static_from.get(facts.source) or day)
            if self._is_table(facts.source) and facts.path_day and facts.path_day <= last:
                return facts.error
        return ""

    def awaited(self, day: date) -> list[str]:
        """Returns the markers and files that the sources still owe a day."""
        return [one for arrivals in self._arrivals.values() for one in arrivals.awaited(day)]

    def why_never_complete(self) -> str:
        """Says which sources have files but no complete day, as under a misspelt marker."""
        return " ".join(filter(None, (one.why_never_complete() for one in self._arrivals.values())))

    def rewritten(self, record: DayRecord) -> list[str]:
        """Returns what is awaited of the logs that a day was built from and that are unfinished.

        They are known by their day, since a writer such as Spark names its files anew each time.
        """
        again = self._unfinished & {
            (name, day_in_path(self.config.sources[name], key.removeprefix(f"{name}: ")))
            for key in record.inputs.files
            if key not in self.scans
            for name in self.config.sources
            if key.startswith(f"{name}: ")
        }
        awaited = (self._arrivals[name].awaited(day or record.day) for name, day in again)
        return sorted(one for of_source in awaited for one in of_source)

    def logged(self, day: date) -> dict[str, int]:
        """Returns how many rows of a day each log has, as far as its files were read."""
        return dict(self._rows.get(day, {}))

    def has_read(self, source: str, day: date) -> bool:
        """Whether every file of a source that is named for a day, or the next or last, was read."""
        return self._unread.isdisjoint(
            (source, near) for near in (None, day - _SPILL, day, day + _SPILL)
        )

    def new_files(self, record: DayRecord) -> set[str]:
        """Returns the sources that have a new file for a day since it was built."""
        return {
            facts.source
            for facts in self._by_day.get(record.day, ())
            if facts.key not in record.inputs.files and facts.path_day in (None, record.day)
        }

    def log_metrics(self, day: date) -> dict[str, dict[str, dict[str, float]]]:
        """Returns the metrics of a day that come from its logs and not its units, each by hour."""
        zone = self.config.timezone
        logged = {name: rows_by_hour(log.traffic, day, zone) for name, log in self._logs.items()}
        return {"logged": logged, "uncovered": self.coverage.uncovered_hours(day, zone, self.as_of)}

    def inputs(self, day: date) -> Inputs:
        """Returns all that the day's units would be built from now."""
        zone, early = self.config.timezone, self.config.matching.early_action
        closes = day_end(day, zone) + label_reach(self.config)
        near = [
            facts
            for facts in self.files_near(day)
            if not (self._is_timeless(facts.source) or self._is_set_aside(facts))
            and not facts.begins_after(closes + early, zone)
        ]
        files = {
            # The as-of time matters only where it cuts the file short before the day closes.
            facts.key: f"{facts.version} {facts.upcoming}"
            if facts.upcoming is not None and facts.upcoming <= closes + early
            else facts.version
            for facts in near
        }
        own = self.coverage.within(day_start(day, zone), closes)
        return Inputs(
            meaning=self.meaning,
            settings=self._settings,
            files=files,
            identities={facts.key: facts.identity for facts in near},
            watermarks=dict(own.watermarks),
            gaps=own.gaps,
        )

    @property
    def origins(self) -> Origins:
        files = [scan.file for scan in self.scans.values()]
        strays = {self.scans[key].number: days for key, days in self._strays.items()}
        return Origins(self.config, [f.path for f in files], [f.day for f in files], strays)

    def _describes(self, facts: FileFacts, mapping: str) -> bool:
        """Whether cached facts are those that reading the file would give now."""
        file = self.scans[facts.key].file
        return (
            (facts.version, facts.mapping) == (file.version, mapping)
            and facts.identity in ("", file.identity)
            and facts.holds_at(self.as_of)
        )

    def _awaited_days(self, name: str) -> list[date]:
        source, arrivals = self.config.sources[name], self._arrivals[name]
        if not (source.marker or source.min_files):
            return []
        today = day_of(self.as_of, self.config.timezone)
        first = arrivals.first_day or min(self.days, default=today)
        return [day for day in days_between(first, today) if arrivals.awaited(day)]

    def _is_table(self, source: str) -> bool:
        return self.config.sources[source].is_table

    def _is_set_aside(self, facts: FileFacts) -> bool:
        """Whether it is the part of a table with the rows that lack a time, and cannot get one.

        It is near every day, and each new such row would otherwise make them all stale.
        """
        is_untimed = facts.identity == IS_PART and not (facts.rows or self._is_table(facts.source))
        return is_untimed and not self.config.sources_of("requests")

    def _is_timeless(self, name: str) -> bool:
        """Whether it is a table with no versions, of which each day keeps its first copy."""
        source = self.config.sources[name]
        is_dated = source.is_daily or {"time", "available_time"} & {*source.columns}
        return source.is_table and not is_dated


def _recorded_gaps(config: Config, records: Mapping[date, DayRecord]) -> list[Gap]:
    """Returns the gaps that the days were built with. One that the newest had open stays open."""
    gaps = [gap for record in records.values() for gap in record.inputs.gaps]
    for day in sorted(records)[-1:]:
        closes = day_end(day, config.timezone) + label_reach(config)
        gaps += [g._replace(stop=FOREVER) for g in records[day].inputs.gaps if g.stop >= closes]
    return gaps


def logs_of(config: Config, files: Iterable[FileFacts]) -> dict[str, Log]:
    """Returns what these files hold of each source that is no table."""
    by_source: dict[str, list[FileFacts]] = {
        name: [] for name, source in config.sources.items() if not source.is_table
    }
    for facts in files:
        if facts.newest_kept is not None:
            by_source[facts.source].append(facts)
    return {
        name: Log(
            add_traffic(facts.traffic for facts in own),
            max((facts.newest_kept or 0 for facts in own), default=Log.newest),
            {facts.path_day for facts in own if facts.path_day},
        )
        for name, own in by_source.items()
    }
