"""Maps a batch of raw columns to canonical rows. It reads no file and keeps no state.

| req | uid | items  |     | request_id | user_id | item_id | position |
| --- | --- | ------ | --> | ---------- | ------- | ------- | -------- |
| r1  | 7.0 | [a, b] |     | r1         | 7       | a       | 1        |
|     |     |        |     | r1         | 7       | b       | 2        |
"""

from dataclasses import replace
from functools import partial

import polars as pl
import xxhash

from ctxunits.pipelines.sources import numerals, values
from ctxunits.pipelines.sources.batches import ROW_NUMBER, Mapped
from ctxunits.pipelines.sources.entries import Entries
from ctxunits.pipelines.sources.fields import DETAIL_LENGTH, Fault
from ctxunits.pipelines.sources.files import day_of
from ctxunits.pipelines.sources.logged_features import read_features
from ctxunits.pipelines.sources.times import Clock
from ctxunits.schemas.config import Config, Source
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import BY_DEVICE, LABEL, REJECTED, Reason

Columns = dict[str, pl.Series]

_NONE_REJECTED = pl.DataFrame(schema=pl.Schema(REJECTED))
# A text file's leaves are all read as text, so a forgotten `explode` would give ids like these.
_NESTED = r"""^\[["'\d{].*\]$|^\{".*:.*\}$"""


def map_batch(config: Config, name: str, entries: Entries, traced: bool = False) -> Mapped:
    source, fields = entries.layout.source, entries.fields
    zone = source.timezone or config.timezone
    clock = Clock(zone, source.time_format, source.time_unit, _time_of_day(config, source))
    clock = replace(clock, any_year=source.is_table)
    absent = entries.absent()
    entries.require_columns(absent)
    read = fields.height + len(entries.batch.bad_lines)

    order = _list_order(entries)
    kept, filtered = _apply_where(entries, clock)
    if order is not None and kept is not None:
        order = order.filter(kept)
    columns = _ids(config, name, entries)
    columns |= _versions(entries, clock) if source.is_table else _times(entries, clock)
    _require_keys(config, entries, columns)
    columns |= _position(entries, order)
    for action in source.labels:
        flags = entries.read(f"labels.{action}", numerals.to_flag)
        columns[LABEL + action] = flags.fill_null(False)
    columns |= read_features(entries, absent)
    if traced and (numbers := fields.row_numbers()) is not None:
        columns[ROW_NUMBER] = numbers

    rows, rejected = _set_aside(pl.DataFrame(columns).rechunk(), fields.faults)
    if bad_lines := entries.batch.bad_lines:
        plain = [(reason.value, detail) for reason, detail in bad_lines]
        rejected.append(pl.DataFrame(plain, schema=["reason", "detail"], orient="row"))
    if not rejected:
        return Mapped(read, rows, _NONE_REJECTED, filtered)
    listed = pl.concat([_NONE_REJECTED, *rejected], how="diagonal")
    listed = listed.with_columns(source=pl.lit(name), file=pl.lit(entries.file))
    return Mapped(read, rows, listed, filtered)


def _time_of_day(config: Config, source: Source) -> int:
    """Returns the time of day at which a row with only a date counts, so that none is foreseen."""
    if source.is_table:
        return DAY
    if source.role == "actions" and not source.unmatched_domain:
        # From a day's start, a shorter window reaches only exposures that are dated alike.
        actions = [source.action] if source.action else config.actions
        return DAY - 1 if all(config.actions[name].window >= DAY for name in actions) else 0
    return DAY - 1 if source.role in ("actions", "events") else 0


def _list_order(entries: Entries) -> pl.Series | None:
    """Returns each item's place in its list, taken before `where` leaves gaps."""
    source, items = entries.layout.source, entries.list_of("columns.item_id")
    if source.role != "exposures" or source.shuffled or not items:
        return None
    # In nested lists, the count restarts with each entry that has its own request or offset.
    holders = (entries.list_of(f"columns.{key}") for key in ("request_id", "position_offset"))
    outer = (holder for holder in holders if len(holder) < len(items))
    return entries.fields.order_within(max(outer, key=len, default=()))


