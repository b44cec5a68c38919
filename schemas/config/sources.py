"""Where a log is, and how its fields map to canonical columns."""

import re
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ctxunits.schemas.config.base import Duration, Section
from ctxunits.schemas.config.day_paths import check_day_formats, is_daily
from ctxunits.schemas.features import Scope

Role = Literal[
    "exposures", "candidates", "requests", "actions", "events", "links", "items", "users"
]
Format = Literal["parquet", "csv", "jsonl", "iceberg", "delta", "catalog"]
"""Each is read by the module of its name in `pipelines/sources/formats`.

A folder that is a table of two formats, as Delta's UniForm makes, is taken for the later one.
"""
ICEBERG_CATALOG = "iceberg://"
TimeUnit = Literal["s", "ms", "us", "ns"]

_REQUEST = ("request_id", "user_id", "anonymous_id", "time", "domain")
ROLE_COLUMNS: dict[Role, tuple[str, ...]] = {
    "exposures": (*_REQUEST, "item_id", "position", "position_offset", "label_time"),
    "candidates": (*_REQUEST, "item_id"),
    "requests": _REQUEST,
    "actions": (*_REQUEST, "item_id", "action", "position", "position_offset"),
    "events": ("user_id", "anonymous_id", "time", "domain", "item_id", "action"),
    "links": ("user_id", "anonymous_id", "time"),
    "items": ("item_id", "time", "available_time"),
    "users": ("user_id", "time", "available_time"),
}
"""The keys that each role may have under `columns`, besides features."""

ROLE_SCOPES: dict[Role, tuple[Scope, ...]] = {
    "exposures": ("item", "context", "user"),
    "candidates": ("item", "context", "user"),
    "requests": ("context", "user"),
    "actions": ("item", "context", "user"),
    "events": ("item", "context", "user"),
    "links": (),
    "items": ("item",),
    "users": ("user",),
}
"""The features that each role may carry. An action's are used only if it is kept as an event."""

NEEDED_COLUMNS: dict[Role, tuple[str, ...]] = {
    "exposures": ("item_id",),
    "candidates": ("item_id",),
    "requests": ("request_id",),
    "actions": ("item_id", "time"),
    "events": ("user_id", "item_id", "time"),
    "links": ("user_id", "anonymous_id", "time"),
    "items": ("item_id",),
    "users": ("user_id",),
}

DEFAULT_DOMAIN = "default"
"""The domain of a unit whose logs name none."""


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_day(value: Any) -> date:
    """Pydantic alone would take a number such as 20260301 for seconds."""
    try:
        day = date.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is no day; write one such as 2026-03-01") from None
    if not 1970 <= day.year < 2200:
        raise ValueError(f"{day} is out of range; leave the key out where there is no such day")
    return day


Text = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float)]
"""Text, which YAML may have taken for a number."""
Name = Annotated[Text, Field(min_length=1)]
Names = Annotated[
    tuple[Name, ...], BeforeValidator(_as_list, json_schema_input_type=Name | list[Name])
]
"""One name, or a list of them."""
Day = Annotated[date, BeforeValidator(_as_day)]


class Csv(Section):
    """The dialect of a delimited file, where it should not be left to the sniffer."""

    separator: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between fields."""
    quote: str | None = Field(default='"', min_length=1, max_length=1)
    """The character around a field that holds the separator; null turns quoting off."""
    escape: str | None = Field(default=None, min_length=1, max_length=1)
    """What stands before a quote inside quotes, if not another quote. Spark writes a backslash."""
    names: tuple[Name, ...] | None = None
    """The names of the columns of a file that has no header."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of all the source's numbers in text, in its files and in serving."""
    encoding: str = "utf-8"
    """The text encoding, by its Python name, such as cp1252 or utf-16."""

    @field_validator("separator", "quote", "escape")
    @classmethod
    def _is_ascii(cls, mark: str | None) -> str | None:
        if mark is not None and (not mark.isascii() or mark in "\0\r\n"):
            raise ValueError(f"{mark!r} cannot serve; it must be an ASCII character within a line")
        return mark

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is no text encoding, such as cp1252") from None
        return encoding


class Pairs(Section):
    """The two members of each entry in a list of named values."""

    name: str = "name"
    """The member that holds the field's name."""
    value: str = "value"
    """The member that holds the field's value."""


