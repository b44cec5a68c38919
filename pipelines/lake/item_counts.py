"""The files of item counts, from which a task can read one range of the items' hashes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.lake.files import Lake, row_groups_within
from ctxunits.pipelines.lake.units_table import ALL_HASHES
from ctxunits.pipelines.shards.manifest import Hashes
from ctxunits.pipelines.stages.rows import hash_range

RANGE_ROWS = 2**20
"""The rows of counts that one task takes. It peaks at 200 bytes a row, if all items differ."""
_ROW_GROUP_ROWS = 2**15


@dataclass(frozen=True)
class ByItem:
    """Rows with a column `item`: in memory, or in the file at a path."""

    content: pa.Table | str
    rows: int
    items: Hashes = ALL_HASHES
    """No item's hash lies outside this range."""

    def overlaps(self, items: Hashes) -> bool:
        return self.items[0] <= items[1] and items[0] <= self.items[1]


def item_ranges(rows: int) -> list[Hashes]:
    """Returns equal ranges of the items' hashes, enough that one task can take each one's rows."""
    count = max(1, -(-rows // RANGE_ROWS))
    return [hash_range(number, count) for number in range(count)]


def paths_of(parts: Iterable[ByItem]) -> list[str]:
    return [part.content for part in parts if isinstance(part.content, str)]


def write_by_item(lake: Lake, day: date | None, rows: pa.Table) -> ByItem:
    """Writes a day's counts, or with no day a job's own rows. Many are put in order of item."""
    items = rows["item"].to_numpy()
    if len(rows) > _ROW_GROUP_ROWS:
        rows = rows.take(items.argsort())
    path, _ = lake.write_parquet(
        f"counts/{day or 'undated'}",
        rows,
        row_group_size=_ROW_GROUP_ROWS,
        write_statistics=["item"],
        use_dictionary=[name for name in rows.column_names if name != "item"],
    )
    return ByItem(path, len(rows), (int(items.min()), int(items.max())) if len(rows) else (0, 0))


def describe_counts(lake: Lake, path: str) -> ByItem:
    """Returns what the footer of a file of counts says of it."""
    with lake.open_parquet(path) as parquet:
        footer, place = parquet.metadata, parquet.schema_arrow.names.index("item")
    groups = (footer.row_group(n).column(place).statistics for n in range(footer.num_row_groups))
    ends = [end for held in groups for end in ((held.min, held.max) if held else ALL_HASHES)]
    return ByItem(path, footer.num_rows, (min(ends), max(ends)) if footer.num_rows else (0, 0))


def read_by_item(lake: Lake, parts: Iterable[ByItem], schema: pa.Schema, items: Hashes) -> pa.Table:
    """Returns the rows of these parts whose item lies in a range."""
    is_inside = (pc.field("item") >= items[0]) & (pc.field("item") <= items[1])
    tables = [schema.empty_table()]
    for part in (part for part in parts if part.overlaps(items)):
        is_whole = items[0] <= part.items[0] and part.items[1] <= items[1]
        tables += (t if is_whole else t.filter(is_inside) for t in _tables(lake, part, items))
    return pa.concat_tables(tables, promote_options="permissive")


def _tables(lake: Lake, part: ByItem, items: Hashes) -> Iterator[pa.Table]:
    if not isinstance(part.content, str):
        yield part.content
    elif part.rows:
        with lake.open_parquet(part.content) as parquet:
            for group in row_groups_within(parquet, "item", items):
                yield parquet.read_row_group(group, use_threads=False)


def sum_counts(lake: Lake, schema: pa.Schema, job: tuple[date, Sequence[ByItem], Hashes]) -> ByItem:
    """Writes the sums of some parts of a day's counts, for one range of items."""
    day, parts, items = job
    counts = pl.DataFrame(read_by_item(lake, parts, schema, items)).rechunk()
    sums = counts.group_by("day", "item", "period").sum()
    return write_by_item(lake, day, sums.to_arrow().cast(schema))
