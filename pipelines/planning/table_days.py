"""Chooses the versions of an item or user table that each day takes, and says how old they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property, partial

import numpy as np
import polars as pl

from ctxunits.pipelines.lake.files import Lake, row_groups_within
from ctxunits.pipelines.lake.records import DayRecord, Export, Inputs, TableCopy
from ctxunits.pipelines.planning.exports import export_time, read_columns
from ctxunits.pipelines.sources.files import SourceFile, modified_time
from ctxunits.pipelines.stages.days import day_end, day_start, margin_days
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.versions import ALWAYS, TIMES
from ctxunits.schemas.config import Config, Source
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.tables import FEATURE


@dataclass(frozen=True)
class ExportedTable:
    """A table that each export replaces, with all the exports that the lake has seen."""

    lake: Lake
    config: Config
    whole: TableCopy

    def choose(self, day: date, record: DayRecord | None, rebuild: bool) -> list[TableCopy]:
        """Returns the day's snapshots. `record` is how it was built before, under this meaning."""
        exports = tuple(export for export in self.whole.exports if export.files)
        present, earlier = _changed(self.whole, exports=exports), _taken(record, self.whole.source)
        if self.whole.timing == "own":
            copies = () if rebuild else tuple(path for one in earlier for path in one.files)
            return [_changed(present, files=copies)]
        if rebuild:
            earlier = [self._under_present_rule(one) for one in earlier]
        elif record and record.as_of < day_end(day, self.config.timezone):
            # The rest of a day that was built before its end may see a newer export.
            earlier = [one for one in earlier if not one.exports]
        return _completed(earlier, present)

    def newest(self, end: int) -> int | None:
        """Returns the time of the last export up to `end`, or else of the last version."""
        times = [export.time for export in self.whole.exports if export.time <= end]
        if not times and self.whole.timing != "export":
            # A date such as 1900-01-01 stands for "always", and tells nothing of the table's age.
            times = self._available[(self._available > 0) & (self._available <= end)][-1:].tolist()
        return max(times, default=None)

    @property
    def paths(self) -> Sequence[str]:
        return self.whole.paths

    @cached_property
    def _available(self) -> Ints:
        rows = read_columns(self.lake, self.paths, *TIMES)
        return np.unique(rows.max_horizontal().drop_nulls() if rows.width else np.zeros(0, int))

    def _under_present_rule(self, snapshot: TableCopy) -> TableCopy:
        """A copy that was kept with no time of export counts from when the lake made it."""
        exports = snapshot.exports or (
            Export(time=modified_time(self.lake.url(snapshot.files[0])), files=snapshot.files),
        )
        return _changed(self.whole, features=snapshot.features, exports=exports)


