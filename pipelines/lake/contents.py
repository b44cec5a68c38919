"""What a lake holds, and which of its files are lost or damaged. Nothing here writes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from typing import Self, TypeVar

from ctxunits.pipelines.lake import names
from ctxunits.pipelines.lake.files import Lake, Listing
from ctxunits.pipelines.lake.records import DayRecord, ForgottenUsers, Records, read_record
from ctxunits.pipelines.lake.units_table import UnitsFile, UnitsTable, describe_file
from ctxunits.pipelines.shards.manifest import Manifest, Pointer, ShardEntry
from ctxunits.pipelines.shards.reader import read_spans
from ctxunits.schemas.errors import ConfigError, DamagedFile, InputError

Content = TypeVar("Content")
Damage = dict[str, str]
"""What is wrong with each file, by path."""


@dataclass(frozen=True)
class Contents:
    """A lake at one moment. A job plans from this, and changes it through the publisher."""

    files: Listing
    """The files that have one of the lake's own names."""
    records: Records
    pointers: Mapping[date, Pointer]
    manifests: Mapping[str, Manifest]
    """Of the shard sets that those pointers need."""
    table: UnitsTable
    forgotten: ForgottenUsers
    damage: Damage
    is_checked: bool = True
    """Whether `checked.json` already says all that was found."""

    @cached_property
    def published(self) -> set[date]:
        """The days that have a pointer, even a damaged one."""
        found = (names.OF_DAY.fullmatch(path) for path in self.damage if path.startswith("days/"))
        return {*self.pointers, *(date.fromisoformat(match[2]) for match in found if match)}

    @cached_property
    def shards(self) -> dict[str, ShardEntry]:
        return {s.path: s for manifest in self.manifests.values() for s in manifest.shards}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The data files that records and manifests name, each with its size, or 0 if unknown."""
        records = [*self.records.committed.values(), *self.records.stopped.values()]
        return {
            **{path: 0 for record in records for path in record.paths},
            **{file.path: file.size for record in records for file in record.units},
            **{path: shard.size for path, shard in self.shards.items()},
        }

    @cached_property
    def damaged_sets(self) -> dict[str, str]:
        """A damaged file of each shard set that has one."""
        return {path.split("/")[1]: path for path in self.damage if path.startswith("shards/")}

    @property
    def unlisted_days(self) -> list[date]:
        """The days for which the table's log lists other files than their records do."""
        named = {day: {*record.units} for day, record in self.records.committed.items()}
        days = sorted({*named, *self.table.files})
        return [day for day in days if named.get(day, set()) != {*self.table.files.get(day, ())}]

    def with_damage(self, found: Damage) -> Self:
        return replace(self, damage=self.damage | found, is_checked=self.is_checked and not found)


def read_contents(lake: Lake) -> Contents:
    """Reads the lake's JSON files, and checks the data files that may have been changed."""
    files, damage = _list_own_files(lake), Damage()

    def read_all(paths: Iterable[str], read: Callable[[str], Content]) -> dict[str, Content]:
        found = lake.read_each(paths, partial(_noting_damage, damage, read))
        return {path: content for path, content in found.items() if content is not None}

    of_days = list(filter(names.OF_DAY.fullmatch, sorted(files)))
    records = read_all((p for p in of_days if not p.startswith("days")), partial(read_record, lake))
    days = (path[len("days/") : -len(".json")] for path in of_days if path.startswith("days"))
    pointers = {date.fromisoformat(d): p for d, p in read_all(days, lake.store.pointer).items()}
    sets = {name for pointer in pointers.values() for name in pointer.sets}
    damage |= {path: "missing" for path in map(names.manifest_path, sets) if path not in files}
    manifests = read_all((s for s in sets if names.manifest_path(s) in files), lake.store.manifest)
    has_log = any(map(names.DELTA_LOG.fullmatch, files))
    table = _noting_damage(damage, partial(UnitsTable, lake), has_log) or UnitsTable(lake, False)
    described = Records.of(records).changed(partial(_described, lake, table, files, damage))
    for day in {*pointers, *table.files} - described.committed.keys():
        damage.setdefault(names.day_path(names.COMMITTED, day), "missing")
    contents = Contents(
        files, described, pointers, manifests, table, ForgottenUsers.load(lake), damage
    )
    return _with_changed_files_checked(lake, contents)


