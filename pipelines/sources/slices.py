"""Cuts a table into slices by its partitions or file statistics, so that each is read on its own.

A slice is a SQL condition, and the slices of a table hold each of its rows once. A slice's rows can
change only if one of the data files that reach into it does.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

_MOST_READS = 3
"""Slices are made wider until reading them all costs no more than this many whole reads."""
_EPOCH, _LAST_DAY = date(1970, 1, 1), 84_000
"""Days count from the first. Any past the last, in the year 2199, are taken as one."""
_DAY_PARTS = re.compile(r"(?i)(.*_)?(year|month|day|date|dt|ds|yyyy|mm|dd|y|m|d)")
_PLAIN = re.compile(r"[\w:. -]*")
"""Text that every SQL dialect, and a path, takes as it is."""


@dataclass(frozen=True)
class DataFile:
    """What a table's log says of one of its files."""

    stamp: str
    """Changes when the file's rows do, as when some are marked as deleted."""
    size: int
    partition: Mapping[str, Any]
    low: Any = None
    high: Any = None
    """The bounds of the column of times, if they are known."""
    has_nulls: bool = True
    """Whether that column may be null."""
    has_times: bool = True
    """Whether it may hold anything else."""


class Slice(NamedTuple):
    label: str
    condition: str
    files: list[DataFile]
    cuts: tuple[str, ...] = ()
    """The bounds that run through some of those files. With the files, they decide its rows."""


def slice_table(files: Sequence[DataFile], time_column: str | None) -> list[Slice]:
    """Returns the slices, or none if nothing divides the table.

    Partitions by date come first, since a late or stray row widens a file's statistics.
    """
    names = files[0].partition if files else ()
    values = {name: {file.partition[name] for file in files} - {None} for name in names}
    usable = [name for name in names if all(map(_is_plain, values[name]))]
    dated = [n for n in usable if _DAY_PARTS.fullmatch(n) or any(map(_as_date, values[n]))]
    by_time = _by_time(files, time_column) if time_column and not dated else []
    return by_time or _by_partition(files, dated or usable)


def day_label(value: object) -> str | None:
    """Returns the UTC day of a bound of a column of times, if it can be told."""
    day = _day_number(value, _per_day(value))
    return None if day is None else str(_EPOCH + timedelta(day))


def _by_partition(files: Sequence[DataFile], names: list[str]) -> list[Slice]:
    groups = defaultdict(list)
    for file in files if names else ():
        values = (file.partition[name] for name in names)
        groups[tuple(None if value == "" else value for value in values)].append(file)

    def equals(name: str, value: object) -> str:
        column = _quoted(name)
        if value is None:  # Some writers keep empty text, and others make it null.
            return f"({column} IS NULL OR CAST({column} AS STRING) = '')"
        return f"{column} = {value}" if isinstance(value, int) else f"{column} = '{value}'"

    return [
        Slice(
            ",".join(f"{n}={'' if v is None else v}" for n, v in zip(names, key, strict=True)),
            " AND ".join(map(equals, names, key)),
            own,
        )
        for key, own in groups.items()
    ]


def _by_time(files: Sequence[DataFile], name: str) -> list[Slice]:
    """Cuts at the days on which some file begins or ends. A file with no bounds is in them all."""
    untimed = [file for file in files if file.has_nulls]
    files = [file for file in files if file.has_times]
    highs = sorted(file.high for file in files if file.high is not None)
    if not highs:
        return []
    typical, column = highs[len(highs) // 2], _quoted(name)
    per_day = _per_day(typical)
    days = [(_day_number(f.low, per_day), _day_number(f.high, per_day)) for f in files]
    if not any(None not in span for span in days):
        return []
    width = 1
    while (starts := _starts(files, days, width)) is None:
        width *= 2

    literal, places = _literal_like(typical, per_day), _places(days, starts, width)
    groups: list[list[int]] = [[] for _ in starts]
    for number, reached in enumerate(places):
        for place in reached:
            groups[place].append(number)
    slices = []
    for place, numbers in enumerate(groups):
        # The ends are open, so that no row is lost even to statistics that are wrong.
        bounds = {}
        if place > 0:
            bounds[place - 1] = f"{column} >= {literal(starts[place])}"
        if place + 1 < len(starts):
            bounds[place + 1] = f"{column} < {literal(starts[place + 1])}"
        cuts = (text for near, text in bounds.items() if any(near in places[n] for n in numbers))
        slices.append(
            Slice(
                str(_EPOCH + timedelta(starts[place])),
                " AND ".join(bounds.values()) or f"{column} IS NOT NULL",
                [files[number] for number in numbers],
                tuple(cuts),
            )
        )
    if untimed:
        slices.append(Slice("no time", f"{column} IS NULL", untimed))
    return slices


Span = tuple[int | None, int | None]


def _starts(files: Sequence[DataFile], days: list[Span], width: int) -> list[int] | None:
    """Returns the first days of slices of this width, unless too many files would reach across."""
    starts = sorted({day - day % width for span in days for day in span if day is not None})
    places = _places(days, starts, width)
    cost = sum(file.size * len(own) for file, own in zip(files, places, strict=True))
    return starts if cost <= _MOST_READS * sum(file.size for file in files) else None


def _places(days: list[Span], starts: list[int], width: int) -> list[range]:
    """Returns the slices that each file reaches into."""
    place = {start: at for at, start in enumerate(starts)}
    return [
        range(
            0 if low is None else place[low - low % width],
            len(starts) if high is None else place[high - high % width] + 1,
        )
        for low, high in days
    ]


def _per_day(typical: object) -> int:
    """Returns how many of an epoch number's units make a day. Any answer gives the right rows."""
    units = 86_400
    while isinstance(typical, int) and typical // units > _LAST_DAY:
        units *= 1000
    return units


def _day_number(value: object, per_day: int) -> int | None:
    if isinstance(value, int):
        day = value // per_day
    elif found := _as_date(value):
        day = (found - _EPOCH).days
    else:
        return None
    return min(max(day, 0), _LAST_DAY)


def _as_date(value: object) -> date | None:
    if isinstance(value, datetime):
        return (value.astimezone(UTC) if value.tzinfo else value).date()
    if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value):
        with suppress(ValueError):
            return date.fromisoformat(value[:10])
    return value if isinstance(value, date) else None


def _literal_like(typical: object, per_day: int) -> Callable[[int], str]:
    """Returns what writes a day's first moment in SQL, for a column of such values."""
    if isinstance(typical, int):
        return lambda day: str(day * per_day)
    clock = f"T00:00:00{'Z' * bool(typical.tzinfo)}" if isinstance(typical, datetime) else ""
    return lambda day: f"'{_EPOCH + timedelta(day)}{clock}'"


def _is_plain(value: object) -> bool:
    """Engines differ on the zone of a partition's timestamp, and on how text is escaped."""
    return type(value) in (int, date) or (isinstance(value, str) and bool(_PLAIN.fullmatch(value)))


def _quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"
