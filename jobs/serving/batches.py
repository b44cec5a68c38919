"""`score`: the probabilities of many requests, from shards or from JSON Lines, as Parquet."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ctxunits.jobs.serving.encoder import Encoded
from ctxunits.jobs.serving.models import Model, Where, load_model
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.model.training.evaluation import MAX_TOKENS
from ctxunits.pipelines.features.encoding import fixed_lists
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.snapshot import Block, Days, Snapshot
from ctxunits.schemas.errors import InputError

_LINES_AT_ONCE = 2_000
"""Their users' timelines are fetched in one pass over the lake."""
_OF_REQUEST = ("request_id", "user_id", "domain", "time")
_IDS = pa.schema(
    [
        *((name, pa.string()) for name in _OF_REQUEST[:-1]),
        ("time", pa.timestamp("ms", "UTC")),
        ("item_id", pa.string()),
    ]
)


def score_shards(
    model: Where, lake: Where, out: Where, days: Days | None = None, *, device: str = "cpu"
) -> int:
    """Scores every candidate of the published days, or of some. Returns the rows written."""
    loaded = load_model(model, device)
    snapshot = Snapshot.open(lake, days, schema=loaded.schema)
    stored = snapshot.rules
    if replace(stored, max_units=min(stored.max_units, loaded.rules.max_units)) != loaded.rules:
        raise InputError(f"{lake}: its history or targets are not set as {model} was trained")
    tables = (_score_block(loaded, snapshot, block) for block in snapshot.blocks())
    return _write(tables, Path(out))


def score_requests(
    model: Where, requests: Where, out: Where, lake: Where | None = None, *, device: str = "cpu"
) -> int:
    """Scores a file with a request on each line. Returns the rows written."""
    scorer = Scorer(model, lake, device=device)
    lines = _read_lines(Path(requests), scorer.model.config.limits.line_length)
    chunks = iter(lambda: list(islice(lines, _LINES_AT_ONCE)), [])
    return _write((_score_lines(scorer, chunk, requests) for chunk in chunks), Path(out))


def _score_block(model: Model, snapshot: Snapshot, block: Block) -> pa.Table:
    timelines, index = snapshot.timelines(block), snapshot.index(block)
    gatherer = Gatherer(timelines, model.schema, model.rules)
    tokens = index.tokens(model.schema.extra_tokens, model.rules.max_units)[block.serves(index.day)]
    cuts = np.flatnonzero(np.diff(tokens.cumsum() // MAX_TOKENS[model.device.type])) + 1
    batches = map(gatherer.batch, np.split(np.arange(len(gatherer)), cuts))
    click, exposure = map(np.concatenate, zip(*map(model.probabilities, batches), strict=True))
    units = np.repeat(gatherer.examples.units, np.diff(gatherer.examples.offsets))
    item_ids = timelines.items["item_id"].take(gatherer.candidate_rows())
    ids = timelines.units.select(_OF_REQUEST).take(units).append_column("item_id", item_ids)
    return _with_scores(ids, click, exposure)


def _score_lines(scorer: Scorer, lines: Sequence[tuple[int, bytes]], file: Where) -> pa.Table:
    encoder, targets = scorer.encoder, []
    for number, line in lines:
        with _blame(file, number):
            targets.append(encoder.read(_parse(line)))
    tables = []
    for (number, _), target, timeline in zip(lines, targets, encoder.fetch(targets), strict=True):
        with _blame(file, number):
            encoded = encoder.gather(target, timeline)
        tables.append(_score_request(scorer.model, encoded, number))
    return pa.concat_tables(tables)


def _score_request(model: Model, encoded: Encoded, line: int) -> pa.Table:
    click, exposure = model.probabilities(encoded.batch)
    time = pl.lit(encoded.batch.times[0])
    ids = encoded.candidates.select(*_OF_REQUEST[:-1], time.alias("time"), "item_id").to_arrow()
    scores = _with_scores(ids, click[encoded.places], exposure[encoded.places])
    return scores.append_column("line", pa.repeat(line, len(scores)))


def _with_scores(ids: pa.Table, click: NDArray[Any], exposure: NDArray[Any]) -> pa.Table:
    return (
        ids.cast(_IDS)
        .append_column("click", pa.array(click[:, 0]))
        .append_column("click_by_position", fixed_lists(click[:, 1:]))
        .append_column("exposure", pa.array(exposure))
    )


def _read_lines(file: Path, longest: int) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    try:
        with io.BufferedReader(pa.input_stream(file)) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(longest + 1), b""), 1):
                if len(line) > longest:
                    raise InputError(f"{file}: line {number}: it is over limits.line_length")
                if line.strip():
                    yield number, line
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error}") from None


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON: {error}") from None


@contextmanager
def _blame(file: Where, line: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: line {line}: {error}") from None


def _write(tables: Iterable[pa.Table], out: Path) -> int:
    """The file appears whole or not at all."""
    if out.is_dir():
        raise InputError(f"{out}: it is a folder; name the file to write")
    partial, rows = out.with_name(f".{out.name}.{os.getpid()}.partial"), 0
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            sink, writer = stack.enter_context(partial.open("wb")), None
            for table in tables:
                writer = writer or stack.enter_context(
                    pq.ParquetWriter(sink, table.schema, compression="zstd")
                )
                writer.write_table(table)
                rows += len(table)
        if not rows:
            raise InputError(f"{out}: not written, as there is no request to score")
        partial.replace(out)
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
    return rows
