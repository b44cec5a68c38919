"""`score`: the probabilities of many requests, from shards or from JSON Lines, as Parquet."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from ctxunits.jobs.outputs import output_file, write_tables
from ctxunits.jobs.serving.models import Model, Predictor, Probabilities, Where, load_for_shards
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.model.training.evaluation import MAX_TOKENS
from ctxunits.pipelines.features.encoding import fixed_lists
from ctxunits.pipelines.online.encoder import Encoded
from ctxunits.pipelines.shards.chains import Block
from ctxunits.pipelines.shards.flat import IDS, OF_REQUEST, batches_with_ids, label_columns
from ctxunits.pipelines.shards.snapshot import Days, Snapshot
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.schemas.errors import InputError

Line = tuple[int, bytes]

_LINES_AT_ONCE, _BYTES_AT_ONCE = 2_000, 2**25


def score_shards(
    model: Where, lake: Where, out: Where, days: Days | None = None, *, device: str = "cpu"
) -> int:
    """Scores every candidate of the published days, or of some. Returns the rows written."""
    out, published = output_file(out), Snapshot.open(lake, days)
    stored = published.rules
    loaded, rules = load_for_shards(model, device, stored)
    snapshot = Snapshot(published.store, published.versions, loaded.schema)
    if replace(stored, max_units=min(stored.max_units, rules.max_units)) != rules:
        raise InputError(f"{lake}: its history or targets are not set as {model} was trained")
    tables = (_score_block(loaded, rules, snapshot, block) for block in snapshot.blocks())
    return write_tables(tables, out)


def score_requests(
    model: Where, requests: Where, out: Where, lake: Where | None = None, *, device: str = "cpu"
) -> int:
    """Scores a file with a request on each line. Returns the rows written."""
    if (out := output_file(out)).resolve() == Path(requests).resolve():
        raise InputError(f"{out}: it holds the requests; name another file to write")
    scorer = Scorer(model, lake, device=device)
    lines = _read_lines(Path(requests), scorer.model.config.limits.line_length)
    return write_tables((_score_lines(scorer, part, requests) for part in _parts(lines)), out)


def _score_block(
    model: Predictor, rules: ExampleRules, snapshot: Snapshot, block: Block
) -> pa.Table:
    return pa.concat_tables(
        _table(ids, model.probabilities(batch), label_columns(batch.labels, model.schema.actions))
        for batch, ids in batches_with_ids(snapshot, block, rules, MAX_TOKENS[model.device.type])
    )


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
    scores = model.probabilities(encoded.batch).take(encoded.places)
    asked = encoded.candidates
    shared = {name: pa.repeat(getattr(asked, name), len(asked.rows)) for name in OF_REQUEST}
    ids = pa.table(shared | {"item_id": asked.rows["item_id"].to_arrow()})
    return _table(ids.cast(IDS), scores, {"line": pa.repeat(line, len(ids))})


def _table(ids: pa.Table, scores: Probabilities, more: dict[str, pa.Array]) -> pa.Table:
    """The ids, the scores and then more columns. Several actions also stand under their names."""
    columns = {name: ids[name] for name in ids.column_names} | _by_position("click", scores.click)
    columns["exposure"] = pa.array(scores.exposure)
    for action, own in scores.actions.items() if len(scores.actions) > 1 else ():
        columns |= _by_position(f"score_{action}", own)
    return pa.table(columns | more)


def _by_position(name: str, scores: NDArray[Any]) -> dict[str, pa.Array]:
    return {name: pa.array(scores[:, 0]), f"{name}_by_position": fixed_lists(scores[:, 1:])}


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