@dataclass(frozen=True)
class DailyTable:
    """A table with files for each `{day}`, and where the lake has put the rows of each file."""

    lake: Lake
    config: Config
    name: str
    copies: dict[SourceFile, tuple[str, ...]]

    def choose(self, day: date, record: DayRecord | None, rebuild: bool) -> list[TableCopy]:
        """Returns the day's snapshots. `record` is how it was built before, under this meaning."""
        source, last = self.config.sources[self.name], margin_days(self.config, day)[1]
        if source.static:
            last = max(last, min((file.day for file in self.copies if file.day), default=last))
        near = [file for file in self.copies if (file.day or last) <= last]
        dumps = self._dump_times
        present = TableCopy(
            source=self.name,
            features=(*self.config.features_of(source.role),),
            files=tuple(path for file in near if file not in dumps for path in self.copies[file]),
            exports=tuple(Export(time=dumps[f], files=self.copies[f]) for f in near if f in dumps),
            timing="export",
            static=source.static or (),
        )
        earlier = _taken(record, self.name)
        used = {k for k in record.inputs.files if k.startswith(f"{self.name}: ")} if record else ()
        if {*used} - {f"{self.name}: {file.path}" for file in self.copies}:
            return _completed(earlier, present)  # Files that it was built from have expired.
        # While the files are as they were, only `--rebuild` applies another rule to them.
        if not rebuild and len(earlier) == 1 and earlier[0].features == present.features:
            present = _changed(present, static=earlier[0].static)
            if {*earlier[0].paths} == {*present.paths}:
                return earlier
        return [present]

    def newest(self, end: int) -> int | None:
        """Returns the end of the last day up to `end` that has a file with rows."""
        days = (file.day for file, paths in self.copies.items() if file.day and paths)
        ends = (day_end(day, self.config.timezone) for day in days)
        return max((time for time in ends if time <= end), default=None)

    @property
    def paths(self) -> Sequence[str]:
        return [path for paths in self.copies.values() for path in paths]

    @cached_property
    def _dump_times(self) -> dict[SourceFile, int]:
        source = self.config.sources[self.name]
        times = {
            file: dump_time(self.config, source, file, partial(self._has_rows_before, paths))
            for file, paths in self.copies.items()
        }
        return {file: time for file, time in times.items() if time is not None}

    def _has_rows_before(self, paths: Sequence[str], time: int) -> bool:
        for path in paths:
            with self.lake.open_parquet(path) as parquet:
                if row_groups_within(parquet, "time", (ALWAYS, time - 1)):
                    return True
        return False


def dump_time(
    config: Config, source: Source, file: SourceFile, has_rows_before: Callable[[int], bool]
) -> int | None:
    """Returns when a file of a daily table counts from, or None if its rows' own times say.

    A day's file with rows from well before that day is a dump of the whole table, and not a log of
    changes. It lacks the versions that were replaced during the day.
    """
    if "available_time" in source.columns:
        return None
    if file.day is None:
        return None if "time" in source.columns else export_time([file], pl.DataFrame(), None)
    zone = source.timezone or config.timezone
    is_dump = "time" in source.columns and has_rows_before(day_start(file.day - timedelta(1), zone))
    return day_end(file.day, zone) if is_dump else None


def ages(table: ExportedTable | DailyTable, name: str, days: Sequence[date]) -> dict[date, float]:
    """Returns the table's age in days at each day's end. A table of static features has none."""
    config, held = table.config, set[str]()
    source = config.sources[name]
    for path in table.paths[-1:] if days else ():
        with table.lake.open_parquet(path) as parquet:
            held = {
                f for f in config.features.declared if FEATURE + f in parquet.schema_arrow.names
            }
    if held <= {*(source.static or ())}:
        return {}
    ends = {day: day_end(day, config.timezone) for day in days}
    newest = {day: table.newest(end) for day, end in ends.items()}
    return {day: (ends[day] - time) / DAY for day, time in newest.items() if time is not None}


def without_exports(inputs: Inputs, record: DayRecord, config: Config) -> Inputs:
    """Returns the inputs without the files of overwritten tables, whose versions the day keeps."""
    overwritten = tuple(
        f"{name}: "
        for name, source in config.sources_of("items", "users").items()
        if not any("{day}" in path for path in source.path)
        and any(snapshot.timing != "own" for snapshot in _taken(record, name))
    )
    files = {key: found for key, found in inputs.files.items() if not key.startswith(overwritten)}
    return inputs.model_copy(update={"files": files})


def _taken(record: DayRecord | None, name: str) -> list[TableCopy]:
    return [s for s in record.snapshots if s.source == name and s.paths] if record else []


def _completed(earlier: list[TableCopy], present: TableCopy) -> list[TableCopy]:
    """A day keeps what it took before. The present table gives it only the other features."""
    taken = {feature for snapshot in earlier for feature in snapshot.features}
    features = tuple(feature for feature in present.features if feature not in taken)
    return earlier + [_changed(present, features=features)] * bool(features)


def _changed(snapshot: TableCopy, **fields: object) -> TableCopy:
    return snapshot.model_copy(update=fields)