def _apply_where(entries: Entries, clock: Clock) -> tuple[pl.Series | None, pl.Series]:
    """Drops the rows that fail it. Gives which rows were kept, and the times of the others."""
    no_times = pl.Series("time", dtype=pl.Int64)
    if entries.layout.source.where is None:
        return None, no_times
    with entries.blame("where"):
        condition = entries.fields.once_per_entry(
            entries.layout.paths_of("where"), lambda: numerals.to_flag(entries.raw("where"))
        )
    kept = condition.fill_null(False)
    faults = entries.fields.faults
    if broken := [f.rows for f in faults if f.reason in (Reason.UNREADABLE, Reason.OVER_LIMIT)]:
        # A condition that is unknown because the row is broken must not hide the fault.
        unknown = numerals.to_flag(entries.raw("where", blank_is_false=False)).is_null()
        for rows in broken:
            kept |= rows & unknown
    if kept.all():
        return None, no_times
    with entries.blame("columns.time"):
        times = clock.read(entries.raw("columns.time").filter(~kept), strict=False)
    entries.fields.keep(kept)
    return kept, times.alias("time")


def _ids(config: Config, name: str, entries: Entries) -> Columns:
    source = entries.layout.source
    columns: Columns = {}
    for key in ("request_id", "user_id", "anonymous_id", "item_id"):
        if key in source.columns:
            ids = entries.read(f"columns.{key}", entries.to_id)
            if (entries.batch.typeless or entries.batch.sparse) and _may_be_nested(ids):
                detail = f"columns.{key} is a list or an object"
                entries.fields.fault(ids.str.contains(_NESTED), Reason.UNREADABLE, detail, ids)
            columns[key] = (
                values.null_where(ids, ids.is_in(config.null_ids)) if config.null_ids else ids
            )
    if "anonymous_id" in columns:
        columns |= _device(columns["anonymous_id"], columns.get("user_id"))
    if source.is_anonymous and (numbers := entries.fields.row_numbers()) is not None:
        # Rows of one moment may be many people's, so each is a request of its own.
        file = xxhash.xxh3_64_hexdigest(entries.file.encode(errors="replace"))
        columns["request_id"] = f"{file}-" + numbers.cast(pl.String)
    domain = source.domain or (name if source.role == "events" else None)
    for key, constant in (("domain", domain), ("action", source.action)):
        if key in source.columns:
            columns[key] = entries.read(f"columns.{key}", entries.to_id)
        elif constant:
            columns[key] = pl.Series([constant]).new_from_index(0, entries.fields.height)
    return columns


def _device(ids: pl.Series, users: pl.Series | None) -> Columns:
    """Lets the anonymous id stand in for a missing user.

    Users and devices may each be numbered from 1, so a number is marked as a device's.
    """
    user, device = pl.lit(users, pl.String), pl.lit(ids.str.replace(r"^-?\d+$", "anonymous:$0"))
    either = pl.coalesce(user, device)
    by_device = pl.when(either.is_not_null()).then(user.is_null()).alias(BY_DEVICE)
    return pl.select(by_device, anonymous_id=device, user_id=either).to_dict()


def _may_be_nested(ids: pl.Series) -> bool:
    letters = values.letters_of(ids)
    return b"[" in letters or b"{" in letters


def _times(entries: Entries, clock: Clock) -> Columns:
    source, columns = entries.layout.source, {}
    if "time" in source.columns:
        columns["time"] = entries.read("columns.time", clock.read, Reason.NO_TIME)
    if "label_time" in source.columns:
        # Logs write 0 where nothing happened, and a bare date could be any time of that day.
        stated = entries.read("columns.label_time", replace(clock, time_of_day=DAY).read_or_zero)
        columns["outcome_time"] = values.null_where(stated, stated == 0)
    elif source.label_delay is not None and "time" in columns:
        columns["outcome_time"] = columns["time"] + source.label_delay
    return columns


