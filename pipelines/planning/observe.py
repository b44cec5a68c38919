"""Works out the state of each day, from what the lake holds and what the logs hold."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date, timedelta
from statistics import median

from ctxunits.pipelines.lake import names
from ctxunits.pipelines.lake.contents import Contents
from ctxunits.pipelines.lake.links import stamp_of
from ctxunits.pipelines.lake.records import DayRecord, Records, stamp_baseline
from ctxunits.pipelines.planning import fingerprints
from ctxunits.pipelines.planning.losses import expired_logs, lost_rows
from ctxunits.pipelines.planning.lost_copies import lost_for_good
from ctxunits.pipelines.planning.provenance import provenance
from ctxunits.pipelines.planning.source_index import SourceIndex
from ctxunits.pipelines.planning.states import DayState, States
from ctxunits.pipelines.planning.table_days import without_exports
from ctxunits.pipelines.quality.baseline import choose_baseline
from ctxunits.pipelines.stages.days import days_between, margin_days
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY

_OUTDATED = {
    "shape": "the config of examples changed",
    "units": "its units changed",
    "history": "its history changed",
}
_OF_LOGS = ("is_old", "expired", "waiting")
_YOUNG = timedelta(1)
"""Logs of a day this close to the newest do not expire. If they go, that is a fault."""


def observe_lake(config: Config, contents: Contents, more: Iterable[date] = ()) -> States:
    """Returns the state of the lake's days, and of `more`, as far as it shows without the logs."""
    records, meaning = contents.records, fingerprints.meaning(config)
    days = {*records.latest, *contents.published, *contents.table.files, *more}
    made_from = provenance(config, records, contents.pointers.keys() & records.committed.keys())
    return {day: _stored_state(day, contents, meaning, made_from.get(day)) for day in sorted(days)}


def observe(index: SourceIndex, contents: Contents, more: Iterable[date] = ()) -> States:
    """Returns the state of every day that has rows or units, and of `more`."""
    config, records, unreadable = index.config, contents.records, index.unreadable_days()
    states = observe_lake(
        config, contents, {*index.days, *index.unfinished_days, *unreadable, *more}
    )
    newest = _newest_day(index, records)
    for day, state in states.items():
        if unreadable:
            near = map(unreadable.get, days_between(*margin_days(config, day)))
            state = replace(state, unreadable=next(filter(None, near), ""))
        if error := index.unreadable_table(day):
            state = replace(state, unreadable=error)
        if state.damaged_extras and state.has_units and not state.old_meaning:
            lost = lost_for_good(records.committed[day], index, contents)
            state = replace(state, lost_copy=lost, damaged_extras="") if lost else state
        if latest := records.latest.get(day):
            record, age = records.committed.get(day), newest - day
            is_old = age.days * DAY > config.lake.freeze_after
            may_expire = record is not None and (is_old or age > _YOUNG)
            state = replace(
                state,
                is_old=is_old,
                expired=expired_logs(record, index, records) if record and may_expire else "",
                changed=_describe_change(latest, index, is_committed=latest is record)
                or lost_rows(latest, index)
                or _describe_links(latest, records),
            )
            if not (state.is_frozen and state.is_published):
                state = replace(state, has_new_baseline=has_new_baseline(latest, records, config))
        states[day] = _with_waiting(state, index, records.committed.get(day))
    return states


def with_lake(states: States, config: Config, contents: Contents) -> States:
    """Returns the states after the lake has changed, with the age and the logs that they had."""
    return {
        day: replace(state, **{name: getattr(states[day], name) for name in _OF_LOGS})
        for day, state in observe_lake(config, contents, states).items()
    }


def has_new_baseline(record: DayRecord, records: Records, config: Config) -> bool:
    """Whether the day would now be judged against other days than it was."""
    latest = records.latest
    if record.verdict.compared_with is None:
        # A verdict of release 0.1.0 stands for as long as the days that it names do.
        named = record.baseline.items()
        return any(day not in latest or latest[day].version != version for day, version in named)
    baseline = choose_baseline(record.day, latest, config.quality)
    return record.baseline != stamp_baseline(baseline, latest)


def _with_waiting(state: DayState, index: SourceIndex, record: DayRecord | None) -> DayState:
    """Logs that have expired are not waited for, and those that are being written have not."""
    rewritten = index.rewritten(record) if record else []
    if state.expired and not rewritten:
        return state
    awaited = ", ".join(dict.fromkeys([*index.awaited(state.day), *rewritten]))
    return replace(state, waiting=f"waiting for {awaited}", expired="") if awaited else state


