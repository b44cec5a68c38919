"""The Spark engine. No row passes through the driver.

Rows travel between tasks as compressed Arrow batches, each one binary value to Spark. Spark
schedules, shuffles and retries them, but never converts them to its own rows and back, which would
cost more than all the stages together.
"""

import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby
from typing import Any, cast

import polars as pl
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import monotonically_increasing_id

from ctxunits.jobs.engines.base import Dataset, Item, Result, Stage, Task
from ctxunits.jobs.engines.shuffle_blocks import ShuffleBlock, deal, unpack_in_pieces
from ctxunits.jobs.engines.spark_session import SETTINGS, start_session
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.sources import READERS, SourceReader
from ctxunits.pipelines.sources.batches import ROW_NUMBER
from ctxunits.pipelines.sources.files import cannot_read
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.rows import Key, Rows
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import CtxunitsError

Batches = Iterable[pa.RecordBatch]
Blocks = Iterator[tuple[int, bytes]]
"""Rows with their bucket, or a pickled result for the driver with `_RESULT`."""

_BLOCKS = "bucket int, payload binary"
_RESULT = -1
_TASK_BYTES = 128 * 2**20
_FAN_OUT = 1024
"""A task spends a millisecond on each bucket that it deals to, so far more take two steps."""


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
        self._settings: dict[str, str | None] = {}
        self._cached: list[DataFrame] = []

    @property
    def session(self) -> SparkSession:
        if self._session is None:
            # The engine passes only Arrow batches, so Spark's doubts about pandas do not apply.
            warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
            found = self._given or SparkSession.getActiveSession()
            self._session, self._is_own = found or self._start(), found is None
            self._settings = {key: self._session.conf.get(key) for key in SETTINGS}
            self._configure(dict(SETTINGS))
        return self._session

    @property
    def slots(self) -> int:
        return self.session.sparkContext.defaultParallelism

    def scan(self, scans: Sequence[Scan], more: Dataset | None) -> tuple[Dataset, list[FileFacts]]:
        assert more is None or isinstance(more, Shuffled)
        tables = [scan for scan in scans if READERS[scan.file.format].is_scanned_by_spark]
        files = [scan for scan in scans if scan not in tables]
        tasks = max(self.slots, sum(scan.file.size for scan in files) // _TASK_BYTES)
        frames = [self._spread(files, tasks, lambda scan: _scanned(scan.read()))]
        frames += [scan_frame(self._open(scan), scan) for scan in tables]
        frame = reduce(DataFrame.union, frames).persist(StorageLevel.DISK_ONLY)
        self._cached.append(frame)
        sized: list[tuple[int, FileFacts]] = results_of(frame)
        rows = Shuffled(frame.filter(frame.bucket != _RESULT), sum(size for size, _ in sized))
        if more is not None:
            rows = Shuffled(rows.blocks.union(more.blocks), rows.size + more.size)
        # A table with no rows gives Spark no batch to map.
        return rows, [facts for _, facts in sized] + [scan.facts() for scan in tables]

    def map(self, task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        def run(numbered: tuple[int, Item]) -> Blocks:
            yield _RESULT, pickle.dumps((numbered[0], task(numbered[1])))

        results = dict(results_of(self._spread(list(enumerate(items)), len(items), run)))
        return [results[number] for number in range(len(items))]

    def close(self) -> None:
        if self._session is not None and self._is_own:
            self._session.stop()
        elif self._session is not None:
            for frame in self._cached:
                frame.unpersist()
            self._configure(self._settings)
        self._session, self._cached = None, []

    def _configure(self, settings: dict[str, str | None]) -> None:
        for key, value in settings.items():
            if value is not None:
                self.session.conf.set(key, value)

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

    def _open(self, scan: Scan) -> DataFrame:
        """Tables are read by Spark itself, which honours deletion vectors and catalogs."""
        try:
            return cast(DataFrame, READERS[scan.file.format].open_in_spark(self.session, scan.file))
        except AnalysisException as error:
            raise cannot_read(scan.file.path, error) from error


@dataclass(frozen=True)
class Shuffled:
    blocks: DataFrame
    size: int = 0

    def heads(self) -> "Shuffled":
        return self._each(ShuffleBlock.heads)

    def regroup(
        self, key: Key, buckets: int, stage: Stage, requests: Ints | None = None
    ) -> "Shuffled":
        def work(batches: Batches) -> Blocks:
            for bucket, pieces in buckets_in(batches):
                yield from ((bucket, ShuffleBlock.of(rows).encode()) for rows in stage(pieces))

        if requests is None:
            return replace(self, blocks=_map(self.by_bucket(key, buckets), work))
        chosen = self._each(lambda block: block.divide(requests)[0]).regroup(key, buckets, stage)
        rest = self._each(lambda block: block.divide(requests)[1])
        return replace(self, blocks=chosen.blocks.union(rest.blocks))

    def reduce(self, buckets: int, task: Task[Result]) -> list[Result]:
        def work(batches: Batches) -> Blocks:
            return ((_RESULT, pickle.dumps(task(*bucket))) for bucket in buckets_in(batches))

        return results_of(_map(self.by_bucket("user", buckets), work))

    def by_bucket(self, key: Key, buckets: int) -> DataFrame:
        """A partition for each bucket."""
        is_wide = buckets >= 4 * _FAN_OUT
        blocks = _shuffle(self.blocks, key, _FAN_OUT) if is_wide else self.blocks
        return _shuffle(blocks, key, buckets)

    def _each(self, change: Callable[[ShuffleBlock], ShuffleBlock]) -> "Shuffled":
        def work(batches: Batches) -> Blocks:
            for bucket, payload in _unpacked(batches):
                yield bucket, change(ShuffleBlock.decode(payload)).encode()

        return replace(self, blocks=_map(self.blocks, work, to_driver=False))


def _shuffle(blocks: DataFrame, key: Key, buckets: int) -> DataFrame:
    def split(batches: Batches) -> Blocks:
        decoded = (ShuffleBlock.decode(payload) for _, payload in _unpacked(batches))
        return ((bucket, share.encode()) for bucket, share in deal(decoded, key, buckets))

    shares = _map(blocks, split, to_driver=False)
    return shares.repartitionById(buckets, shares.bucket)


def scan_frame(table: DataFrame, scan: Scan) -> DataFrame:
    """Maps the rows of a table that Spark scans, which reads only the mapped columns."""

    def work(batches: Batches) -> Blocks:
        mapped = (scan.reader.map(pl.DataFrame(batch), scan.file.path) for batch in batches)
        return _scanned(map(scan.accept, mapped))

    return _map(mapped_columns(table, scan.reader), work)


def mapped_columns(table: DataFrame, reader: SourceReader) -> DataFrame:
    names = reader.layout.columns_among(table.columns)
    if reader.layout.source.is_anonymous:
        table = table.withColumn(ROW_NUMBER, monotonically_increasing_id())
        names.append(ROW_NUMBER)
    return table.select(*(f"`{name.replace('`', '``')}`" for name in names))


def buckets_in(batches: Batches) -> Iterator[tuple[int, Iterator[Rows]]]:
    """The rows in a partition of `by_bucket`, unless it is empty."""
    for bucket, shares in groupby(_unpacked(batches), lambda share: share[0]):
        yield bucket, unpack_in_pieces(ShuffleBlock.decode(payload) for _, payload in shares)


def _scanned(batches: Iterable[tuple[Rows, FileFacts]]) -> Blocks:
    for rows, facts in batches:
        if len(rows):
            yield 0, ShuffleBlock.of(rows).encode()
        yield _RESULT, pickle.dumps((rows.load, facts))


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
    found = blocks.filter(blocks.bucket == _RESULT).collect()
    results = [pickle.loads(row.payload) for row in found]
    for error in (result for result in results if isinstance(result, CtxunitsError)):
        raise error
    return results