class Source(Section):
    """One log or table."""

    role: Role
    """What a row stands for."""
    path: Annotated[Names, Field(min_length=1)]
    """Files, folders, globs or URLs, which may hold `{day}`, `{day:%Y%m%d}` and `${VARIABLE}`."""
    format: Format | None = None
    """By default it follows from each file's name. With `catalog`, `path` is a table's name."""
    csv: Csv = Csv()

    marker: Name | None = None
    """A file, such as `_SUCCESS` in the day's folder, without which a day is not built."""
    min_files: int | None = Field(default=None, ge=1)
    """How many files a day must have before it is built."""
    wait_from: Day | None = None
    """The first day that must meet `marker` and `min_files`. Earlier days are taken as they are."""
    first_day: Day | None = None
    """Nothing is expected of the source before this day, nor a file of an earlier day read."""
    last_day: Day | None = None
    """Nothing is expected of the source after this day, nor a file of a later day read."""

    json_text: Names = ()
    """Text columns that hold JSON, so that paths can reach into them."""
    split: dict[str, Name] = Field(default={})
    """Text columns that hold lists, each with its delimiter."""
    pairs: dict[str, Pairs] = Field(default={})
    """Lists of name and value, so that `fields.price` is the value named price."""
    explode: Names = ()
    """Lists that give a row per entry: side by side, or one inside another."""
    shuffled: bool = False
    """Whether the order of an exploded list says nothing of position."""
    where: str | None = None
    """A row-wise SQL condition, applied after `explode`. Other rows count as filtered."""

    columns: dict[str, Name] = Field(default={})
    """For each canonical column or feature: a column name or a row-wise SQL expression."""
    domain: Name | None = None
    """The domain of every row."""
    action: Name | None = None
    """The action of every row."""
    labels: dict[str, Name] = Field(default={})
    """For each action that an exposure row carries: the column or expression that is true."""
    label_delay: Duration | None = None
    """How long after its row a label is known. By default, when its window closes."""
    first_position: Literal[0, 1] = 1
    """The logged position of the top item."""
    time_format: str | None = None
    """The strftime format of times that are neither ISO 8601 nor epoch numbers."""
    time_unit: TimeUnit | None = None
    """The unit of epoch times. By default, the one that gives a date from 1990 to 2199."""
    timezone: str | None = None
    """The zone of this source's times that name none, if it is not the pipeline's."""

    complete: bool = False
    """Whether the log is finished, so that labels need not wait for later rows."""
    unmatched_domain: Name | None = None
    """Actions that match no exposure are kept as events of this domain, and not set aside."""
    static: Names | None = None
    """A table's features that never change, and so also reach days before they were exported."""

    @property
    def table_key(self) -> str:
        """The id column of an item or user table."""
        return NEEDED_COLUMNS[self.role][0]

    @property
    def is_table(self) -> bool:
        return self.role in ("items", "users")

    @property
    def is_in_catalog(self) -> bool:
        """Whether `path` holds the names of tables, and not places with files."""
        return self.format == "catalog"

    @property
    def is_anonymous(self) -> bool:
        """Whether it is a log of exposures that names neither a request nor a user."""
        return self.role == "exposures" and not self.gives & {"request_id", "user_id"}

    @property
    def gives(self) -> set[str]:
        """The keys under `columns`, and `user_id` where an anonymous id stands in for it."""
        stands_in = "anonymous_id" in self.columns and self.role != "links"
        return {*self.columns, *["user_id"] * stands_in}

    @property
    def is_daily(self) -> bool:
        """Whether some of its files are named for a day."""
        return any(map(is_daily, self.path))

    @property
    def may_be_absent(self) -> bool:
        """Whether a path that matches nothing is no mistake: it is waited for, or out of use."""
        is_awaited = self.min_files or (self.marker and not is_daily(self.marker))
        return bool(is_awaited) or not self.runs_on(date.today())

    def runs_on(self, day: date) -> bool:
        """Whether a day lies between the source's first and last."""
        return (self.first_day or day) <= day <= (self.last_day or day)

    @field_validator("path", "marker")
    @classmethod
    def _names_whole_days(cls, paths: Any) -> Any:
        for path in _as_list(paths or ()):
            check_day_formats(path)
        return paths

    @model_validator(mode="after")
    def _can_arrive(self) -> Self:
        if self.first_day and self.last_day and self.last_day < self.first_day:
            raise ValueError(f"last_day: {self.last_day} is before first_day, {self.first_day}")
        if self.wait_from and not (self.marker or self.min_files):
            raise ValueError("wait_from: there is no marker or min_files to wait for")
        if self.marker and re.search(r"[*?]", self.marker):
            raise ValueError("marker: name the one file that is written last, with no wildcard")
        is_named = self.is_in_catalog or any(p.startswith(ICEBERG_CATALOG) for p in self.path)
        if is_named and self.min_files:
            raise ValueError("min_files: a catalog table has no files to count; name a marker")
        if is_named and self.marker and not re.match(r"/|.*://", self.marker):
            raise ValueError("marker: a catalog table has no folder, so give a whole path or URL")
        return self

    @field_validator("time_format")
    @classmethod
    def _has_year(cls, form: str | None) -> str | None:
        if form and not re.search(r"%[-_0]?[YyGgFDxvcs+]", form):
            raise ValueError(f'{form!r} has no year; write it as in "%Y-%m-%d %H:%M:%S"')
        return form

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if "anonymous_id" in self.columns and (self.is_table or "time" not in self.columns):
            raise ValueError(
                "columns.anonymous_id: a link counts from its row's time, so it needs a log that "
                "maps `time`; give a log or table of logins the role links"
            )
        for key in NEEDED_COLUMNS[self.role]:
            if key not in self.gives:
                raise ValueError(f"columns.{key}: a source of {self.role} needs it")
        if self.role in ("candidates", "actions"):
            self._need_either("request_id", "user_id")
        if self.role in ("exposures", "candidates"):
            self._need_either("request_id", "time")
        if self.role == "actions" and not (self.action or "action" in self.columns):
            raise ValueError("action: name the action, or map `action` under columns")
        for key in ("domain", "action"):
            if getattr(self, key) and key in self.columns:
                raise ValueError(f"{key}: it is also mapped under columns; keep one")
        only_for = {
            "domain": "domain" in ROLE_COLUMNS[self.role],
            "action": "action" in ROLE_COLUMNS[self.role],
            "labels": self.role == "exposures",
            "label_delay": self.role == "exposures",
            "static": self.is_table,
            "unmatched_domain": self.role == "actions",
        }
        for key, allowed in only_for.items():
            if not allowed and getattr(self, key) not in (None, {}):
                raise ValueError(f"{key}: a source of {self.role} cannot have it")
        if self.label_delay is not None and "label_time" in self.columns:
            raise ValueError("label_delay: label_time is also mapped under columns; keep one")
        return self

    def _need_either(self, first: str, second: str) -> None:
        if not self.gives & {first, second}:
            raise ValueError(f"columns: a source of {self.role} needs {first} or {second}")
