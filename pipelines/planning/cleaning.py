"""Which of a lake's files nothing needs any more."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime

from ctxunits.pipelines.lake import names
from ctxunits.pipelines.lake.contents import Contents
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.planning.exports import read_kept_tables
from ctxunits.pipelines.planning.file_facts import read_inventory


def unnamed_files(contents: Contents, kept: Collection[str]) -> set[str]:
    """Returns the data files that no record or published day needs, and that are not `kept`."""
    needed = {*contents.sizes, *kept, *map(names.manifest_path, contents.manifests)}
    patterns = (names.DATA, names.OF_SET, names.HALF_WRITTEN)
    return {p for p in contents.files.keys() - needed if any(one.fullmatch(p) for one in patterns)}


def table_files(lake: Lake) -> set[str]:
    """Returns the copies of item and user tables that later builds may use, named by no record."""
    cached = (facts.snapshot + facts.rejected for facts in read_inventory(lake).values())
    kept = (table.snapshot.paths for table in read_kept_tables(lake).values())
    return {path for paths in (*cached, *kept) for path in paths}


def plan_cleaning(
    contents: Contents, kept: Collection[str], left_table: Collection[str], cutoff: datetime
) -> list[str]:
    """Returns the files that have been out of use since the cutoff.

    A shard set goes whole, by the time of its newest file, which is written as it loses its last
    day. Only the table's log knows when files of units went out of use: those that `left_table`.
    """
    groups = defaultdict(list)
    for path in unnamed_files(contents, kept):
        of_set = names.OF_SET.fullmatch(path)
        groups[of_set[1] if of_set and of_set[1] not in contents.manifests else path].append(path)
    has_log = contents.table.version >= 0
    return sorted(
        path
        for paths in groups.values()
        if all(contents.files[path].written <= cutoff for path in paths)
        for path in paths
        if path in left_table
        or not (has_log and path.startswith("units/") and names.DATA.fullmatch(path))
    )
