"""Finds a day's lost copies of tables, and what can take their place."""

from collections.abc import Iterable

from ctxunits.pipelines.lake.contents import Contents
from ctxunits.pipelines.lake.records import DayRecord, TableCopy
from ctxunits.pipelines.planning.daily_files import files_by_day
from ctxunits.pipelines.planning.exports import version_of
from ctxunits.pipelines.planning.source_index import SourceIndex


def lost_paths(copies: Iterable[TableCopy], contents: Contents) -> set[str]:
    """Returns the files of these copies that are missing or damaged."""
    paths = (path for copy in copies for path in copy.paths)
    return {path for path in paths if path not in contents.files or path in contents.damage}


def lost_for_good(record: DayRecord, index: SourceIndex, contents: Contents) -> str:
    """Names a lost copy that the day took, and that the table's present files cannot give again."""
    for copy in record.snapshots:
        if copy.source in index.config.sources and (lost := lost_paths([copy], contents)):
            files = [scan.file for scan in index.scans.values() if scan.source == copy.source]
            versions = set(map(version_of, files_by_day(files).values()))
            lost -= {path for one in copy.exports if one.version in versions for path in one.files}
            if lost:
                cause = contents.damage.get(min(lost), "missing")
                return f"{min(lost)}: {cause}, and held earlier versions of {copy.source}"
    return ""


def mended(copy: TableCopy, present: TableCopy, contents: Contents) -> TableCopy:
    """Returns a copy with its lost exports as they were read again, or else with what is left."""
    if not (lost := lost_paths([copy], contents)):
        return copy
    exports = []
    for export in copy.exports:
        again = [one for one in present.exports if one.version and one.version == export.version]
        exports += [export] if lost.isdisjoint(export.files) else again
    files = tuple(path for path in copy.files if path not in lost)
    return copy.model_copy(update={"files": files, "exports": tuple(dict.fromkeys(exports))})