def _stored_state(
    day: date, contents: Contents, meaning: dict[str, str], made_from: Mapping[str, str] | None
) -> DayState:
    def damaged(paths: Iterable[str | None]) -> str:
        found = (path for path in paths if path in contents.damage) if contents.damage else ()
        return next((f"{path}: {contents.damage[path]}" for path in found if path), "")

    records, pointer = contents.records, contents.pointers.get(day)
    latest, stopped = records.latest.get(day), records.stopped.get(day)
    state = DayState(
        day,
        is_built=latest is not None,
        stopped=stopped.verdict.cause if stopped else "",
        is_published=day in contents.published,
        published_as_of=pointer.build.get("as_of", 0) if pointer else 0,
        sets=pointer.sets if pointer else (),
        was_tried_as_configured=latest is not None and not latest.inputs.conflicts(meaning),
        damaged_extras=damaged(
            [names.day_path(names.STOPPED, day), *(stopped.paths if stopped else ())]
        ),
    )
    if (record := records.committed.get(day)) is None:
        path = names.day_path(names.COMMITTED, day)
        lost = damaged([path]) or f"{path}: missing"
        manifest = contents.manifests.get(pointer.shard_set) if pointer else None
        state = replace(
            state, published_requests=manifest.counts(str(day)).requests if manifest else 0
        )
        files = [file.path for file in contents.table.files.get(day, ())]
        is_whole = all(path in contents.files and path not in contents.damage for path in files)
        return replace(state, damaged_record=lost if files and is_whole else "")

    then, now = pointer.build if pointer else {}, made_from or {}
    shards = damaged([names.day_path("days", day), *map(contents.damaged_sets.get, state.sets)])
    changes = (why for key, why in _OUTDATED.items() if then.get(key) != now.get(key))
    return replace(
        state,
        is_committed=True,
        has_units=bool(record.units),
        targets=record.targets,
        why_empty=""
        if record.targets
        else record.verdict.cause or "it has no request to make an example of",
        open_labels=record.open_labels,
        old_meaning=tuple(record.inputs.conflicts(meaning)) if record.units else (),
        outdated=shards or next(changes, ""),
        awaits_erasure=bool(contents.forgotten.pending),
        has_new_features=then.get("features") != now.get("features"),
        damaged_units=damaged(file.path for file in record.units),
        damaged_record=damaged(record.counts),
        damaged_extras=state.damaged_extras or damaged(record.extras),
        damaged_links=damaged(file.path for file in record.link_files),
    )


def _newest_day(index: SourceIndex, records: Records) -> date:
    """Returns the day that the logs have reached. One of only a few rows moves it on by one day."""
    rows = {
        day: sum(record.logged.values()) if record.logged else record.metrics.total("shown")
        for day, record in records.committed.items()
        if record.units
    }
    rows |= {day: max(rows.get(day, 0), sum(index.logged(day).values())) for day in index.days}
    enough, newest = max(2, median(rows.values() or [0]) / 2), min(rows, default=date.min)
    for day in sorted(rows):
        newest = day if rows[day] >= enough else min(day, newest + timedelta(1))
    return newest


def _describe_links(record: DayRecord, records: Records) -> str:
    has_changed = record.links and record.links.earlier != stamp_of(records.links(record.day))
    return "the links of an earlier day have changed" if has_changed else ""


def _describe_change(record: DayRecord, index: SourceIndex, *, is_committed: bool) -> str:
    """Says what is new or changed. A file that is gone matters only if the day has lost rows."""
    then, now = record.inputs, index.inputs(record.day)
    if is_committed:
        then, now = (without_exports(inputs, record, index.config) for inputs in (then, now))
    if (then.meaning, then.settings) != (now.meaning, now.settings):
        return "the config changed"
    for verb, keys in (
        ("is new", now.files.keys() - then.files.keys()),
        ("changed", then.changed_files(now)),
    ):
        if keys:
            return f"{min(keys)} {verb}" + (f", and {len(keys) - 1} more" if len(keys) > 1 else "")
    if then.gaps != now.gaps:
        return "the time that its logs of actions cover has changed"
    return "its label windows have moved on" if then.watermarks != now.watermarks else ""
