"""Canonical rows on their way through the stages, and the keys that they are partitioned by."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, Self, cast

import numpy as np
import polars as pl

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.grouping import Ints, ints, mix
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import BY_DEVICE, Reason

Key = Literal["user", "request"]

WORTH_RUNS = 8_192
"""In fewer rows, finding the runs of repeated values costs more than it saves."""
_ITEM_SAMPLE = 2**16
_ITEM_BYTES = 200
"""What counting an item takes beside its rows."""

_COLUMNS = {
    "source": pl.Int16,
    "file": pl.Int32,
    "user_hash": pl.Int64,
    "request_id": pl.String,
    "user_id": pl.String,
    "item_id": pl.String,
    "time": pl.Int64,
}
_PART_COLUMNS = {
    "listed": {**_COLUMNS, "domain": pl.String, "position": pl.Int32, "candidate": pl.Boolean},
    "requests": {**_COLUMNS, "domain": pl.String},
    "actions": {
        **_COLUMNS,
        "domain": pl.String,
        "position": pl.Int32,
        "action": pl.String,
        "tier": pl.Int8,
        "other_user": pl.Boolean,
    },
    "events": {**_COLUMNS, "domain": pl.String, "action": pl.String},
    "rejected": {**_COLUMNS, "reason": pl.String, "detail": pl.String},
    "links": _COLUMNS,
}
PARTS = tuple(part for part in _PART_COLUMNS if part != "links")
"""Those that hold the logs' rows, each once."""
OF_USERS = ("listed", "actions", "events")
"""Those from which units are made."""
_PART_OF_ROLE = {"exposures": "listed", "candidates": "listed", "links": "requests"}
STILL_LINKS = (Reason.NO_ITEM, Reason.UNKNOWN_ACTION)
"""A row that is set aside for one of these may be a login among other events, and links its ids."""


@cache
def _empty(part: str) -> pl.DataFrame:
    return pl.DataFrame(schema=_PART_COLUMNS[part])


@dataclass(frozen=True)
class Rows:
    """Rows by kind. `listed` holds the exposure and candidate rows.

    `requests` also holds the rows of a source of links, which likewise make no unit. `links` has a
    copy of the ids of any row that names both a user and a device, keyed by the device.

    Beside its canonical columns a row has `source`, the place of its source in the config; `file`,
    the place of its file among those of the build; and `user_hash`, which decides its bucket.
    """

    listed: pl.DataFrame = field(default_factory=lambda: _empty("listed"))
    requests: pl.DataFrame = field(default_factory=lambda: _empty("requests"))
    actions: pl.DataFrame = field(default_factory=lambda: _empty("actions"))
    events: pl.DataFrame = field(default_factory=lambda: _empty("events"))
    rejected: pl.DataFrame = field(default_factory=lambda: _empty("rejected"))
    links: pl.DataFrame = field(default_factory=lambda: _empty("links"))

    @classmethod
    def of_source(
        cls, config: Config, source: str, file: int, rows: pl.DataFrame, rejected: pl.DataFrame
    ) -> Self:
        """Sorts what the reader made of one piece of a log into rows by kind."""
        role = config.sources[source].role
        part: str = _PART_OF_ROLE.get(role, role)
        origin = {"source": list(config.sources).index(source), "file": file}
        parts = {part: _fill(rows, part, **origin, candidate=role == "candidates")}
        if len(rejected):
            parts["rejected"] = _fill(rejected.drop(*origin), "rejected", **origin)
        links = {}
        if "anonymous_id" in config.sources[source].columns:
            stated = stack([_empty("links"), *map(links_in, parts.values())])
            links = {"links": _fill(stated, "links", **origin)}
            parts = {name: f.drop("anonymous_id", strict=False) for name, f in parts.items()}
        return cls(**{name: with_user_hash(frame) for name, frame in parts.items()}, **links)

    @classmethod
    def of_links(cls, links: pl.DataFrame) -> Self:
        return cls(links=_fill(links.rename({"device": "user_hash"}), "links"))

    @classmethod
    def concat(cls, pieces: Iterable["Rows"]) -> Self:
        pieces = [cls(), *pieces]
        return cls(**{part: stack([getattr(p, part) for p in pieces]) for part in _PART_COLUMNS})

    @property
    def parts(self) -> dict[str, pl.DataFrame]:
        return {part: getattr(self, part) for part in _PART_COLUMNS}

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    @property
    def size(self) -> int:
        """Roughly the bytes that the rows take in memory."""
        return sum(map(size_of, self.parts.values()))

    @property
    def load(self) -> int:
        """The bytes that buckets are sized by: more than `size`, if few rows share an item."""
        ids = self.listed["item_id"].head(_ITEM_SAMPLE)
        are_distinct = len(ids) >= WORTH_RUNS and cast(int, ids.approx_n_unique()) > 0.9 * len(ids)
        return self.size + are_distinct * _ITEM_BYTES * len(self.listed)

    def rejecting(self, *rejected: pl.DataFrame, **parts: pl.DataFrame) -> Self:
        """Returns these rows with some parts replaced, and more set aside."""
        return replace(self, rejected=stack([self.rejected, *rejected]), **parts)


