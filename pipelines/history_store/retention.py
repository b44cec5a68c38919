"""Which rows an entry keeps: each once, within limits, until the lake has it or forgets it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import polars as pl
import polars.selectors as cs
import pyarrow as pa

from ctxunits.pipelines.history_store.entries import Entry, hash_in
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.stages.days import longest_window, reach_back
from ctxunits.pipelines.stages.links import (
    FORGOTTEN_USER,
    first_links,
    with_owners,
    without_forgotten,
)
from ctxunits.pipelines.stages.nesting import LISTS, conform, logged_features
from ctxunits.pipelines.stages.rows import hashes_of, size_of, stack
from ctxunits.pipelines.stages.versions import ALWAYS, TIMES
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import BY_DEVICE, FEATURE, WEIGHTS, feature_fields

MOST_ROWS, MOST_BYTES = 20_000, 2**23
"""What one user, device or request keeps of each source's rows. Past either, the oldest go."""
MOST_LINKED = 256
"""How many devices and requests may bear on one user, and how many users on one request."""
RECEIVED = "received"
"""A column of the rows that state no time: when each reached the store."""
CALL = "call"
"""A column of item rows: the number of the call that first brought each."""


def with_more_rows(entry: Entry, rows: Mapping[str, pl.DataFrame], config: Config) -> Entry:
    """Returns the entry with these rows too, by source."""
    merged = {}
    for name, frame in rows.items():
        if name in entry.sources:
            frame = stack([fitted(entry.rows(name), config), frame])
        frame = without_repeats(frame, config, name)
        most = min(MOST_ROWS, max(1, len(frame) * MOST_BYTES // size_of(frame)))
        if len(frame) > most:
            frame = frame.sort(stamp_of(frame), maintain_order=True).tail(most)
        merged[name] = frame
    return entry.with_rows(merged)


def without_repeats(rows: pl.DataFrame, config: Config, name: str) -> pl.DataFrame:
    """Returns each row once, as it first came.

    A table's row that states no time repeats only the last one of its id, since a value may return.
    """
    source, given = config.sources[name], cs.exclude(RECEIVED, CALL)
    if not (source.is_table and RECEIVED in rows.columns):
        return rows.unique(given, keep="first", maintain_order=True)
    key, is_dated = source.table_key, pl.col(RECEIVED).is_null()
    rows = rows.filter(is_dated | pl.struct(key, RECEIVED).is_last_distinct())
    rows = rows.with_columns(like=pl.int_range(pl.len())).with_columns(
        pl.col("like").min().over(rows.select(given).columns)
    )
    is_changed = pl.col("like").ne_missing(pl.col("like").shift().over(key))
    is_new = pl.when(is_dated).then(pl.col("like").is_first_distinct()).otherwise(is_changed)
    return rows.filter(is_new).drop("like")


def ids_in(rows: pl.DataFrame, key: str) -> pl.Series:
    """Returns a column of ids, which is null throughout if the source maps none."""
    return rows[key] if key in rows.columns else pl.Series(dtype=pl.String).clear(len(rows))


def stamp_of(rows: pl.DataFrame) -> pl.Expr:
    """Returns the time by which each row is kept or dropped, and from which a table's counts."""
    return pl.max_horizontal(name for name in (RECEIVED, *TIMES) if name in rows.columns)


def newest_keys(times: Mapping[str, int], more: Mapping[str, int]) -> dict[str, int]:
    """Returns the keys of both with their later times, as far as the limit goes."""
    merged = {**times, **{key: max(time, times.get(key, time)) for key, time in more.items()}}
    return dict(sorted(merged.items(), key=lambda pair: pair[1])[-MOST_LINKED:])


def fitted(rows: pl.DataFrame, config: Config) -> pl.DataFrame:
    """Returns stored rows without the features that were read as another kind than is declared."""
    if not any(name.startswith((FEATURE, WEIGHTS)) for name in rows.columns):
        return rows
    declared = pl.Schema(pa.schema(feature_fields(logged_features(config))))
    return rows.drop(name for name, kind in rows.schema.items() if declared.get(name, kind) != kind)


def fitted_units(units: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns stored units in this schema, with no value of a feature that is of another kind.

    So a model keeps the rest of each history when the lake is rebuilt for its successor.
    """
    if units.schema == schema:
        return units
    return conform(conform(units, _alike(units.schema, schema)), schema)


def _alike(stored: pa.Schema, wanted: pa.Schema) -> pa.Schema:
    """Returns the wanted columns, but for features that are not stored as they are wanted."""
    found, kinds, fields = pl.Schema(stored), pl.Schema(wanted), []
    for field in wanted:
        if (name := field.name) in LISTS and name in found:
            members = (pa.schema(own.field(name).type.value_type) for own in (stored, wanted))
            fields.append(field.with_type(pa.list_(pa.struct(_alike(*members)))))
        elif not name.startswith((FEATURE, WEIGHTS)) or found.get(name) == kinds[name]:
            fields.append(field)
    return pa.schema(fields)


def answerable_since(until: int, config: Config) -> int:
    """Returns the time of the oldest list that a row from `until` on can continue or answer."""
    return until - config.units.max_span - max(longest_window(config), config.units.max_pause)


def linked_since(until: int, config: Config) -> int:
    """Returns the oldest login whose device's lists a row from `until` on can still answer."""
    return until - reach_back(config)


def caught_up(entry: Entry, lake: LakeView, earlier: Mapping[str, int], config: Config) -> Entry:
    """Returns the entry without the rows, links and owners that the lake has made needless.

    Workers read the lake's earlier tables until a load has ended. So a table's rows go only from
    before `earlier`, which is the last load's `tables_until`.
    """
    if not entry.is_waiting and not entry.owners:
        return entry
    rows = {}
    for name in entry.sources:
        frame, since = entry.rows(name), lake.until_of(name)
        if name in config.sources_of("items", "users"):
            since = min(since, earlier.get(name, ALWAYS))
        if name in config.sources_of("requests"):
            since -= config.units.max_span  # It may still complete newer rows.
        rows[name] = frame.filter(stamp_of(frame) >= since)
    if entry.has_links:
        new = entry.new_links.filter(pl.col("time") >= lake.until)
        entry = entry.with_links(entry.lake_links, new)
    return replace(
        entry.with_rows(rows),
        linked=_since(entry.linked, linked_since(lake.until, config)),
        owners=_since(entry.owners, answerable_since(lake.until, config)),
    )


def without_users(key: str, entry: Entry, forgotten: Collection[int]) -> Entry:
    """Returns the entry with nothing left of these users, each the hash of an id."""
    if not forgotten:
        return entry
    if key.startswith("u:") and hash_in(key) in forgotten:
        entry = replace(entry, is_forgotten=True)
    if entry.has_links:
        links = (entry.lake_links, entry.new_links)
        entry = entry.with_links(*(_unnamed(own, forgotten) for own in links))
    if entry.owners and all(hash_in(owner) in forgotten for owner in entry.owners):
        entry = replace(entry, is_forgotten=True)
    if key.startswith("r:") and entry.sources:
        entry = _filtered(entry, lambda rows: ~_names_one_of(rows, forgotten))
    return screened(entry)


def screened(entry: Entry) -> Entry:
    """Returns the entry without what its own marks and links show to be a forgotten user's.

    What a device did before its first login goes with that user. Its rows from another user's login
    on are that one's, and stay.
    """
    links = entry.links
    is_shared = FORGOTTEN_USER in links["user_id"] if len(links) else False
    if is_shared and first_links(links)["user_id"][0] == FORGOTTEN_USER:
        entry = replace(entry, is_forgotten=True)
    if not (entry.is_forgotten or is_shared):
        return entry

    def is_kept(rows: pl.DataFrame) -> pl.Series:
        if BY_DEVICE not in rows.columns or entry.owners:
            return pl.repeat(not entry.is_forgotten, len(rows), eager=True)
        owners = with_owners(rows, links)["user_id"]
        is_own = owners.eq_missing(rows["user_id"])
        return (owners != FORGOTTEN_USER) & ~(is_own & entry.is_forgotten)

    if entry.is_forgotten:
        entry = replace(entry.with_units(None), user_id=None)
        entry = entry if len(links) else replace(entry, linked={})
    return _filtered(entry, is_kept)


def _filtered(entry: Entry, is_kept: Callable[[pl.DataFrame], pl.Series]) -> Entry:
    rows = {name: entry.rows(name) for name in entry.sources}
    return entry.with_rows({name: own.filter(is_kept(own)) for name, own in rows.items()})


def _names_one_of(rows: pl.DataFrame, forgotten: Collection[int]) -> pl.Series:
    ids = ids_in(rows, "user_id")
    return pl.Series([user in forgotten for user in hashes_of(ids).tolist()], dtype=pl.Boolean)


def _unnamed(links: pl.DataFrame, forgotten: Collection[int]) -> pl.DataFrame:
    named = {user for user in hashes_of(links["user_id"]).tolist() if user in forgotten}
    return without_forgotten(links, named) if named else links


def _since(times: Mapping[str, int], since: int) -> dict[str, int]:
    return {key: time for key, time in times.items() if time >= since}