def _versions(entries: Entries, clock: Clock) -> Columns:
    """Returns when each version of an item or user was stamped, and when it became available."""
    source = entries.layout.source
    keys = (key for key in ("time", "available_time") if key in source.columns)
    times: Columns = {
        key: entries.read(f"columns.{key}", clock.read, Reason.NO_TIME) for key in keys
    }
    if not times and (day := day_of(source, entries.file)):
        return {"time": clock.read(pl.repeat(day, entries.fields.height, eager=True))}
    if "available_time" in times:
        stated = times["available_time"]
        times["time"] = times.get("time", stated).fill_null(stated)
    return times


def _require_keys(config: Config, entries: Entries, columns: Columns) -> None:
    role = entries.layout.source.role
    needed = {"time": Reason.NO_TIME, "item_id": Reason.NO_ITEM}
    if role in ("events", "links", "users"):
        needed["user_id"] = Reason.NO_USER
    if role == "requests":
        needed["request_id"] = Reason.NO_REQUEST
    for key, reason in needed.items():
        if key in columns and columns[key].has_nulls():
            missing = columns[key].is_null()
            from_requests = role in ("exposures", "candidates") and config.sources_of("requests")
            if key == "time" and from_requests and "request_id" in columns:
                missing &= columns["request_id"].is_null()
            mapped = entries.layout.source.columns.get(key, key)
            entries.fields.fault(missing, reason, f"{mapped} (columns.{key}) is blank")
    if "action" in entries.layout.source.columns:
        actions = columns["action"]
        known = config.action_names if role == "events" else tuple(config.actions)
        unknown = (~actions.is_in(known)).fill_null(role == "actions")
        entries.fields.fault(unknown, Reason.UNKNOWN_ACTION, "columns.action", actions)


def _position(entries: Entries, order: pl.Series | None) -> Columns:
    source, position = entries.layout.source, order
    to_whole = partial(_to_whole, entries)
    if "position" in source.columns:
        logged = entries.read("columns.position", to_whole)
        if source.first_position == 0:
            logged += 1
        elif (logged == 0).any():
            raise InputError(
                f"{entries.layout.place}.first_position: {entries.file} has the position 0; set "
                "this key to 0 if that is the top, or map NULLIF(column, 0) if it means unknown"
            )
        logged = values.within(logged, 1)
        position = logged if order is None else logged.fill_null(order)
    if position is None:
        return {}
    if "position_offset" in source.columns:
        position += entries.read("columns.position_offset", to_whole).fill_null(0)
        position = values.within(position, 1)
    return {"position": position.cast(pl.Int32)}


def _to_whole(entries: Entries, raw: pl.Series) -> pl.Series:
    numbers = entries.to_number(raw)
    whole = numbers.cast(pl.Int64, strict=False)
    if numbers.dtype.is_float():
        whole = values.null_where(whole, whole != numbers)
    return values.within(whole, -(10**9), 10**9)


def _set_aside(rows: pl.DataFrame, faults: list[Fault]) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    """Returns the sound rows, and the others, each under the first of its faults."""
    if not faults:
        return rows, []
    sound, rejected = pl.repeat(True, rows.height, eager=True), []
    names = (*REJECTED.names, "anonymous_id", BY_DEVICE, ROW_NUMBER)
    identity = rows.select(name for name in names if name in rows.columns)
    for fault in faults:
        at_fault = fault.rows & sound
        sound &= ~at_fault
        detail = pl.lit(fault.detail)
        if fault.shown is not None:
            shown = fault.shown.filter(at_fault)
            detail = pl.concat_str(detail, pl.lit(shown), separator=": ", ignore_nulls=True)
        listed = identity.filter(at_fault).with_columns(
            reason=pl.lit(fault.reason.value), detail=detail
        )
        rejected.append(listed.with_columns(pl.col(pl.String).str.head(DETAIL_LENGTH)))
    return rows.filter(sound), rejected
