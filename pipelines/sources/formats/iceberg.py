"""Reads an Iceberg table through PyIceberg: by its catalog, its folder or a metadata file."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import Listed, SourceFile, cannot_read
from ctxunits.pipelines.sources.formats.base import FormatReader, Pick, Record, records_of
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.slices import day_label
from ctxunits.pipelines.sources.table_parts import is_divisible, part_of, raw_batches, time_column
from ctxunits.schemas.config import Source
from ctxunits.schemas.config.sources import ICEBERG_CATALOG
from ctxunits.schemas.errors import ConfigError, CtxunitsError, InputError

if TYPE_CHECKING:
    from pyiceberg.io import FileIO
    from pyiceberg.table import FileScanTask, Table
    from pyiceberg.table.metadata import TableMetadata

_METADATA = re.compile(r"(.*)/metadata/(v?(\d+)[^/]*\.metadata\.json(?:\.gz)?)")
_BY_CATALOG = f"name it through its catalog, as {ICEBERG_CATALOG}CATALOG/NAMESPACE.TABLE"
_PART_BYTES = 256 * 2**20
"""A larger day is dealt into several parts, so that several tasks read it."""


@dataclass(frozen=True)
class _Rows:
    """Some data files with their deletes, and all that a task needs to read them."""

    metadata: "TableMetadata"
    io: "FileIO"
    tasks: list["FileScanTask"]


class Reader(FormatReader):
    title, log_folder, scheme = "Iceberg", "metadata", ICEBERG_CATALOG

    def read(self, file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
        return _read(file, layout.columns_among, values)

    def sample(self, file: SourceFile) -> Iterator[Record]:
        return records_of(_read(file, list, 2**20))

    def is_log(self, path: str) -> bool:
        return bool(_METADATA.fullmatch(path))

    def tables_among(self, files: dict[str, Listed]) -> dict[str, Listed]:
        """A table's version is the name of its newest metadata file, or empty if none is."""
        versions = defaultdict(list)
        for found in filter(None, map(_METADATA.fullmatch, files)):
            versions[found[1]].append((int(found[3]), found[2]))
        tables = {}
        for table, named in versions.items():
            size = sum(one.size for name, one in files.items() if name.startswith(f"{table}/"))
            newest = max(named)[1]
            is_sure = newest.startswith("v") or _is_one_line([number for number, _ in named])
            written = files[f"{table}/metadata/{newest}"].version
            tables[table] = Listed(size, newest if is_sure else "", "iceberg", written)
        return tables

    def look_up(self, address: str) -> Listed:
        with _reading(address):
            return Listed(0, _from_catalog(address).metadata_location.rpartition("/")[2], "iceberg")

    def doubt(self, file: SourceFile, source: Source) -> str:
        # Only a Hadoop catalog commits by renaming the file to `v7.metadata.json`.
        if file.path.startswith(self.scheme) or _is_metadata(file) or file.version.startswith("v"):
            return ""
        if not file.version:
            return f"has metadata files of failed commits or of another table; {_BY_CATALOG}"
        if source.format != "iceberg":
            return (
                f"is an Iceberg table whose catalog alone knows the last commit; {_BY_CATALOG}, or "
                "set this key to iceberg to trust its newest metadata file"
            )
        return ""

    def parts(self, file: SourceFile, layout: Layout) -> list[SourceFile]:
        with _reading(file.path):
            whole = _plan(file)
            schema = whole.metadata.schema()
            mapped = layout.columns_among(field.name for field in schema.fields)
            # A column that is renamed or retyped changes what the same files say.
            fields = [field.model_dump_json() for field in schema.fields if field.name in mapped]
            groups = _grouped(whole, layout) if is_divisible(file, layout) else {}
        return [
            part_of(
                file,
                label,
                [*fields, *map(_stamp, tasks)],
                sum(task.file.file_size_in_bytes for task in tasks),
                replace(whole, tasks=tasks),
            )
            for label, tasks in (groups or {"": whole.tasks}).items()
        ]

    def written_at(self, file: SourceFile) -> int:
        with _reading(file.path):
            return int((file.rows or _plan(file)).metadata.last_updated_ms)


def _is_one_line(numbers: list[int]) -> bool:
    """Whether these versions show no rival for the newest, and no table that was made anew."""
    first, last = min(numbers), max(numbers)
    return numbers.count(last) == 1 >= numbers.count(0) and len({*numbers}) == last - first + 1


def _is_metadata(file: SourceFile) -> bool:
    return bool(_METADATA.fullmatch(file.path))


