"""The one place that changes what a lake holds. All else writes only files that nothing names.

It keeps three promises. A published day is withdrawn only if that was asked for. Only the lake's
own files are removed. A job may die between any two writes, and each day is then still whole.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import pyarrow as pa

from ctxunits.pipelines.lake import names
from ctxunits.pipelines.lake.contents import Contents
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.lock import Confirm
from ctxunits.pipelines.lake.records import DayRecord, ForgottenUsers, Records
from ctxunits.pipelines.lake.units_table import UnitsFile
from ctxunits.pipelines.shards.manifest import Pointer
from ctxunits.schemas.errors import CtxunitsError


class Publisher:
    """`contents` is what the lake holds, and follows each change."""

    def __init__(self, lake: Lake, contents: Contents, confirm_lock: Confirm) -> None:
        self.contents, self._lake, self._confirm_lock = contents, lake, confirm_lock
        self._documents = contents.files.keys() & names.DOCUMENTS

    def commit(self, records: Records, schema: pa.Schema, may_go: Collection[date] = ()) -> None:
        """Makes these the lake's records, and the units table hold just the files that they name.

        A published day that is left with no request must be among those that `may_go`.
        """
        before, published = self.contents.records, self.contents.published
        gone = [day for day in before.committed if day not in records.committed]
        emptied = (d for d, r in records.committed.items() if d in published and not r.targets)
        if withdrawn := published.intersection([*gone, *emptied]):
            if not withdrawn <= set(may_go):
                raise CtxunitsError(f"{min(withdrawn)} is published, and would lose its examples")
            self._point(dict.fromkeys(withdrawn))
        # A table with a day that has no record would be taken to have lost that record.
        self._list_in_table({day: () for day in gone if day in self.contents.table.files}, schema)
        # In order of day, since the newest record says whether a change of meaning is finished.
        for day in sorted({*before.latest, *records.latest, *self._days_of_damaged_records()}):
            self._write(names.COMMITTED, day, before.committed, records.committed.get(day))
            self._write(names.STOPPED, day, before.stopped, records.stopped.get(day))
        self.contents = replace(self.contents, records=records)
        named = {day: record.units for day, record in records.committed.items()}
        self._list_in_table(
            {day: named.get(day, ()) for day in self.contents.unlisted_days}, schema
        )

    def publish(self, pointers: Iterable[Pointer]) -> list[date]:
        """Makes each day appear whole, in one write, and returns those days."""
        by_day = {date.fromisoformat(pointer.day): pointer for pointer in pointers}
        for day, pointer in by_day.items():
            record = self.contents.records.committed.get(day)
            if record is None or record.version != pointer.build["units"]:
                raise CtxunitsError(f"{day}: its units changed after it was packed; pack it again")
        known = self.contents.manifests
        sets = {name for pointer in by_day.values() for name in pointer.sets} - known.keys()
        manifests = {**known, **{name: self._lake.store.manifest(name) for name in sets}}
        self.contents = replace(self.contents, manifests=manifests)
        version = self.contents.table.version
        self._point({day: replace(one, delta_version=version) for day, one in by_day.items()})
        return list(by_day)

    def write_forgotten(self, forgotten: ForgottenUsers) -> None:
        self.write(names.FORGOTTEN, forgotten.model_dump(mode="json"))
        self.contents = replace(self.contents, forgotten=forgotten)

    def write(self, path: str, content: dict[str, Any]) -> None:
        """Writes one of the lake's JSON files."""
        self._changing(path)
        self._lake.write_json(path, content)
        self._documents.add(path)

    def remove(self, paths: Collection[str]) -> None:
        """Removes files that nothing needs: manifests first, so that a reader is told why."""
        if paths:
            self._changing()
            self._lake.remove(sorted(paths, key=lambda path: not path.endswith("manifest.json")))
            self._lake.remove_empty_folders(paths)

    def discard_pages(self, days: Iterable[date]) -> None:
        """Call it before the days change. A job that dies then leaves no page that is wrong."""
        self._lake.remove(map(names.page_path, days))

    def finish(self) -> None:
        """Notes that every file is as it was written, but for those that are known not to be."""
        contents = self.contents
        if not contents.is_checked:
            damaged = sorted(
                p for p in contents.damage if p in contents.sizes or p.startswith("snapshots")
            )
            present = [names.day_path("days", day) for day in sorted(contents.published)]
            present += sorted(self._documents & {names.FORGOTTEN, names.TABLES})
            self._lake.write_json(names.CHECKED, {"damaged": damaged, "present": present})
            self.contents = replace(contents, is_checked=True)

    def _changing(self, *mended: str) -> None:
        self._confirm_lock()
        damage = {path: cause for path, cause in self.contents.damage.items() if path not in mended}
        self.contents = replace(self.contents, damage=damage, is_checked=False)

    def _days_of_damaged_records(self) -> list[date]:
        found = (names.OF_DAY.fullmatch(path) for path in self.contents.damage)
        return [date.fromisoformat(match[2]) for match in found if match and match[1] != "days"]

    def _write(
        self, folder: str, day: date, before: Mapping[date, DayRecord], record: DayRecord | None
    ) -> None:
        path = names.day_path(folder, day)
        if record is before.get(day) and (record or path not in self.contents.damage):
            return
        self.discard_pages([day])
        if record:
            self.write(path, record.model_dump(mode="json"))
        else:
            self._changing(path)
            self._lake.remove([path])

    def _list_in_table(
        self, changed: Mapping[date, Sequence[UnitsFile]], schema: pa.Schema
    ) -> None:
        """Commits to the table's log. One that is damaged is written anew."""
        table = self.contents.table
        if changed:
            broken = [path for path in self.contents.damage if names.DELTA_LOG.fullmatch(path)]
            self._changing(*broken)
            if broken:
                self._lake.remove(filter(names.DELTA_LOG.fullmatch, self.contents.files))
            table.replace_days(changed, schema)

    def _point(self, moved: Mapping[date, Pointer | None]) -> None:
        """Publishes or withdraws days. A set that is left with none starts its retention time."""
        before = self.contents.pointers
        after = {day: pointer for day, pointer in sorted({**before, **moved}.items()) if pointer}
        was, now = ({name for p in of.values() for name in p.sets} for of in (before, after))
        self.discard_pages(moved)
        for name in was - now:
            self._lake.store.write(f"shards/{name}/replaced", b"")
        for day, pointer in moved.items():
            self._changing(names.day_path("days", day))
            if pointer:
                self._lake.store.publish(pointer)
            else:
                self._lake.remove([names.day_path("days", day)])
        manifests = {name: one for name, one in self.contents.manifests.items() if name in now}
        self.contents = replace(self.contents, pointers=after, manifests=manifests)
