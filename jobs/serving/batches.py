"""`score`: the probabilities of many requests, from shards or from JSON Lines, as Parquet."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctxunits.jobs.serving.models import Model, Where, load_model
from ctxunits.jobs.serving.outputs import output_file, write_scores
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.model.training.evaluation import MAX_TOKENS
from ctxunits.pipelines.features.encoding import fixed_lists
from ctxunits.pipelines.online.encoder import Encoded
from ctxunits.pipelines.shards.chains import Block
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.snapshot import Days, Snapshot
from ctxunits.schemas.errors import InputError

Line = tuple[int, bytes]

_LINES_AT_ONCE, _BYTES_AT_ONCE = 2_000, 2**25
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
    out, loaded = output_file(out), load_model(model, device)
    snapshot = Snapshot.open(lake, days, schema=loaded.schema)
    stored = snapshot.rules
    if replace(stored, max_units=min(stored.max_units, loaded.rules.max_units)) != loaded.rules:
        raise InputError(f"{lake}: its history or targets are not set as {model} was trained")
    tables = (_score_block(loaded, snapshot, block) for block in snapshot.blocks())
    return write_scores(tables, out)


def score_requests(
    model: Where, requests: Where, out: Where, lake: Where | None = None, *, device: str = "cpu"
) -> int:
    """Scores a file with a request on each line. Returns the rows written."""
    if (out := output_file(out)).resolve() == Path(requests).resolve():
        raise InputError(f"{out}: it holds the requests; name another file to write")
    scorer = Scorer(model, lake, device=device)
    lines = _read_lines(Path(requests), scorer.model.config.limits.line_length)
    return write_scores((_score_lines(scorer, part, requests) for part in _parts(lines)), out)


def _score_block(model: Model, snapshot: Snapshot, block: Block) -> pa.Table:
    joined, index = snapshot.joined(block), snapshot.index(block)
    timelines, gatherer = joined.timelines(), Gatherer(joined, model.schema, model.rules)
    tokens = np.empty(len(gatherer), np.int64)
    tokens[gatherer.indexed] = index.tokens(model.schema.extra_tokens, model.rules.max_units)
    cuts = np.flatnonzero(np.diff(tokens.cumsum() // MAX_TOKENS[model.device.type])) + 1
    batches = map(gatherer.batch, np.split(np.arange(len(gatherer)), cuts))
    click, exposure = map(np.concatenate, zip(*map(model.probabilities, batches), strict=True))
    units = np.repeat(gatherer.examples.units, np.diff(gatherer.examples.offsets))
    item_ids = timelines.items["item_id"].take(gatherer.candidate_rows())
    ids = timelines.units.select(_OF_REQUEST).take(units).append_column("item_id", item_ids)
    return _with_scores(ids, click, exposure)


def _score_lines(scorer: Scorer, lines: Sequence[Line], file: Where) -> pa.Table:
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
    asked = encoded.candidates
    shared = {name: pa.repeat(getattr(asked, name), len(asked.rows)) for name in _OF_REQUEST}
    ids = pa.table(shared | {"item_id": asked.rows["item_id"].to_arrow()})
    scores = _with_scores(ids, click[encoded.places], exposure[encoded.places])
    return scores.append_column("line", pa.repeat(line, len(scores)))


def _with_scores(ids: pa.Table, click: NDArray[Any], exposure: NDArray[Any]) -> pa.Table:
    return (
        ids.cast(_IDS)
        .append_column("click", pa.array(click[:, 0]))
        .append_column("click_by_position", fixed_lists(click[:, 1:]))
        .append_column("exposure", pa.array(exposure))
    )


def _read_lines(file: Path, longest: int) -> Iterator[Line]:
    """Yields each line that is not blank, with its number."""
    try:
        with io.BufferedReader(pa.input_stream(file)) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(longest + 1), b""), 1):
                if len(line) > longest:
                    raise InputError(f"{file}: line {number}: it is over limits.line_length")
                if line.strip():
                    yield number, line
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error}") from None


def _parts(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Groups as many lines as may wait in memory while one pass fetches their timelines."""
    part: list[Line] = []
    size = 0
    for number, line in lines:
        part.append((number, line))
        size += len(line)
        if len(part) == _LINES_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield part
            part, size = [], 0
    if part:
        yield part


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at character {error.pos + 1}"
        raise InputError(f"not JSON: {cause}; each line must hold one whole request") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON: {error}") from None


@contextmanager
def _blame(file: Where, line: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: line {line}: {error}") from None
