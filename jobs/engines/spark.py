"""The Spark engine. No row passes through the driver.

Rows travel between tasks as compressed Arrow batches, each one binary value to Spark. Spark
schedules, shuffles and retries them, but never converts them to its own rows and back, which would
cost more than all the stages together.
"""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby
from typing import Any, cast

import polars as pl
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession

from ctxunits.jobs.engines.base import Dataset, Item, Result, Stage, Task
from ctxunits.jobs.engines.shuffle_blocks import ShuffleBlock, deal, unpack_in_pieces
from ctxunits.jobs.engines.spark_session import (
    BATCH_ROWS,
    SETTINGS,
    start_session,
    warn_of_memory_limit,
)
from ctxunits.jobs.engines.spark_versions import supported_release
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.sources import READERS, SourceReader
from ctxunits.pipelines.sources.batches import PART, ROW_NUMBER
from ctxunits.pipelines.sources.files import cannot_read
from ctxunits.pipelines.sources.formats.parquet import with_leaves
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.rows import Key, Rows
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import CtxunitsError

Batches = Iterable[pa.RecordBatch]
Blocks = Iterator[tuple[int, bytes]]
"""Rows with their bucket, or a pickled result for the driver with `_RESULT`."""
Read = Callable[[Batches], Iterator[ShuffleBlock]]

_BLOCKS = "bucket int, payload binary"
_RESULT = -1
_TASK_BYTES = 128 * 2**20
_PARTS_A_SCAN = 128
"""Each part adds a condition to its scan."""
_FAN_OUT = 1024
"""A task spends a millisecond on each bucket that it deals to, so far more take two steps."""
_BLOCKS_A_BATCH = "8"
"""Spark 3.5 bounds a batch only by its rows, and would hand over a whole partition of blocks."""
_SLOTS = "SELECT max(part) + 1 FROM (SELECT spark_partition_id() AS part FROM range(100000))"
"""A range has a partition for each slot."""