def size_of(frame: pl.DataFrame) -> int:
    # Polars counts the bytes of a text, but not its 16-byte view.
    return int(frame.estimated_size()) + 16 * len(frame) * frame.dtypes.count(pl.String())


def keys_of(rows: pl.DataFrame, key: Key) -> Ints:
    """Returns the hash that decides each row's bucket. With no request id, it is the user's."""
    if key == "user":
        return ints(rows["user_hash"])
    named = rows["request_id"].is_not_null().to_numpy()
    return ints(np.where(named, hashes_of(rows["request_id"]), ints(rows["user_hash"])))


def stack(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Returns the frames one below another. A column that some lack is null there."""
    return pl.concat([frame for frame in frames if len(frame)] or frames[:1], how="diagonal")


def set_aside(rows: pl.DataFrame, reason: Reason | pl.Expr) -> pl.DataFrame:
    """Returns these rows as rejected rows."""
    if rows.is_empty():
        return _empty("rejected")
    because = pl.lit(reason.value) if isinstance(reason, Reason) else reason
    return rows.select(*_COLUMNS, reason=because, detail=pl.lit(None, pl.String))


def with_user_hash(rows: pl.DataFrame) -> pl.DataFrame:
    """Keys each row by its user. A row with none goes by its request, or else by its time."""
    keys = hashes_of(rows["user_id"])
    if rows["user_id"].has_nulls():
        anonymous = rows["user_id"].is_null().arg_true()
        request = hashes_of(rows["request_id"].gather(anonymous))
        time = ints(rows["time"].gather(anonymous))
        # Mixed again, so that request 7 is not taken for user 7.
        keys[anonymous.to_numpy()] = mix(np.where(request == 0, time, request), np.ones_like(time))
    return rows.with_columns(user_hash=keys)


def bucket_of(keys: Ints, buckets: int) -> Ints:
    """Buckets are equal ranges of the signed 64-bit hash."""
    return ints(((keys >> 32) + 2**31) * buckets >> 32)


def hash_range(bucket: int, buckets: int) -> tuple[int, int]:
    """Returns the least and the greatest hash of a bucket."""
    start, stop = ((-(-index * 2**32 // buckets) - 2**31) << 32 for index in (bucket, bucket + 1))
    return start, stop - 1


def hashes_of(ids: pl.Series) -> Ints:
    """Hashes the ids, each run of them once, since a list's rows repeat its ids."""
    if len(ids) < WORTH_RUNS:
        return hash_ids(ids.to_arrow())
    starts = np.append(0, np.flatnonzero(ids.ne_missing(ids.shift()).to_numpy()[1:]) + 1)
    return hash_ids(ids[starts].to_arrow()).repeat(np.diff(starts, append=len(ids)))


def links_in(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the links that some canonical or rejected rows state, keyed by their devices."""
    if "anonymous_id" not in rows.columns:
        return _empty("links")
    if "reason" in rows.columns:
        rows = rows.filter(pl.col("reason").is_in(STILL_LINKS).fill_null(True))
    both = rows.select("anonymous_id", "user_id", "time").filter(~rows[BY_DEVICE])
    both = both.drop_nulls().unique()
    return both.select("user_id", "time", user_hash=pl.Series(hashes_of(both["anonymous_id"])))


def _fill(rows: pl.DataFrame, part: str, **constants: int) -> pl.DataFrame:
    """Adds each of the part's columns that the rows lack, as a constant of these or null."""
    absent = {name: kind for name, kind in _PART_COLUMNS[part].items() if name not in rows.columns}
    return rows.with_columns(pl.lit(constants.get(n), kind).alias(n) for n, kind in absent.items())