@contextmanager
def _reading(path: str) -> Iterator[None]:
    """Catalogs and stores each have their own errors. They are not chained: some quote keys."""
    if not find_spec("pyiceberg"):
        raise ConfigError(f"{path}: to read an Iceberg table, install ctxunits[iceberg]")
    try:
        yield
    except CtxunitsError:
        raise
    except Exception as error:
        if "equality deletes" in str(error):
            raise InputError(
                f"{path}: it has equality deletes, which PyIceberg cannot apply; compact the "
                "table, or read it on Spark with format: catalog"
            ) from None
        raise cannot_read(path, error) from None


def _from_catalog(address: str) -> "Table":
    from pyiceberg.catalog import load_catalog

    catalog, _, name = address.removeprefix(ICEBERG_CATALOG).partition("/")
    if not (catalog and name):
        raise ConfigError(f"{address}: write it as {ICEBERG_CATALOG}CATALOG/NAMESPACE.TABLE")
    return load_catalog(catalog).load_table(name)


def _from_files(file: SourceFile) -> "Table":
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io.fsspec import SCHEME_TO_FS, FsspecFileIO
    from pyiceberg.io.pyarrow import PyArrowFileIO
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable

    if not (_is_metadata(file) or file.version):
        raise InputError(f"{file.path}: its newest version cannot be told; {_BY_CATALOG}")
    location = file.path if _is_metadata(file) else f"{file.path}/metadata/{file.version}"
    # A store is reached by the same client, and so the same credentials, as any other source.
    is_store = "://" in location and location.partition("://")[0] in SCHEME_TO_FS.keys() - {"file"}
    io = FsspecFileIO({}) if is_store else PyArrowFileIO()
    metadata = FromInputFile.table_metadata(io.new_input(location))
    if _place(metadata.location) != _place(location.rpartition("/metadata/")[0]):
        raise InputError(
            f"{file.path}: its metadata names the files under {metadata.location}, from where it "
            "was copied or moved; name the table there"
        )
    return StaticTable((file.path,), metadata, location, io, NoopCatalog("files"))


def _place(location: str) -> str:
    """Returns a location without what differs between two ways to write it."""
    if location.startswith(("/", "file:")):
        return str(Path(re.sub(r"^file:/*", "/", location)).resolve())
    return re.sub(r"@[^/]*", "", location.partition("://")[2], count=1).rstrip("/")


def _plan(file: SourceFile) -> _Rows:
    """Returns all the rows of the table's current snapshot."""
    table = _from_catalog(file.path) if file.path.startswith(ICEBERG_CATALOG) else _from_files(file)
    tasks = sorted(table.scan().plan_files(), key=lambda task: task.file.file_path)
    history: dict[str, list[Any]] = {"snapshots": [], "snapshot_log": [], "metadata_log": []}
    return _Rows(table.metadata.model_copy(update=history), table.io, tasks)


def _stamp(task: "FileScanTask") -> str:
    return " ".join([task.file.file_path, *sorted(one.file_path for one in task.delete_files)])


def _grouped(rows: _Rows, layout: Layout) -> dict[str, list["FileScanTask"]]:
    """Groups the data files by the day of their newest row, or else by their partition."""
    from pyiceberg.conversions import from_bytes
    from pyiceberg.types import DateType

    schema = rows.metadata.schema()
    arrow = schema.as_arrow()
    name = time_column(layout, dict(zip(arrow.names, arrow.types, strict=True)))
    times = next((field for field in schema.fields if field.name == name), None)

    def label_of(task: "FileScanTask") -> str:
        day = None
        if times and (bound := (task.file.upper_bounds or {}).get(times.field_id)):
            newest = from_bytes(times.field_type, bound)  # type: ignore[arg-type]
            day = day_label(newest * 86_400 if times.field_type == DateType() else newest)
        partition = task.file.partition
        values = ",".join(str(partition[at]) for at in range(len(partition)))
        return day or re.sub(r"[^\w,.-]", "_", values) or "rows"

    groups, sizes = defaultdict(list), defaultdict[str, int](int)
    for task in rows.tasks:
        label = label_of(task)
        number = sizes[label] // _PART_BYTES
        groups[f"{label} {number + 1}" if number else label].append(task)
        sizes[label] += task.file.file_size_in_bytes
    return groups


def _read(file: SourceFile, pick: Pick, values: int) -> Iterator[RawBatch]:
    with _reading(file.path):
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.io.pyarrow import ArrowScan
        from pyiceberg.schema import Schema

        rows: _Rows = file.rows or _plan(file)
        fields = rows.metadata.schema().fields
        header = tuple(field.name for field in fields)
        columns = pick(list(header))
        wanted = Schema(*(field for field in fields if field.name in columns))
        yield RawBatch(pl.DataFrame(wanted.as_arrow().empty_table()), header=header)
        scan = ArrowScan(rows.metadata, rows.io, wanted, AlwaysTrue())
        # Given all the files at once, PyIceberg would hold them all at once.
        batches = (batch for task in rows.tasks for batch in scan.to_record_batches([task]))
        yield from raw_batches(batches if columns else (), header, values)