def check_file(lake: Lake, file: str | ShardEntry) -> Damage:
    """Reads all of a file or a shard, and returns what is wrong with it."""
    path, damage = file if isinstance(file, str) else file.path, Damage()

    def read(_: str) -> None:
        if isinstance(file, ShardEntry):
            read_spans(lake.store, file, file.spans)
        elif path in names.DOCUMENTS:
            lake.read_json(path, dict)
        else:
            lake.check_parquet(path)

    _noting_damage(damage, read, path)
    return damage


def _noting_damage(damage: Damage, read: Callable[..., Content], *what: object) -> Content | None:
    try:
        return read(*what)
    except DamagedFile as error:
        damage[error.path] = error.cause
        return None


def _list_own_files(lake: Lake) -> Listing:
    """Refuses a folder that is no lake yet, if other files stand under the lake's names."""
    listed = lake.read_each(names.FOLDERS, lake.find).values()
    top = lake.find("", deep=False)
    files = {path: found for folder in listed for path, found in folder.items()}
    files |= {path: top[path] for path in (*names.DOCUMENTS, *names.FOLDERS) if path in top}
    files |= {path: top[path] for path in filter(names.HALF_WRITTEN.fullmatch, top)}
    marks = (path for path in files if path in names.DOCUMENTS or names.OF_DAY.fullmatch(path))
    if not any((lake.read(path) or b"").startswith(b'{"format_version"') for path in marks):
        # A first build that died may have left files, but only under names that are unique.
        unique = (names.DATA, names.OF_SET, names.HALF_WRITTEN)
        if foreign := [p for p in files if not any(name.fullmatch(p) for name in unique)]:
            raise ConfigError(
                f"{lake.url(min(foreign))}: the folder is no lake yet, but this stands where a "
                "lake keeps its own files; move it, or choose another output"
            )
    return {path: found for path, found in files.items() if names.is_own(path)}


def _described(
    lake: Lake, table: UnitsTable, files: Listing, damage: Damage, record: DayRecord
) -> DayRecord:
    """Returns a record of format 1 with the sizes and hashes of its files filled in."""
    if all(file.size for file in record.units):
        return record
    stated = {file.path: file for file in table.files.get(record.day, ())}

    def described(file: UnitsFile) -> UnitsFile:
        size = files[file.path].size if file.path in files else 0
        return _noting_damage(damage, describe_file, lake, file, size) or file

    units = tuple(stated.get(file.path) or described(file) for file in record.units)
    return record.model_copy(update={"units": units})


def _with_changed_files_checked(lake: Lake, contents: Contents) -> Contents:
    files = contents.files
    noted = _noting_damage({}, lake.read_json, names.CHECKED, dict) or {}
    known, found = set(noted.get("damaged", ())), Damage()
    published = {
        names.day_path("days", day)
        for day, record in contents.records.committed.items()
        if record.targets
    }
    for path in set(noted.get("present", ())) - files.keys():
        if path == names.FORGOTTEN:
            raise InputError(
                f"{lake.url(path)}: missing; restore it, or remove {names.CHECKED} beside it and "
                "forget those users again"
            )
        found |= {path: "missing"} if path in published or path == names.TABLES else {}
    since = files[names.CHECKED].written if names.CHECKED in files else None
    suspects = []
    copies = {path: 0 for path in files if path.startswith(("snapshots", "rejected/tables"))}
    for path, size in (copies | contents.sizes).items():
        if path not in files:
            found[path] = "missing"
        elif size not in (0, files[path].size):
            found[path] = f"damaged: it has {files[path].size:,} bytes, and not {size:,}"
        elif path in known or (since and files[path].written > since):
            suspects.append(path)
    for damage in lake.read_each(
        suspects, lambda p: check_file(lake, contents.shards.get(p, p))
    ).values():
        found |= damage
    is_checked = bool(noted) and known.issuperset(suspects) and known <= found.keys()
    return replace(contents, damage=contents.damage | found, is_checked=is_checked)
