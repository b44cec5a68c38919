"""Paths that name a day, as `{day}` or in a format such as `{day:%Y/%m/%d}`."""

import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from functools import lru_cache
from os.path import commonprefix

_PLACEHOLDER = re.compile(r"\{day(?::([^{}]*))?\}")
_DIRECTIVE = re.compile(r"%-?.?")
_DIGIT = "[0-9]"
_FIELDS = {
    # The directive, with its glob and its regular expression.
    "%Y": (_DIGIT * 4, _DIGIT * 4),
    "%y": (_DIGIT * 2, _DIGIT * 2),
    "%m": (_DIGIT * 2, _DIGIT * 2),
    "%d": (_DIGIT * 2, _DIGIT * 2),
    "%j": (_DIGIT * 3, _DIGIT * 3),
    "%-m": ("[1-9]*", "[1-9][0-9]?"),
    "%-d": ("[1-9]*", "[1-9][0-9]?"),
    "%b": ("[A-Z][a-z][a-z]", "[A-Z][a-z][a-z]"),
}
_MARK = "\0"
"""Stands on both sides of a directive in a spelt-out path. No path can hold it."""
_WILDCARD = re.compile(r"(\*+|\?|\[[^\]]+\])")


def is_daily(pattern: str) -> bool:
    return bool(_PLACEHOLDER.search(pattern))


def check_day_formats(pattern: str) -> None:
    """Raises ValueError unless the path names a whole day, or no day at all."""
    if re.search(r"\{day:[^}]*$", pattern):
        raise ValueError("a {day: is never closed; write it as in {day:%Y%m%d}")
    spelt = _spell(pattern)
    used = spelt.split(_MARK)[1::2]
    if unknown := [directive for directive in used if directive not in _FIELDS]:
        raise ValueError(
            f"{unknown[0]} cannot stand in {{day:...}}; use {', '.join(_FIELDS)} or %F, "
            "and * for a time of day"
        )
    if re.search(f"%-.{_MARK}{_MARK}", spelt):
        raise ValueError("%-m and %-d need a separator after them, or 111 could be two dates")
    letters = {directive[-1] for directive in used}
    has_day = "j" in letters or ("d" in letters and letters & {"m", "b"})
    if is_daily(pattern) and not (letters & {"Y", "y"} and has_day):
        raise ValueError("{day:...} must give the year, month and day; write * for a longer period")


def with_day(pattern: str, day: date) -> str:
    """Returns the path or glob of one day."""

    def written(directive: str) -> str:
        text = day.strftime(directive.replace("-", ""))
        return text.lstrip("0") if "-" in directive else text

    return _fill(pattern, {directive: written(directive) for directive in _FIELDS})


def with_any_day(pattern: str) -> str:
    """Returns a glob that matches the path of every day, and perhaps a few others."""
    return _fill(pattern, {directive: glob for directive, (glob, _) in _FIELDS.items()})


def as_written(text: str, pattern: str) -> str:
    """Returns a text with the path's own `{day}` wherever it has the glob of `with_any_day`."""
    placeholders = {found[0] for found in _PLACEHOLDER.finditer(pattern)}
    globs = {with_any_day(placeholder): placeholder for placeholder in sorted(placeholders)}
    for glob in sorted(globs, key=len, reverse=True):
        text = text.replace(glob, globs[glob])
    return text


def day_folder(pattern: str) -> str:
    """Returns a daily path up to the last of its parts that tells the day."""
    end = max(found.end() for found in _PLACEHOLDER.finditer(pattern))
    return pattern[:end] + pattern[end:].partition("/")[0]


def day_in(patterns: Iterable[str], path: str) -> date | None:
    """Returns the day that a file's path names. It raises ValueError for one that is no date.

    Only the parts that tell the day are compared, so a folder may have moved since the path was
    recorded. Of several patterns, the one that starts most like the path is tried first.
    """
    for pattern in sorted(patterns, key=lambda one: -len(commonprefix([one, path]))):  # noqa: RUF071
        matcher, directives = _matcher(pattern)
        if directives and (found := matcher.match(_bare(path))):
            return _to_date(directives, found.groups())
    return None


def _spell(pattern: str) -> str:
    """Returns the path with its formats written out, and each directive marked."""

    def marked(placeholder: re.Match[str]) -> str:
        form = ("%F" if placeholder[1] is None else placeholder[1]).replace("%F", "%Y-%m-%d")
        return _DIRECTIVE.sub(lambda directive: f"{_MARK}{directive[0]}{_MARK}", form)

    return _PLACEHOLDER.sub(marked, pattern)


def _fill(pattern: str, values: Mapping[str, str]) -> str:
    pieces = _spell(pattern).split(_MARK)
    return "".join(values[piece] if at % 2 else piece for at, piece in enumerate(pieces))


def _bare(path: str) -> str:
    return path.split("://")[-1].strip("/") + "/"


@lru_cache(maxsize=1024)
def _matcher(pattern: str) -> tuple[re.Pattern[str], list[str]]:
    """Returns an expression with a group for each directive, and those directives."""
    spelt = _spell(day_folder(pattern)) if is_daily(pattern) else ""
    expression = ""
    for part in _bare(spelt).split("/")[:-1]:
        if _MARK not in part:
            expression += "(?:[^/]+/)*?" if part == "**" else "[^/]*/"
            continue
        *pieces, tail = part.split(_MARK)
        for at, piece in enumerate(pieces):
            expression += f"({_FIELDS[piece][1]})" if at % 2 else _of_glob(piece)
        stem, dot, _ = tail.partition(".")  # The logs may since have changed their format.
        expression += _of_glob(stem) + (r"\.[^/]*/" if dot else "/")
    return re.compile(expression), spelt.split(_MARK)[1::2]


def _of_glob(glob: str) -> str:
    def translated(wildcard: str) -> str:
        # Brackets may also be part of a name.
        return "[^/]*?" if wildcard[0] == "*" else f"(?:[^/]|{re.escape(wildcard)})"

    pieces = enumerate(_WILDCARD.split(glob))
    return "".join(translated(piece) if at % 2 else re.escape(piece) for at, piece in pieces)


def _to_date(directives: list[str], texts: tuple[str, ...]) -> date:
    """Where a path names its day twice, the first naming counts."""
    fields: dict[str, tuple[str, str]] = {}
    for directive, text in zip(directives, texts, strict=True):
        kind = {"Y": "y", "b": "m", "j": "d"}.get(directive[-1], directive[-1])
        fields.setdefault(kind, (directive.replace("-", ""), text))
    form, written = map("-".join, zip(*fields.values(), strict=True))
    try:
        return datetime.strptime(written, form).date()
    except ValueError:
        raise ValueError(f"{written} is not a date") from None
