"""Compares a day's logs, and its new units, with those of the version that the lake holds."""

import re
from collections.abc import Mapping
from datetime import date, timedelta

from ctxunits.pipelines.lake.records import DayRecord, Inputs, Records
from ctxunits.pipelines.planning.source_index import SourceIndex
from ctxunits.pipelines.sources.files import day_of
from ctxunits.schemas.tables import KEPT

_SHARE, _FEW = 0.1, 1
"""A mended log may cost a day this share of anything, or this few, without anyone being asked."""


def lost_rows(record: DayRecord, index: SourceIndex) -> str:
    """Says which log has fewer rows of the day than it had when the day was built, if one does."""
    return next(
        (_gone(record, index, name) or f"{name} has lost rows" for name in _shrunk(record, index)),
        "",
    )


def expired_logs(record: DayRecord, index: SourceIndex, records: Records) -> str:
    """Says which of the day's own logs are gone, if any are.

    A log expires by whole files, or by its oldest rows. Files that were only moved or merged
    leave the day all its rows.
    """
    now, sources = index.logged(record.day), index.config.sources
    if not record.inputs.meaning:  # It was made again from its units, and knows only those.
        shown = sum(
            rows for name, rows in now.items() if sources[name].role in ("exposures", "requests")
        )
        has_read = all(index.has_read(name, record.day) for name in sources)
        return "its logs are gone" if has_read and shown < record.metrics.total("requests") else ""
    then, left = _renamed(record, now, index.meaning)
    if left < then and all(index.has_read(name, record.day) for name in sources):
        return "its rows are gone, with the source that had them"
    eve = records.committed.get(record.day - timedelta(1))
    for name in sorted({*_shrunk(record, index)} - index.new_files(record)):
        if gone := _gone(record, index, name):
            return gone
        if (name, record.day) in index.named:
            continue
        if eve and (eve.logged or {}).get(name) and name not in index.logged(eve.day):
            return f"the oldest rows of {name} are gone"
        if name not in now:
            return f"its rows of {name} are gone"
    return ""


def describe_loss(
    old: DayRecord, new: DayRecord, *, however_small: bool = False, logs_only: bool = False
) -> str:
    """Says how much of something a new version of a day keeps, if that is too little to stand.

    If some of the old version's files are gone, any loss at all is too much. Another config, or
    an earlier as-of time, may rightly give fewer units, so then only the logs are compared.
    """
    is_strict = however_small or bool(old.inputs.files.keys() - new.inputs.files.keys())
    pairs: dict[str, tuple[float, float]] = {
        f"rows of {name}": (rows, (new.logged or {}).get(name, 0))
        for name, rows in (old.logged or {}).items()
        if f"sources.{name}" in new.inputs.meaning
    }
    pairs["rows under the old source names"] = _renamed(old, new.logged or {}, new.inputs.meaning)
    is_alike = (old.inputs.meaning, old.inputs.settings) == (
        new.inputs.meaning,
        new.inputs.settings,
    )
    if (is_alike or not old.inputs.meaning) and new.as_of >= old.as_of and not logs_only:
        sizes, now = _sizes(old), _sizes(new)
        if not is_strict and _only_grew(old.inputs, new.inputs):
            # Further rows can take an action, or an event, to the showing that it really answered.
            sizes = {what: sizes[what] for what in ("requests", "shown items")}
        pairs = {what: (count, now.get(what, 0)) for what, count in sizes.items()} | pairs
    elif old.logged is None and is_strict:
        pairs = {"units": (_sizes(old)["units"], _sizes(new)["units"])}
    for what, (then, left) in pairs.items():
        if then - left > (0 if is_strict or not left else max(_SHARE * then, _FEW)):
            return f"{left:,.0f} of its {then:,.0f} {what}"
    return ""


def _only_grew(then: Inputs, now: Inputs) -> bool:
    """Whether each file that has changed is known to be larger than it was."""
    changed = (
        key
        for key, version in then.files.items()
        if (version.split(" ")[0], then.identities.get(key))
        != (now.files.get(key, "").split(" ")[0], now.identities.get(key))
    )
    sizes = ((then.identities.get(key, ""), now.identities.get(key, "")) for key in changed)
    return all(old.isdigit() and new.isdigit() and int(old) < int(new) for old, new in sizes)


def _logged(record: DayRecord) -> dict[str, int]:
    """Returns each log's rows of the day when it was built. Format 1 counts only the kept ones."""
    if record.logged is not None:
        return record.logged
    return {name: rows.get(KEPT, 0) for name, rows in record.metrics.ledger.items()}


def _renamed(
    record: DayRecord, now: Mapping[str, int], meaning: Mapping[str, str]
) -> tuple[int, int]:
    """Returns the day's rows in the sources that have left the config, and in their successors."""
    mapped = (re.fullmatch(r"sources\.(.*)\.columns\.(time|request_id)", key) for key in meaning)
    added = {m[1] for m in mapped if m and f"sources.{m[1]}" not in record.inputs.meaning}
    then = sum(rows for name, rows in _logged(record).items() if f"sources.{name}" not in meaning)
    return (then, sum(now.get(name, 0) for name in added)) if added else (0, 0)


def _sizes(record: DayRecord) -> dict[str, float]:
    metrics = record.metrics
    return {
        "requests": metrics.total("requests"),
        "units": metrics.total("units"),
        "shown items": metrics.total("shown"),
        "adopted units": metrics.total("adopted"),
        **{
            f"{name} labels": metrics.total("positives", name)
            for name in metrics.subjects("positives")
        },
    }


def _shrunk(record: DayRecord, index: SourceIndex) -> list[str]:
    """Returns the logs that have fewer rows of the day than they had when it was built."""
    then, now = _logged(record), index.logged(record.day)
    return [
        name
        for name, rows in then.items()
        if name in index.config.sources
        and "time" in index.config.sources[name].columns
        and now.get(name, 0) < rows
        and (index.has_read(name, record.day) or _is_own_file_gone(record, index, name))
    ]


def _is_own_file_gone(record: DayRecord, index: SourceIndex, name: str) -> bool:
    """Whether the day had a file named for it and now has none, which shows without reading."""
    return record.day in _gone_by_day(record, index, name) and (name, record.day) not in index.named


def _gone(record: DayRecord, index: SourceIndex, name: str) -> str:
    gone = _gone_by_day(record, index, name)
    key = gone.get(record.day) or min(gone.values(), default="")
    return key and f"{key} is gone"


def _gone_by_day(record: DayRecord, index: SourceIndex, name: str) -> dict[date | None, str]:
    source, prefix = index.config.sources[name], f"{name}: "
    keys = sorted(
        key for key in record.inputs.files if key.startswith(prefix) and key not in index.scans
    )
    return {day_of(source, key.removeprefix(prefix)): key for key in keys}
