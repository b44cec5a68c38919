"""Reads a Delta table at one version, through its log, since its files hold deleted rows too."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import polars as pl
import pyarrow as pa

from ctxunits.pipelines.sources.batches import PART, RawBatch
from ctxunits.pipelines.sources.files import Listed, SourceFile, cannot_read, modified_time
from ctxunits.pipelines.sources.formats.base import FormatReader, Pick, Record, records_of
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.slices import DataFile, slice_table
from ctxunits.pipelines.sources.table_parts import (
    NeedsSpark,
    is_divisible,
    part_of,
    raw_batches,
    time_column,
)

if TYPE_CHECKING:
    from deltalake import DeltaTable

_COMMIT = re.compile(r"(.*)/_delta_log/(\d{20})\.json")
_UNSUPPORTED = re.compile(r"(?i)unsupported.*features?|feature.*not supported|reader version")
_IN_ORDER = {"datafusion.execution.target_partitions": "1"}
"""One stream gives the rows in the order of their files. Parts are read side by side anyway."""


@dataclass(frozen=True)
class _Rows:
    """The rows of a table that meet a SQL condition."""

    table: SourceFile
    condition: str


class Reader(FormatReader):
    title, log_folder, is_scanned_by_spark = "Delta", "_delta_log", True

    def read(self, file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
        return _read(file, layout.columns_among, values)

    def sample(self, file: SourceFile) -> Iterator[Record]:
        return records_of(_read(file, list, 2**20))

    def tables_among(self, files: dict[str, Listed]) -> dict[str, Listed]:
        commits = {found[1]: found for found in map(_COMMIT.fullmatch, sorted(files)) if found}
        tables = {}
        for table, newest in commits.items():
            size = sum(one.size for name, one in files.items() if name.startswith(f"{table}/"))
            # A table that was made anew cannot share the size and time of its newest commit.
            identity = f"{files[newest[0]].size} {files[newest[0]].version}"
            tables[table] = Listed(size, str(int(newest[2])), "delta", identity)
        return tables

    def parts(self, file: SourceFile, layout: Layout) -> list[SourceFile]:
        # The ids of an anonymous log come from the numbers of its rows in the whole table.
        if not is_divisible(file, layout) or layout.source.is_anonymous:
            return [file]
        try:
            with _reading(file):
                table = _open(file)
                schema = pa.schema(table.schema().to_arrow())
                column = time_column(layout, dict(zip(schema.names, schema.types, strict=True)))
                files = _data_files(table, schema.field(column) if column else None)
        except NeedsSpark:
            return [file]
        # A column that is renamed or retyped changes what the same files say.
        mapped = layout.columns_among(schema.names)
        fields = [
            _in_order(field.to_json()) for field in table.schema().fields if field.name in mapped
        ]
        return [
            part_of(
                file,
                one.label,
                [*fields, *one.cuts, *(own.stamp for own in one.files)],
                sum(own.size for own in one.files),
                _Rows(file, one.condition),
            )
            for one in slice_table(files, column)
        ] or [file]

    def written_at(self, file: SourceFile) -> int:
        return modified_time(f"{file.path}/_delta_log/{int(file.version):020}.json")

    def open_in_spark(self, session: Any, files: Sequence[SourceFile]) -> Any:
        table = files[0].rows.table if files[0].rows else files[0]
        frame = session.read.format("delta").option("versionAsOf", table.version).load(table.path)
        if not files[0].rows:
            return frame
        conditions = [f"({file.rows.condition})" for file in files]
        cases = " ".join(f"WHEN {one} THEN {number}" for number, one in enumerate(conditions))
        return frame.where(" OR ".join(conditions)).selectExpr("*", f"CASE {cases} END AS {PART}")


def _read(file: SourceFile, pick: Pick, values: int) -> Iterator[RawBatch]:
    whole, condition = (file.rows.table, file.rows.condition) if file.rows else (file, None)
    with _reading(whole):
        table = _open(whole)
        schema = pa.schema(table.schema().to_arrow())
        header, columns = tuple(schema.names), pick(schema.names)
        yield RawBatch(pl.DataFrame(schema.empty_table().select(columns)), header=header)
        if columns:
            batches = pa.RecordBatchReader.from_stream(table.scan(columns, condition, _IN_ORDER))
            yield from raw_batches(batches, header, values)


@lru_cache(maxsize=4)
def _open(file: SourceFile) -> "DeltaTable":
    """The parts of a table share one replay of its log."""
    from deltalake import DeltaTable

    return DeltaTable(file.path, version=int(file.version))


@contextmanager
def _reading(file: SourceFile) -> Iterator[None]:
    from deltalake.exceptions import DeltaError

    try:
        yield
    except (DeltaError, OSError, ValueError, pa.ArrowException, pl.exceptions.PolarsError) as error:
        if _UNSUPPORTED.search(str(error)):
            advice = "delta-rs lacks this feature of Delta, so build with --engine spark"
            raise NeedsSpark(f"{cannot_read(file.path, error)}; {advice}") from None
        raise cannot_read(file.path, error) from None


def _data_files(table: "DeltaTable", times: pa.Field | None) -> list[DataFile]:
    actions = pa.table(table.get_add_actions())

    def whole(name: str) -> list[Any]:
        return actions[name].to_pylist() if name in actions.column_names else [None] * len(actions)

    def of_times(statistic: str) -> list[Any]:
        if times is not None and statistic in actions.column_names:
            # Under column mapping, statistics go by the name that the files use.
            name = (times.metadata or {}).get(b"delta.columnMapping.physicalName", b"").decode()
            known = actions[statistic].combine_chunks()
            if (at := known.type.get_field_index(name or times.name)) >= 0:
                return pl.Series(known.flatten()[at]).to_list()
        return [None] * len(actions)

    stamps = zip(*map(whole, ("path", "modification_time", "deletion_vector")), strict=True)
    columns = (
        *map(whole, ("size_bytes", "partition", "num_records")),
        *map(of_times, ("min", "max", "null_count")),
    )
    return [
        DataFile(
            str(stamp), size, partition or {}, low, high, nulls != 0, not rows or nulls != rows
        )
        for stamp, size, partition, rows, low, high, nulls in zip(stamps, *columns, strict=True)
    ]


def _in_order(field: str) -> str:
    """delta-rs writes a field's metadata in no fixed order."""
    return json.dumps(json.loads(field), sort_keys=True)