class SparkEngine:
    """It runs on the given session, or on the active one, or else starts its own when needed."""

    spare_memory = 0

    def __init__(
        self,
        session: SparkSession | None = None,
        *,
        config: Config | None = None,
        master: str | None = None,
    ) -> None:
        self._given, self._start = session, partial(start_session, config, master)
        self._session: SparkSession | None = None
        self._is_own = False
        self._counts_batch_bytes = True
        self._remote_slots = 0
        self._settings: dict[str, str | None] = {}
        self._cached: list[DataFrame] = []

    @property
    def session(self) -> SparkSession:
        if self._session is None:
            # The engine passes only Arrow batches, so Spark's doubts about pandas do not apply.
            warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
            found = self._given or SparkSession.getActiveSession()
            self._session, self._is_own = found or self._start(), found is None
            self._counts_batch_bytes = supported_release(self._session.version) >= (4, 0)
            for key, value in SETTINGS.items():
                self._set(key, value)
            self._expect_blocks()
            warn_of_memory_limit(self._session)
        return self._session

    @property
    def slots(self) -> int:
        session = self.session
        with suppress(PySparkException):  # Spark Connect has no context.
            return session.sparkContext.defaultParallelism
        self._remote_slots = self._remote_slots or session.sql(_SLOTS).collect()[0][0]
        return self._remote_slots

    def scan(self, scans: Sequence[Scan], more: Dataset | None) -> tuple[Dataset, list[FileFacts]]:
        assert more is None or isinstance(more, Shuffled)
        tables = [scan for scan in scans if READERS[scan.file.format].is_scanned_by_spark]
        files = [scan for scan in scans if not READERS[scan.file.format].is_scanned_by_spark]
        tasks = max(self.slots, sum(scan.file.size for scan in files) // _TASK_BYTES)
        frames = [self._spread(files, tasks, lambda scan: _scanned(scan.read()))]
        frames += [scan_frame(self._open(parts), *parts) for parts in _by_table(tables)]
        frame = union_of(frames)
        self._set(BATCH_ROWS, SETTINGS[BATCH_ROWS])
        with suppress(PySparkException):  # A serverless cluster keeps nothing, and reads again.
            self._cached.append(frame.persist(StorageLevel.DISK_ONLY))
        sized: list[tuple[int, FileFacts]] = results_of(frame)
        self._expect_blocks()
        rows = Shuffled.of(frame.filter(f"bucket != {_RESULT}"), sum(size for size, _ in sized))
        if more is not None:
            rows = Shuffled([*rows.parts, *more.parts], rows.size + more.size)
        # A table with no rows gives Spark no batch to map.
        return rows, [facts for _, facts in sized] + [scan.facts(rows={}) for scan in tables]

    def map(self, task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        def run(numbered: tuple[int, Item]) -> Blocks:
            yield _RESULT, pickle.dumps((numbered[0], task(numbered[1])))

        results = dict(results_of(self._spread(list(enumerate(items)), len(items), run)))
        return [results[number] for number in range(len(items))]

    def close(self) -> None:
        for frame in self._cached:
            with suppress(Exception):  # A lost session must not hide the error that it caused.
                frame.unpersist()
        if self._session is not None and self._is_own:
            self._session.stop()
        elif self._session is not None:
            for key, value in self._settings.items():
                if value is None:
                    self._session.conf.unset(key)
                else:
                    self._session.conf.set(key, value)
        self._session, self._cached, self._settings, self._remote_slots = None, [], {}, 0

    def _set(self, key: str, value: str) -> None:
        """Changes a setting until `close`. A serverless cluster refuses most, and does without."""
        with suppress(AnalysisException):
            before = self.session.conf.get(key, None)
            self.session.conf.set(key, value)
            self._settings.setdefault(key, before)

    def _expect_blocks(self) -> None:
        if not self._counts_batch_bytes:
            self._set(BATCH_ROWS, _BLOCKS_A_BATCH)

    def _spread(
        self, items: Sequence[Item], tasks: int, run: Callable[[Item], Blocks]
    ) -> DataFrame:
        """Deals the items out to tasks."""
        tasks = max(1, min(tasks, len(items)))

        def work(batches: Batches) -> Blocks:
            for first in (first for batch in batches for first in batch["id"].to_pylist()):
                for item in items[first::tasks]:
                    yield from run(item)

        return _map(self.session.range(tasks, numPartitions=tasks), work)

    def _open(self, parts: Sequence[Scan]) -> DataFrame:
        """Tables are read by Spark itself, which honours deletion vectors and catalogs."""
        files = [scan.file for scan in parts]
        try:
            table = READERS[files[0].format].open_in_spark(self.session, files)
            _ = table.schema  # Spark Connect looks for a table only when asked about it.
        except AnalysisException as error:
            raise cannot_read(files[0].path, error) from error
        return cast(DataFrame, table)


@dataclass(frozen=True)
class Shuffled:
    parts: Sequence[tuple[DataFrame, Read]]
    """Each frame with the work that is still to be done on it.

    That work joins the next step's, since Spark would start a Python worker for each of the two,
    and pass every block between them through the JVM.
    """
    size: int = 0

    @classmethod
    def of(cls, blocks: DataFrame, size: int = 0) -> "Shuffled":
        return cls([(blocks, _decoded)], size)

    def heads(self) -> "Shuffled":
        return self._each(ShuffleBlock.heads)

    def regroup(
        self, key: Key, buckets: int, stage: Stage, requests: Ints | None = None
    ) -> "Shuffled":
        def staged(batches: Batches) -> Iterator[ShuffleBlock]:
            for _, pieces in buckets_in(batches):
                yield from map(ShuffleBlock.of, stage(pieces))

        if requests is None:
            return replace(self, parts=[(self.by_bucket(key, buckets), staged)])
        chosen = self._each(lambda block: block.divide(requests)[0]).regroup(key, buckets, stage)
        rest = self._each(lambda block: block.divide(requests)[1])
        return replace(self, parts=[*chosen.parts, *rest.parts])

    def reduce(self, buckets: int, task: Task[Result]) -> list[Result]:
        def work(batches: Batches) -> Blocks:
            return ((_RESULT, pickle.dumps(task(*bucket))) for bucket in buckets_in(batches))

        return results_of(_map(self.by_bucket("user", buckets), work))

    def by_bucket(self, key: Key, buckets: int) -> DataFrame:
        """A partition for each bucket."""
        is_wide = buckets >= 4 * _FAN_OUT
        rows = Shuffled.of(self._shuffle(key, _FAN_OUT)) if is_wide else self
        return rows._shuffle(key, buckets)

    def _each(self, change: Callable[[ShuffleBlock], ShuffleBlock]) -> "Shuffled":
        def changed(read: Read, batches: Batches) -> Iterator[ShuffleBlock]:
            return map(change, read(batches))

        return replace(self, parts=[(frame, partial(changed, read)) for frame, read in self.parts])

    def _shuffle(self, key: Key, buckets: int) -> DataFrame:
        def split(read: Read, batches: Batches) -> Blocks:
            for bucket, share in deal(read(batches), key, buckets):
                yield unhash(bucket), share.encode()

        dealt = (_map(frame, partial(split, read), to_driver=False) for frame, read in self.parts)
        shares = union_of(dealt).repartition(buckets, "bucket")
        return shares.selectExpr("hash(bucket) AS bucket", "payload")


def unhash(value: int) -> int:
    """Returns the integer that Spark's `hash` maps to `value`, by undoing each step of Murmur3.

    Spark deals rows to partitions by that hash, so this gives each bucket a partition of its own.
    """

    def divided(number: int, factor: int) -> int:
        return number * pow(factor, -1, 2**32) % 2**32

    def rotated_back(number: int, bits: int) -> int:
        return (number >> bits | number << 32 - bits) % 2**32

    seed, length = 42, 4
    value = divided(value ^ value >> 16, 0xC2B2AE35)
    value = divided(value ^ value >> 13 ^ value >> 26, 0x85EBCA6B)
    value = divided((value ^ value >> 16 ^ length) - 0xE6546B64, 5)
    value = divided(rotated_back(value, 13) ^ seed, 0x1B873593)
    value = divided(rotated_back(value, 15), 0xCC9E2D51)
    return (value + 2**31) % 2**32 - 2**31


def union_of(frames: Iterable[DataFrame]) -> DataFrame:
    # Under Spark Connect 3.5 a frame is of another class, which `DataFrame.union` cannot take.
    return reduce(lambda first, second: first.union(second), frames)


def _by_table(scans: Sequence[Scan]) -> Iterator[list[Scan]]:
    """Yields the parts that one scan reads, since Spark plans each scan at a cost."""
    tables = defaultdict(list)
    for scan in scans:
        path = scan.file.path
        tables[scan.source, path.rpartition("#")[0] if scan.file.rows else path].append(scan)
    for parts in tables.values():
        yield from (parts[at : at + _PARTS_A_SCAN] for at in range(0, len(parts), _PARTS_A_SCAN))


def scan_frame(table: DataFrame, *parts: Scan) -> DataFrame:
    """Maps the rows of a table, or of parts of one. Spark reads only the mapped columns."""

    def work(batches: Batches) -> Blocks:
        for frame in map(to_frame, batches):
            has_parts = PART in frame.columns
            shares = frame.partition_by(PART, as_dict=True) if has_parts else {(0,): frame}
            for (number,), rows in shares.items():
                scan = parts[number]
                mapped = scan.reader.map(rows.drop(PART, strict=False), scan.file.path)
                yield from _scanned([scan.accept(mapped)])

    return _map(mapped_columns(table, parts[0].reader), work)


def mapped_columns(table: DataFrame, reader: SourceReader) -> DataFrame:
    names = [f"`{name.replace('`', '``')}`" for name in reader.layout.columns_among(table.columns)]
    if reader.layout.source.is_anonymous:
        names.append(f"monotonically_increasing_id() AS {ROW_NUMBER}")
    return table.selectExpr(*names, *{PART}.intersection(table.columns))


def to_frame(batch: pa.RecordBatch) -> pl.DataFrame:
    """Converts a batch of a table, with its times in UTC as they are in the table's files.

    Spark labels them with the session's zone, which may be one that Polars lacks, such as GMT+8.
    """

    def in_utc(kind: pa.DataType) -> pa.DataType:
        return pa.timestamp(kind.unit, "UTC") if pa.types.is_timestamp(kind) and kind.tz else kind

    schema = pa.schema([with_leaves(field, in_utc) for field in batch.schema])
    return pl.DataFrame(batch if schema == batch.schema else batch.cast(schema))


def buckets_in(batches: Batches) -> Iterator[tuple[int, Iterator[Rows]]]:
    """The rows in a partition of `by_bucket`, unless it is empty."""
    for number, (bucket, shares) in enumerate(groupby(_unpacked(batches), lambda share: share[0])):
        if number:
            raise CtxunitsError("--engine spark: this Spark dealt two buckets to one partition")
        yield bucket, unpack_in_pieces(ShuffleBlock.decode(payload) for _, payload in shares)


def _scanned(batches: Iterable[tuple[Rows, FileFacts]]) -> Blocks:
    for rows, facts in batches:
        if len(rows):
            yield 0, ShuffleBlock.of(rows).encode()
        yield _RESULT, pickle.dumps((rows.load, facts))


def _decoded(batches: Batches) -> Iterator[ShuffleBlock]:
    return (ShuffleBlock.decode(payload) for _, payload in _unpacked(batches))


def _unpacked(batches: Batches) -> Blocks:
    for batch in batches:
        for bucket, payload in zip(batch["bucket"].to_pylist(), batch["payload"], strict=True):
            if bucket != _RESULT:
                yield bucket, payload.as_py()
            elif isinstance(result := pickle.loads(payload.as_py()), CtxunitsError):
                raise result


def _map(frame: DataFrame, work: Callable[[Batches], Blocks], to_driver: bool = True) -> DataFrame:
    def run(batches: Batches) -> Iterator[pa.RecordBatch]:
        try:
            for bucket, payload in work(batches):
                yield _as_batch(bucket, payload)
        except CtxunitsError as error:
            if not to_driver:
                raise
            # A retry would not mend bad input, and the user needs the message, not Java's trace.
            yield _as_batch(_RESULT, pickle.dumps(error))

    return frame.mapInArrow(run, _BLOCKS)


def _as_batch(bucket: int, payload: bytes) -> pa.RecordBatch:
    columns = [pa.array([bucket], pa.int32()), pa.array([payload], pa.binary())]
    return pa.record_batch(columns, ["bucket", "payload"])


def results_of(blocks: DataFrame) -> list[Any]:
    found = blocks.filter(f"bucket = {_RESULT}").collect()
    results = [pickle.loads(row.payload) for row in found]
    for error in (result for result in results if isinstance(result, CtxunitsError)):
        raise error
    return results
