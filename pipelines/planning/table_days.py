"""Chooses the versions of an item or user table that each day takes, and says how old they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

import numpy as np

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import DayRecord, Export, Inputs, TableCopy
from ctxunits.pipelines.planning.exports import KeptTable, read_columns
from ctxunits.pipelines.planning.source_index import SourceIndex
from ctxunits.pipelines.sources.files import modified_time
from ctxunits.pipelines.stages.days import day_end, margin_days
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.versions import TIMES
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.tables import FEATURE


@dataclass(frozen=True)
class TableDays:
    """An item or user table with all the exports that the lake has seen, as each day sees it."""

    lake: Lake
    index: SourceIndex
    kept: KeptTable

    def choose(self, day: date, record: DayRecord | None, rebuild: bool) -> list[TableCopy]:
        """Returns the day's snapshots. `record` is how it was built before, under this meaning."""
        present, earlier = self._present(day), _taken(record, self._whole.source)
        if present.timing == "own":
            return [present if rebuild else _joined(earlier, present)]
        if self.kept.daily_files is not None:
            if record and earlier and self._takes_files_anew(record, rebuild):
                is_alike = not rebuild and [one.features for one in earlier] == [present.features]
                return [_changed(present, static=earlier[0].static) if is_alike else present]
        elif rebuild:
            earlier = [self._under_present_rule(one) for one in earlier]
        elif record and record.as_of < day_end(day, self._config.timezone):
            # The rest of a day that was built before its end may see a newer export.
            earlier = [one for one in earlier if not one.exports]
        return _completed(earlier, present)

    def ages(self, days: Sequence[date]) -> dict[date, float]:
        """Returns the table's age in days at each day's end. One of static features has none."""
        held = set[str]()
        for path in self._whole.paths[-1:] if days else ():
            with self.lake.open_parquet(path) as parquet:
                columns = parquet.schema_arrow.names
            held = {name for name in self._whole.features if FEATURE + name in columns}
        if held <= {*self._whole.static}:
            return {}
        ends = {day: day_end(day, self._config.timezone) for day in days}
        newest = {day: self._newest(end) for day, end in ends.items()}
        return {day: (ends[day] - time) / DAY for day, time in newest.items() if time is not None}

    @property
    def _config(self) -> Config:
        return self.index.config

    @property
    def _whole(self) -> TableCopy:
        return self.kept.snapshot

    def _present(self, day: date) -> TableCopy:
        """Returns the exports that a day would take now. Static features need at least one."""
        exports = [export for export in self._whole.exports if export.files]
        last = margin_days(self._config, day)[1]
        if self._whole.static:
            days = (export.day for export in exports if export.day and export.day > date.min)
            last = max(last, min(days, default=last))
        return _changed(self._whole, exports=tuple(e for e in exports if (e.day or last) <= last))

    def _takes_files_anew(self, record: DayRecord, rebuild: bool) -> bool:
        """Whether a day gives up what it took from a daily table.

        It does if a file is new or mended, or if asked, but not while it has rows of a file that
        the kept table lacks.
        """
        prefix, then = f"{self._whole.source}: ", record.inputs
        used = {key.removeprefix(prefix) for key in then.files if key.startswith(prefix)}
        now = self.index.inputs(record.day)
        renewed = then.changed_files(now) | (now.files.keys() - then.files.keys())
        is_renewed = any(key.startswith(prefix) for key in renewed)
        return (rebuild or is_renewed) and used <= {*(self.kept.daily_files or ())}

    def _newest(self, end: int) -> int | None:
        """Returns the time of the last renewal up to `end`, or else of the last version."""
        times = [time for time in self._renewals if time <= end]
        if not times and self._whole.timing != "export":
            # A date such as 1900-01-01 stands for "always", and tells nothing of the table's age.
            times = self._available[(self._available > 0) & (self._available <= end)][-1:].tolist()
        return max(times, default=None)

    @cached_property
    def _renewals(self) -> list[int]:
        """When the table was renewed. If its rows have times, a mere copy is no renewal."""
        is_dated = bool(self._config.sources[self._whole.source].columns.keys() & TIMES)
        return [
            day_end(export.day, self._config.timezone) if export.day else export.time
            for export in self._whole.exports
            if export.day != date.min and (export.files or not is_dated)
        ]

    @cached_property
    def _available(self) -> Ints:
        rows = read_columns(self.lake, self._whole.paths, *TIMES)
        return np.unique(rows.max_horizontal().drop_nulls() if rows.width else np.zeros(0, int))

    def _under_present_rule(self, snapshot: TableCopy) -> TableCopy:
        """A copy that was kept with no time of export counts from when the lake made it."""
        exports = snapshot.exports or (
            Export(time=modified_time(self.lake.url(snapshot.files[0])), files=snapshot.files),
        )
        return _changed(self._whole, features=snapshot.features, exports=exports)


def without_exports(inputs: Inputs, record: DayRecord, config: Config) -> Inputs:
    """Returns the inputs without the files of overwritten tables, whose versions the day keeps."""
    overwritten = tuple(
        f"{name}: "
        for name, source in config.sources_of("items", "users").items()
        if not source.is_daily
        and any(snapshot.timing != "own" for snapshot in _taken(record, name))
    )
    files = {key: found for key, found in inputs.files.items() if not key.startswith(overwritten)}
    return inputs.model_copy(update={"files": files})


def _taken(record: DayRecord | None, name: str) -> list[TableCopy]:
    return [s for s in record.snapshots if s.source == name and s.paths] if record else []


def _joined(earlier: list[TableCopy], present: TableCopy) -> TableCopy:
    """Returns a history with any rows that a day took before, and that it does not hold."""
    paths = {*present.paths}
    others = (e for one in earlier for e in one.exports if not paths.issuperset(e.files))
    exports = sorted(dict.fromkeys([*others, *present.exports]), key=lambda export: export.time)
    files = tuple(path for one in earlier for path in one.files)
    return _changed(present, files=files, exports=tuple(exports))


def _completed(earlier: list[TableCopy], present: TableCopy) -> list[TableCopy]:
    """A day keeps what it took before. The present table gives it only the other features."""
    taken = {feature for snapshot in earlier for feature in snapshot.features}
    features = tuple(feature for feature in present.features if feature not in taken)
    return earlier + [_changed(present, features=features)] * bool(features)


def _changed(snapshot: TableCopy, **fields: object) -> TableCopy:
    return snapshot.model_copy(update=fields)
