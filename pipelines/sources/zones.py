"""Reads the zone that a time names in words, which Polars passes over."""

import re
import zoneinfo
from functools import cache

import polars as pl

_OFFSET = r"[+-]\d\d?(?::?\d\d)?"
_NAME = rf"[A-Za-z]+(?:/[\w+-]+)+|[A-Za-z]+(?:{_OFFSET})?|{_OFFSET}"
# In a format: the directive, or a name or an offset that is written out.
_IN_FORMAT = re.compile(
    rf"%Z|(?<!%)(?:[A-Z][a-z]+(?:/[\w+-]+)+|(?:UTC|GMT)(?:{_OFFSET})?|[A-Z]{{2,4}}T|Z|[+-]\d\d:?\d\d)(?![A-Za-z])"
)


def is_named_in(form: str) -> bool:
    return _IN_FORMAT.search(form) is not None


def split_off(text: pl.Series, form: str) -> tuple[pl.Series, str, pl.Series]:
    """Returns the times and their format without `%Z`, and the zone that each time names."""
    before, directive, after = form.partition("%Z")
    if not directive:
        return text, form, pl.repeat(_IN_FORMAT.findall(form)[-1], len(text), eager=True)
    # The name is found from the end, by the number of words that follow it.
    closing, *words = re.split(r"\s+", after)
    pattern = rf"({_NAME})({re.escape(closing)}(?:\s+\S+){{{len(words)}}})$"
    return text.str.replace(pattern, "${2}"), before + after, text.str.extract(pattern)


def offset_of(name: str) -> int | None:
    """Returns the milliseconds by which a zone such as Z or GMT+8 is ahead, if its name tells."""
    found = re.fullmatch(r"(?i)(?:Z|UTC?|GMT)?(?:([+-])(\d\d?)(?::?(\d\d))?)?", name)
    if found is None:
        return None
    minutes = 60 * int(found[2] or 0) + int(found[3] or 0)
    return minutes * (-60_000 if found[1] == "-" else 60_000)


@cache
def is_place(name: str) -> bool:
    return "/" in name and name in zoneinfo.available_timezones()


def under_abbreviation(stamps: pl.Series, name: str, zone: str) -> pl.Series:
    """Returns when the clocks of `zone` showed these stamps under a name such as PST."""
    times = pl.Series(dtype=pl.Int64).clear(len(stamps))
    for ambiguous in ("earliest", "latest"):
        local = stamps.dt.replace_time_zone(zone, ambiguous=ambiguous, non_existent="null")
        fits = (local.dt.to_string("%Z") == name.upper()).fill_null(False)
        times = local.dt.epoch("ms").zip_with(fits, times)
    return times
